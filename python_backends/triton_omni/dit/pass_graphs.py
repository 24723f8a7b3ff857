"""A picture's passes as CUDA graphs, so that a step costs the host one launch instead of hundreds.

A graph holds the addresses and lengths of one job's KV, so each job captures its own. Within a graph the
markers have a second stream, as the streams' meetings then cost the host nothing.
"""

import logging
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from triton_omni.api.errors import SetupError
from triton_omni.bagel.layers.second_stream import ONE_STREAM, SecondStream
from triton_omni.bagel.models import ImageModel
from triton_omni.bagel.transformer import Expert
from triton_omni.dit.span_pass import BranchKv, SpanPass, make_branch_kvs
from triton_omni.kv.graphs import Capture, CudaCapture, Work
from triton_omni.runtime.jobs import Lora

_log = logging.getLogger(__name__)

_BRANCHES = 3
_FEW_PATCHES = 16  # attention over so few keys has another kernel


class PassGraphs:
    """For the one thread that computes."""

    def __init__(self, most_tokens: int, capture: Capture, second_stream: SecondStream) -> None:
        """A pass with over `most_tokens` patches, in all its contexts, gets no graph."""
        self._most_tokens, self._capture, self._second_stream = most_tokens, capture, second_stream

    @classmethod
    def on(cls, device: torch.device, most_tokens: int) -> "PassGraphs":
        first, second = _capturing_streams(device)
        return cls(most_tokens, CudaCapture(first), SecondStream(second))

    def make_pass(self, model: ImageModel, contexts: Sequence[BranchKv], *, once: bool = False) -> SpanPass:
        if once or len(contexts) * contexts[0].patches > self._most_tokens:
            return SpanPass(model, contexts, once=once)
        return _GraphedPass(model, contexts, self._try_to_capture)

    @torch.no_grad()
    def check(self, model: ImageModel) -> None:
        """Turn the graphs off unless they give the very bytes of ordinary launches.

        The largest pass comes first, so that all later graphs find their memory in the pool.
        """
        largest = -(-self._most_tokens // _BRANCHES)
        adapters = [Lora(digest, 1.0) for digest in model.image_expert.adapters]
        trials = [(largest, None), *((min(largest, _FEW_PATCHES), lora) for lora in (None, *adapters))]
        if not all(self._agrees(model, patches, lora) for patches, lora in trials):
            self._turn_off("a replayed one differed from ordinary launches")
        elif self._most_tokens:
            _log.info("denoising steps of up to %d patches in all are CUDA graphs", self._most_tokens)

    def _agrees(self, model: ImageModel, patches: int, lora: Lora | None) -> bool:
        shape, generator = (2, 1, patches, model.markers.shape[1]), torch.Generator().manual_seed(0)
        one, other = torch.randn(shape, generator=generator).to(model.markers)
        contexts = make_branch_kvs(model, [([], position) for position in range(_BRANCHES)], patches)
        graphed = _GraphedPass(model, contexts, self._try_to_capture)
        # A kernel that runs too early would find the other input's KV.
        launched, _, replayed = (
            graphed.run(model.image_expert, each, kv_only=False, lora=lora) for each in (one, other, one)
        )
        assert launched is not None and replayed is not None
        return torch.equal(launched, replayed)

    def _try_to_capture(self, work: Callable[[SecondStream], Tensor]) -> Work | None:
        if not self._most_tokens:
            return None
        try:
            return self._capture(partial(work, self._second_stream))
        except torch.OutOfMemoryError:  # during a capture, torch cannot free what it has cached
            self._turn_off("a capture ran out of memory")
            return None
        except SetupError:
            self._turn_off("a capture failed")
            raise

    def _turn_off(self, reason: str) -> None:
        self._most_tokens = 0
        _log.warning("denoising steps run without CUDA graphs, as %s", reason)


class _GraphedPass(SpanPass):
    """Its first run is an ordinary one, in which the libraries make their plans. The second is captured."""

    def __init__(
        self,
        model: ImageModel,
        contexts: Sequence[BranchKv],
        capture: Callable[[Callable[[SecondStream], Tensor]], Work | None],
    ) -> None:
        super().__init__(model, contexts)
        self._capture = capture
        self._first: tuple[Expert, Tensor, Lora | None] | None = None  # the graph reads this very tensor
        self._replay: Work | None = None

    def run(
        self, expert: Expert, patches: Tensor, *, kv_only: bool, lora: Lora | None = None
    ) -> Tensor | None:
        if self._first is None:
            self._first = expert, patches.clone(), lora
            return self._velocities(ONE_STREAM)
        first_expert, inputs, first_lora = self._first
        assert (expert, lora, kv_only) == (first_expert, first_lora, False)
        inputs.copy_(patches)
        self._replay = self._replay or self._capture(self._velocities)
        return self._replay() if self._replay else self._velocities(ONE_STREAM)

    def _velocities(self, for_markers: SecondStream) -> Tensor:
        assert self._first is not None
        velocities = self._run(*self._first, False, for_markers)
        assert velocities is not None
        return velocities


@cache
def _capturing_streams(device: torch.device) -> tuple["torch.cuda.Stream", "torch.cuda.Stream"]:
    """torch deals out 32 in rotation, so new ones could be the KV copies', which must not be captured."""
    return torch.cuda.Stream(device), torch.cuda.Stream(device)
