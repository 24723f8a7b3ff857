"""The soak's requests, and what each gives alone in a `Pipeline` that got every adapter at its start."""

import itertools
import shutil
from typing import NamedTuple

from tests.support import workload
from tests.support.adapters import Trained
from tests.support.calls import Bytes
from tests.support.edited_weights import negate_unsampled
from triton_omni import Pipeline

AT_START, SWAPPED = ("ink", "film"), "policy"  # the names of adapters

_ROLLOUTS = {
    "rollout": {**workload.PICTURE, "width": 32, "num_inference_steps": 4}
    | {"noise_level": 1.3, "sde_window": [1, 2]},
    "edit_rollout": {**workload.EDIT, "images": [workload.WIDE], "noise_level": 0.7},
}
_ADAPTED = ("picture", "edit_think", "interleaved", *_ROLLOUTS)
_CHEAP = ["picture", "chat", "sampled_chat"] * 8  # extra weight, to keep the run short
_RARE = ["interleaved with ink"] * 3  # so that a short run finishes some
_SWAPPED_WEIGHT = 5


class _Answer(NamedTuple):
    weights: str  # their fingerprint
    final: Bytes
    previews: dict


class Answers:
    """The right bytes for two checkpoints that differ in a few rows. They take turns in one folder."""

    def __init__(self, checkpoint, scratch, versions):
        self.folder = shutil.copytree(checkpoint, scratch / "model")
        uploads = [f"version-{number}" for number in range(versions)]
        paths = {
            name: Trained(self.folder, seed=seed, r=4 + seed % 2).save(scratch / name)
            for seed, name in enumerate([*AT_START, *uploads])
        }
        self.settings = {
            "dtype": "float32",
            "kv_cache_tokens": 2 * workload.TIGHT_POOL,
            "lora": ",".join(f"{name}={paths[name]}" for name in AT_START),
        }
        self.requests, self._by_weights = {}, []
        for _ in range(2):
            with Pipeline(self.folder, **self.settings | {"span_cache_bytes": 0, "lora": paths}) as pipeline:
                self.requests, digests = self.requests or _requests(pipeline), pipeline.list_adapters()
                answers = {}
                for name, inputs in self.requests.items():
                    for lora in uploads if inputs.get("lora") == SWAPPED else [inputs.get("lora", "")]:
                        answers[name, digests.get(lora)] = _answer(pipeline, inputs | {"lora": lora})
            self._by_weights.append(answers)
            self.change_weights()
        self.versions = {digests[name]: paths[name] for name in uploads}
        swapped = [name for name, inputs in self.requests.items() if inputs.get("lora") == SWAPPED]
        self.choices = [*self.requests, *_CHEAP, *_RARE, *swapped * _SWAPPED_WEIGHT]

    def is_right(self, call, name, weights):
        """Whether `call` has the answer of the adapter that it reports, with one of these `weights`."""
        key = name, reported_digest(call)
        return any(
            (call.info["fingerprint"]["weights"], call.result()) == (right.weights, right.final)
            and call.previews.items() <= right.previews.items()
            for each in weights
            if (right := self._by_weights[each].get(key))
        )

    def change_weights(self):
        negate_unsampled(self.folder)

    def count_changed(self):
        """Return how many answers the other weights change, and how many there are."""
        one, other = self._by_weights
        return sum(one[key].final != other[key].final for key in one), len(one)

    def do_versions_differ(self):
        finals = [each.final for (_, digest), each in self._by_weights[0].items() if digest in self.versions]
        return len(set(finals)) == len(_ADAPTED) * len(self.versions)


def reported_digest(call):
    return call.info.get("lora", {}).get("digest")


def _requests(pipeline):
    plain = workload.mixed(workload.early_trigger(pipeline.generate)) | _ROLLOUTS
    adapted = itertools.product(_ADAPTED, [*AT_START, SWAPPED])
    return plain | {f"{name} with {lora}": {**plain[name], "lora": lora} for name, lora in adapted}


def _answer(pipeline, inputs):
    """Three previews are all that these few steps have."""
    updates = []
    result = pipeline.generate(**inputs, return_latent=True, previews=3, on_update=updates.append)
    previews = {(each.part, each.step): each.image_bytes for each in updates if each.event == "preview"}
    return _Answer(result.info["fingerprint"]["weights"], Bytes.of(result), previews)
