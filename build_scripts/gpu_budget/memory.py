"""Counts the peak of device memory at the real sizes, from the first weight loaded to the end of an edit."""

import sys
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from types import SimpleNamespace
from typing import Any, cast
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

from build_scripts.cards import device_memory
from build_scripts.gpu_budget.fake_cuda import GPU, fake_h100
from triton_omni.ar.contract import Draw
from triton_omni.ar.pytorch.messages import ScheduledChunk, Step
from triton_omni.ar.pytorch.padded_runner import PaddedRunner
from triton_omni.ar.pytorch.pool import KvPool
from triton_omni.bagel.layers.fused import FUSED
from triton_omni.bagel.layers.kernels import PLAIN
from triton_omni.bagel.linear import Linear, tuning
from triton_omni.bagel.linear.low_rank import Adapter, LowRank, UpFactor
from triton_omni.bagel.loading import loader
from triton_omni.bagel.loading.tensor_names import sources, stored_shapes
from triton_omni.bagel.model.models import ImageModel, TextModel
from triton_omni.bagel.spec.config import BagelConfig, blocks_for
from triton_omni.device.graphs import eagerly
from triton_omni.dit import denoiser, work
from triton_omni.dit.adapters import AdapterCache
from triton_omni.dit.guidance import schedule
from triton_omni.dit.span_pass import SpanPass
from triton_omni.jobs.costs import Work
from triton_omni.jobs.messages import DenoiseJob, Guidance, ImageSpanJob, Lora, Noise, SamplingParams
from triton_omni.jobs.ticket import Blob, Layout, Prefix, Ticket, layout_after
from triton_omni.kv.device_tier import DeviceTier
from triton_omni.kv.tensors import SpanStore
from triton_omni.pipeline.memory.devices import Devices
from triton_omni.pipeline.memory.fitting import fit
from triton_omni.pipeline.memory.memory_plan import MemoryPlan
from triton_omni.pipeline.memory.needs import source_tokens
from triton_omni.runtime.metrics import Metrics
from triton_omni.settings.planned import PlannedSettings
from triton_omni.tools.bench.models import BAGEL_7B

_PROMPT_TOKENS, _BLOCK_BYTES = 256, 512  # torch's allocator rounds sizes up to such blocks.
_RANK, _LORA = 64, Lora("adapter", 1.0)
_TIME_POINTS = 3  # This gives two steps and a preview between them, whose VAE runs beside the picture's KV.
_CONVOLUTIONS = torch.ops.aten.convolution, torch.ops.aten.conv2d
_L4, _RTX_4080, _RTX_4090 = map(device_memory, ("L4", "RTX 4080", "RTX 4090"))
_resize = torch.UntypedStorage.resize_


@dataclass(frozen=True)
class Case:
    name: str
    settings: dict[str, str]  # The memory plan decides the other settings.
    adapted: bool = False  # If this is set, the edit uses a LoRA adapter.


CASES = (
    Case("bfloat16", {"device_memory": "39.38GiB"}),
    Case("bfloat16", {"device_memory": _L4}),
    Case("int8", {"device_memory": _RTX_4080, "quantize": "int8"}),
    Case("fp8", {"device_memory": _RTX_4090, "quantize": "fp8", "offload": "false"}),
    Case(
        "plain int8",
        {"device_memory": _RTX_4090, "quantize": "int8", "kernels": "plain", "offload": "false"},
    ),
    Case("plain fp8", {"device_memory": _L4, "quantize": "fp8", "kernels": "plain"}),
    Case("plain, adapter", {"device_memory": _L4, "kernels": "plain"}, adapted=True),
    Case("int8, adapter", {"device_memory": _L4, "quantize": "int8"}, adapted=True),
)


class _Allocations(TorchDispatchMode):
    """Follows each storage on the device, from the operator that makes it until it is freed."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.now = self._peak = 0
        self._live: dict[int, int] = {}

    def take_peak(self) -> int:
        peak, self._peak = self._peak, self.now
        return peak

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = operator(*arguments, **(options or {}))
        for tensor in [result] if isinstance(result, Tensor) else tree_leaves(result):
            if isinstance(tensor, Tensor) and tensor.is_cuda:
                self._add(tensor.untyped_storage())
        if operator.overloadpacket in _CONVOLUTIONS and arguments[0].is_cuda:
            # cuDNN rearranges the input and the output in a workspace, which fake tensors do not show.
            self._peak = max(self._peak, self.now + arguments[0].nbytes + result.nbytes)
        return result

    def resize(self, storage: torch.UntypedStorage, size: int) -> None:
        """This replaces the storage's own method, which is not an operator and so is not dispatched."""
        _resize(storage, size)
        self._set_size(storage._cdata, size)

    def _add(self, storage: torch.UntypedStorage) -> None:
        if (key := storage._cdata) not in self._live:
            self._set_size(key, storage.nbytes())
            weakref.finalize(storage, self._remove, key)

    def _set_size(self, key: int, size: int) -> None:
        size += -size % _BLOCK_BYTES
        self.now += size - self._live.get(key, 0)
        self._live[key], self._peak = size, max(self._peak, self.now)

    def _remove(self, key: int) -> None:
        self.now -= self._live.pop(key)


class _HostTierStandIn(SpanStore):
    """A store that keeps nothing. A load allocates a tensor on the device, as a real one does."""

    def _save(self, key: str, layout: Layout, kv: Tensor) -> Blob:
        return Blob(key, 0, "")

    def load(
        self, prefix: Prefix, device: torch.device = GPU, loaded: dict[Ticket, Tensor] | None = None
    ) -> list[Tensor]:
        assert loaded is not None
        for ticket in set(prefix) - loaded.keys():
            shape = self._config.kv_shape(ticket.tokens)
            loaded[ticket] = torch.empty(shape, dtype=torch.bfloat16, device=device)
        return [loaded[ticket] for ticket in prefix]


class _Spans(DeviceTier, _HostTierStandIn):
    """A write-through tier. A span that exceeds its budget is loaded again, which is the worst case."""

    def __init__(self, config: BagelConfig, budget_tokens: int) -> None:
        blobs: Any = SimpleNamespace(get=lambda blob: np.zeros(blob.size, np.uint8))
        checkpoint: Any = SimpleNamespace(config=config, identity=lambda _: {"weights": "", "dtype": ""})
        super().__init__(
            blobs, checkpoint, PlannedSettings.parse({}), Metrics(), GPU, budget_tokens, write_back=False
        )


def _prompt(key: str, prefix: Prefix) -> Ticket:
    return Ticket(Blob(key, 0, ""), layout_after(prefix, "", _PROMPT_TOKENS, _PROMPT_TOKENS))


def _checkpoint_stand_in(config: BagelConfig) -> Any:
    tensors = {
        name: SimpleNamespace(dtype="BF16", shape=shape) for name, shape in stored_shapes(config).items()
    }
    return SimpleNamespace(
        config=config,
        tensors=tensors,
        read=lambda name: torch.empty(tensors[name].shape, dtype=torch.bfloat16),
    )


def _adapter_stand_in(config: BagelConfig, device: torch.device) -> Adapter:
    """Make an adapter for every projection of the image expert, as the trainers do."""
    with torch.device("meta"):
        model = ImageModel(config)
    stored, adapter = sources(ImageModel, config), {}
    empty = partial(torch.empty, dtype=torch.bfloat16, device=device)
    for name, linear in model.image_expert.layers.named_modules():
        if isinstance(linear, Linear):
            sizes = [shape[0] for shape in stored[f"image_expert.layers.{name}.weight"].values()]
            ups = [
                UpFactor(empty(end - start, _RANK), slice(n * _RANK, (n + 1) * _RANK), slice(start, end), 1.0)
                for n, (start, end) in enumerate(pairwise(accumulate(sizes, initial=0)))
            ]
            index, projection = name.split(".")
            adapter[int(index), projection] = LowRank(empty(len(ups) * _RANK, linear.in_features), ups)
    return Adapter(adapter)


def _adapter_bytes(config: BagelConfig) -> int:
    return _adapter_stand_in(config, torch.device("meta")).nbytes


def _edit(model: ImageModel, resident_tokens: int, lora: Lora | None) -> DeviceTier:
    """Edit the largest source with three branches, by the DiT stage's code. Return the resident spans."""
    config, spans, watch = model.config, _Spans(model.config, resident_tokens), mock.MagicMock()
    adapters = AdapterCache(model, spans.blobs, PlannedSettings.parse({}))
    common: dict[str, Any] = {"id": "", "request_id": "", "timeout_s": 1}
    noise, source = Noise(0, (), config.latent_grid**2 * config.latent_size), cast(Prefix, ())
    for side, own in (config.largest_side, noise), (config.vit.grid * config.vit.patch, None):
        pixels = Blob("", 3 * side**2, "")
        span = ImageSpanJob(
            **common,
            prefix=source,
            pixels=pixels,
            size=(side, side),
            noise=own,
            publish_key=str(side),
            lora=lora if own else None,
        )
        (save,) = cast(Any, work.ImageSpanWork(span, model, spans, adapters, watch, SpanPass).load())
        source = (*source, save().ticket)
        del save
    job = DenoiseJob(
        **common,
        branches={
            "gen": (*source, _prompt("prompt", source)),
            "cfg_text": source,
            "cfg_img": (_prompt("prompt alone", ()),),
        },
        size=(config.largest_side, config.largest_side),
        noise=noise,
        time_points=_TIME_POINTS,
        timestep_shift=3.0,
        guidance=Guidance(4.0, 2.0, (0.0, 1.0), "text_channel", 0.0),
        work=Work(0, 0, _TIME_POINTS - 1, 0),  # only a scheduler reads it
        output_keys={"pixels": "", "latent": ""},
        previews=1,
        lora=lora,
    )
    list(work.DenoiseWork(job, model, spans, adapters, watch, SpanPass).load())
    return spans


def _nothing(*arguments: object, **options: object) -> None:
    """A `Mock` would keep the tensors that it is called with."""


def count(plan: MemoryPlan) -> tuple[int, int]:
    """Return the peak while loading, and that of an edit beside the AR stage's longest step and a KV load."""
    config, settings, budgets = plan.config, plan.settings, plan.budgets
    checkpoint, times = _checkpoint_stand_in(config), schedule(_TIME_POINTS, 3.0).tolist()
    markers = SimpleNamespace(markers=SimpleNamespace(image_start=0, image_end=1))
    with (
        fake_h100(),
        mock.patch.object(Tensor, "record_stream", _nothing),
        mock.patch.object(JITFunction, "run", _nothing),
        # On fake tensors, attention would allocate all its scores, which no GPU kernel does.
        mock.patch.object(
            functional, "scaled_dot_product_attention", lambda q, *_, **__: torch.empty_like(q)
        ),
        mock.patch.object(loader, "Tokenizer", lambda _: markers),
        # The real check compares values, which fake tensors lack.
        mock.patch.object(tuning, "_works", lambda *_: True),
        mock.patch.object(denoiser, "schedule", lambda *_: times),  # The host branches on the times.
        mock.patch.object(denoiser, "upload", lambda x, device: torch.as_tensor(x).to(device)),
        mock.patch.object(work, "Download", lambda _: mock.MagicMock()),
        _Allocations() as allocations,
        mock.patch.object(torch.UntypedStorage, "resize_", lambda *given: allocations.resize(*given)),
    ):
        how = checkpoint, GPU, torch.bfloat16, settings.quantize
        kernels = PLAIN if settings.kernels == "plain" else FUSED
        text = loader.load(TextModel, *how, kernels=kernels)
        pool = KvPool(config.transformer, blocks_for(budgets["kv_cache_tokens"]), GPU, torch.bfloat16)
        shared = text.text_expert if plan.shares else None
        image = loader.load(ImageModel, *how, shared, kernels, bool(settings.offload))
        if plan.adapters:
            image.image_expert.adapters[_LORA.digest] = _adapter_stand_in(config, GPU)
        loading, idle = allocations.take_peak(), allocations.now

        ids, sampled = (0,) * settings.max_batch_tokens, SamplingParams(1, temperature=1)
        chunk = ScheduledChunk("", tuple(range(blocks_for(len(ids) + 1))), 0, 0, ids, Draw(sampled, 0))
        PaddedRunner(text, pool, eagerly).run(Step(0, (chunk,)))
        step = allocations.take_peak() - idle + config.transformer.kv_bytes(source_tokens(config), 2)

        spans = _edit(image, budgets["resident_tokens"], _LORA if plan.adapters else None)
        # In the long run, earlier spans fill the rest of their budget.
        unfilled = config.transformer.kv_bytes(budgets["resident_tokens"] - spans._tokens, 2)
        return loading, allocations.take_peak() + step + unfilled


def check(config: BagelConfig, cases: Sequence[Case]) -> Iterator[bool]:
    headings = "".join(f"{heading:>9}" for heading in ("Loading", "An edit", "Planned", "Room"))
    print(f"{'Peak GB, counted on fake tensors':<46}{headings}", flush=True)
    for case in cases:
        settings = PlannedSettings.parse(case.settings)
        adapters = _adapter_bytes(config) if case.adapted else 0
        plan = fit(MemoryPlan(config, settings, Devices.of_size(settings), adapters))
        loading, edit = count(plan)
        planned, room = plan.for_one_edit(str(GPU)), plan.room(str(GPU))
        # A plan that counts too little would promise what does not fit.
        passed = max(loading, edit) <= min(planned, room)
        measures = ", shared" * plan.shares + ", offloaded" * bool(plan.settings.offload)
        name = f"{case.name} in {case.settings['device_memory']}{measures}"
        figures = "".join(f"{figure / 1e9:>9.2f}" for figure in (loading, edit, planned, room))
        print(f"{name:<46}{figures}{'' if passed else '  EXCEEDED'}", flush=True)
        yield passed


if __name__ == "__main__":
    sys.exit(0 if all(list(check(BAGEL_7B, CASES))) else "over budget")
