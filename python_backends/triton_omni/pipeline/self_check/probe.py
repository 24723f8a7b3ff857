"""The spans of the self-check, and each stage's way of computing them.

The opening text is prefilled alone. Its KV is then loaded twice as a prefix, and the second copy takes many
slots but one position, as an image does. So the check needs no image, and a trained model sees ordinary KV.
"""

import itertools
import queue
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from triton_omni.api.errors import StageFailed
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.files.components import EMBEDDINGS
from triton_omni.bagel.files.tokenizer import Tokenizer
from triton_omni.bagel.layers.attention import Causal
from triton_omni.bagel.layers.cache import CachedAttention
from triton_omni.bagel.layers.kernels import RotaryEmbedding, on_device
from triton_omni.bagel.model.models import ImageModel
from triton_omni.bagel.model.transformer import TokenGroup, run_layers
from triton_omni.bagel.spec.config import TransformerConfig
from triton_omni.jobs.messages import Event, Failed, Finished, SamplingParams, TextJob, Tokens, Worker
from triton_omni.jobs.ticket import Prefix, Ticket
from triton_omni.kv.tensors import SpanStore
from triton_omni.settings import Settings

Findings = dict[str, Tensor]

_TEXT = "A red circle lies to the left of a blue square, and a small green triangle stands above them both. "
_OPENING_TOKENS = 45  # so that no span ends on a block boundary, and decoding crosses one, at slot 96
_SEQUEL_TOKENS = _DECODED_TOKENS = 4
_SMALLEST_POOL = 16
_JOB_TIMEOUT_S = 300
_LM_HEAD, _LM_HEAD_ROWS = "language_model.lm_head.weight", 8192


@dataclass(frozen=True)
class Probe:
    opening: tuple[int, ...]
    sequel: tuple[int, ...]

    @classmethod
    def of(cls, checkpoint: Checkpoint, settings: Settings) -> "Probe":
        context, tokenizer = checkpoint.config.transformer.context, Tokenizer(checkpoint)
        room = max(_SMALLEST_POOL, min(context, settings.pool_tokens(context)))
        count = min(_OPENING_TOKENS, (room - _SEQUEL_TOKENS - _DECODED_TOKENS) // 2)
        words = itertools.islice(itertools.cycle(tokenizer.encode(_TEXT)), count - 1 + _SEQUEL_TOKENS)
        ids = (tokenizer.markers.text_start, *words)
        return cls(ids[:count], ids[count:])


def ask_engine(probe: Probe, engine: Worker[TextJob], spans: SpanStore) -> Findings:
    """Run the probe as ordinary jobs. Raise a `RequestError` if one fails."""
    with ExitStack() as keys:

        def open_key() -> str:
            keys.callback(spans.blobs.release, key := spans.blobs.open_key())
            return key

        def run(name: str, prefix: Prefix, ids: Sequence[int], decoding: SamplingParams | None) -> _Outcome:
            job = TextJob(
                id=f"self-check-{name}",
                request_id="self-check",
                timeout_s=_JOB_TIMEOUT_S,
                prefix=prefix,
                ids=tuple(ids),
                decoding=decoding,
                publish_key=open_key(),
            )
            return _run(engine, job, spans)

        opening = run("opening", (), probe.opening, None)
        prefix = (opening.ticket, spans.publish(open_key(), (opening.ticket,), opening.kv, positions=1))
        decoded = run("decode", prefix, probe.sequel, SamplingParams(_DECODED_TOKENS))
        # The DiT stage cannot know these tokens, so their KV is compared with the engine's own prefill.
        prefilled = run("prefill", prefix, (*probe.sequel, *decoded.tokens[:-1]), None)
        # Sampling and stop tokens use other code in an engine. This tiny top_p leaves only one choice.
        sampling = SamplingParams(_DECODED_TOKENS, (decoded.tokens[0],), temperature=1.0, top_p=1e-9)
        sampled = run("sample", prefix, probe.sequel, sampling)
    return {
        "opening": opening.kv,
        "sequel": prefilled.kv[:, :, :, : len(probe.sequel)].clone(),
        "decoded": decoded.kv[:, :, :, len(probe.sequel) :].clone(),
        "prefilled": prefilled.kv[:, :, :, len(probe.sequel) :].clone(),
        "greedy token": torch.tensor(decoded.tokens[0]),
        "sampled token": torch.tensor(sampled.tokens[0]),
    }


class _Outcome(NamedTuple):
    ticket: Ticket
    tokens: list[int]
    kv: Tensor


def _run(engine: Worker[TextJob], job: TextJob, spans: SpanStore) -> _Outcome:
    events: queue.SimpleQueue[Event] = queue.SimpleQueue()
    engine.submit(job, events.put)
    tokens: list[int] = []
    try:
        while isinstance(event := events.get(timeout=job.timeout_s + 5), Tokens):
            tokens += event.ids
    except queue.Empty:
        raise StageFailed("a job never ended") from None
    if isinstance(event, Failed):
        raise event.failure.error
    if not isinstance(event, Finished) or event.ticket is None:
        raise StageFailed("a job ended without a ticket")
    wanted = 0
    if job.decoding:
        stops = (count for count, token in enumerate(tokens, 1) if token in job.decoding.stop_ids)
        wanted = next(stops, job.decoding.max_tokens)
    if len(tokens) != wanted:
        raise StageFailed(f"a job gave {len(tokens)} tokens, not {wanted}")
    return _Outcome(event.ticket, tokens, spans.load((*job.prefix, event.ticket))[-1])


@torch.no_grad()
def ask_expert(probe: Probe, model: ImageModel, checkpoint: Checkpoint) -> Findings:
    """Run the probe at its true positions, with no pool and no store."""
    nothing = model.markers.new_empty(model.config.transformer.kv_shape(0))
    opening, _ = _forward(model, checkpoint, nothing, 0, probe.opening)
    prefix = torch.cat([opening, opening], 3)
    sequel, hidden = _forward(model, checkpoint, prefix, len(probe.opening) + 1, probe.sequel)
    rows = model.config.transformer.vocabulary
    logits = [  # the stage does not hold the vocabulary's projection
        checkpoint.read(_LM_HEAD, slice(start, min(start + _LM_HEAD_ROWS, rows))).to(hidden).float()
        @ hidden.float()
        for start in range(0, rows, _LM_HEAD_ROWS)
    ]
    return {"opening": opening.cpu(), "sequel": sequel.cpu(), "logits": torch.cat(logits).cpu()}


def _forward(
    model: ImageModel, checkpoint: Checkpoint, prefix: Tensor, position: int, ids: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Return the KV of `ids`, and the final hidden state of the last one."""
    embeddings = torch.cat([checkpoint.read(EMBEDDINGS, slice(token, token + 1)) for token in ids]).to(prefix)
    config = model.config.transformer
    rotation = RotaryEmbedding(torch.arange(position, position + len(ids), device=prefix.device), config)
    attention = _CausalAttention(prefix, len(ids), config)
    with on_device(prefix.device):
        (hidden,) = run_layers([TokenGroup(model.text_expert, embeddings, rotation, attention)])
    assert hidden is not None
    return attention.new_kv.contiguous(), hidden[-1]


class _CausalAttention(CachedAttention):
    def __init__(self, prefix: Tensor, tokens: int, config: TransformerConfig) -> None:
        kv = torch.cat([prefix, prefix.new_empty(config.kv_shape(tokens))], 3)
        super().__init__(kv.unbind(), torch.arange(prefix.shape[3], kv.shape[3], device=kv.device))
        self._causal, self.new_kv = Causal(), kv[:, :, :, -tokens:]

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        return self._causal(queries, *self.layers[layer])
