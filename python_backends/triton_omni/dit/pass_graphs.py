"""A picture's passes as CUDA graphs, so that a step costs the host one launch instead of hundreds.

A graph holds the addresses and lengths of one job's KV, so each job captures its own. Within a graph the
markers run on a second stream, as synchronising the two streams then costs the host nothing.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from triton_omni.api.errors import SetupError
from triton_omni.bagel.linear.low_rank import ScaledAdapter
from triton_omni.bagel.model.models import ImageModel
from triton_omni.bagel.model.transformer import Expert
from triton_omni.device.graphs import Capture, Computation, CudaCapture, NotCaptured
from triton_omni.device.streams import ONE_STREAM, SecondStream, stream_for
from triton_omni.dit.span_pass import BranchKv, SpanPass, make_branch_kvs

_log = logging.getLogger(__name__)

_BRANCHES = 3
_FEW_PATCHES, _LONG_PREFIX = 16, 2100  # attention has one kernel for few keys, and another for many
_LEAST_FREE_BYTES = 2 << 30


class PassGraphs:
    """Makes passes that replay as CUDA graphs. Only the stage's compute thread may use it."""

    def __init__(
        self, most_tokens: int, capture: Capture, second_stream: SecondStream, free_bytes: Callable[[], int]
    ) -> None:
        """A pass with over `most_tokens` patches, in all its contexts, gets no graph."""
        self._most_tokens, self._second_stream, self._free_bytes = most_tokens, second_stream, free_bytes
        self._capture: Capture | None = capture

    @classmethod
    def on(cls, device: torch.device, most_tokens: int) -> "PassGraphs":
        capture, second = CudaCapture(stream_for("captures", device)), stream_for("markers", device)
        return cls(most_tokens, capture, SecondStream(second), lambda: torch.cuda.mem_get_info(device)[0])

    def make_pass(
        self, model: ImageModel, contexts: Sequence[BranchKv], *, kv_only: bool = False
    ) -> SpanPass:
        if kv_only or not self._capture or len(contexts) * contexts[0].patches > self._most_tokens:
            return SpanPass(model, contexts, kv_only=kv_only)
        return _GraphedPass(model, contexts, self._try_to_capture)

    @torch.no_grad()
    def check(self, model: ImageModel) -> None:
        """Turn the graphs off unless they give exactly the same bytes as ordinary launches.

        The largest pass comes first, so that all later graphs find their memory in the pool.
        """
        self._try(model, -(-self._most_tokens // _BRANCHES), [0] * _BRANCHES, None)
        for lora in None, *map(ScaledAdapter, model.image_expert.adapters.values()):
            self._try(model, _FEW_PATCHES, [_LONG_PREFIX, 0], lora)
        if self._capture:
            _log.info("denoising steps of up to %d patches in all are CUDA graphs", self._most_tokens)

    def _try(
        self, model: ImageModel, patches: int, prefixes: Sequence[int], lora: ScaledAdapter | None
    ) -> None:
        if not self._capture:
            return
        shape, generator = (2, 1, patches, model.markers.shape[1]), torch.Generator().manual_seed(0)
        one, other = torch.randn(shape, generator=generator).to(model.markers)
        zeros = [model.markers.new_zeros(1).expand(model.config.transformer.kv_shape(n)) for n in prefixes]
        contexts = make_branch_kvs(model, [([kv], position) for position, kv in enumerate(zeros)], patches)
        graphed = _GraphedPass(model, contexts, self._try_to_capture)
        # Another input runs in between, so a kernel that starts too early reads the wrong KV.
        launched, _, replayed = (graphed.run(model.image_expert, each, lora) for each in (one, other, one))
        assert launched is not None and replayed is not None
        if not graphed.is_captured:
            self._turn_off("the device has too little free memory")
        elif not torch.equal(launched, replayed):
            self._turn_off("a replayed one differed from ordinary launches")

    def _try_to_capture(self, work: Callable[[SecondStream], Tensor]) -> Computation | None:
        # During a capture torch frees none of its cache, so on a full device other threads would fail.
        if not self._capture or self._free_bytes() < _LEAST_FREE_BYTES:
            return None
        try:
            return self._capture(partial(work, self._second_stream))
        except SetupError as error:
            self._turn_off(str(error).partition("; ")[0])
            if isinstance(error, NotCaptured):
                return None
            raise

    def _turn_off(self, reason: str) -> None:
        if self._capture:
            _log.warning("denoising steps run without CUDA graphs, as %s", reason)
        self._capture = None  # this frees the graphs' memory pool, once no job replays


class _GraphedPass(SpanPass):
    """A pass whose first run is eager, so that the libraries can initialise. Its second run is captured."""

    def __init__(
        self,
        model: ImageModel,
        contexts: Sequence[BranchKv],
        capture: Callable[[Callable[[SecondStream], Tensor]], Computation | None],
    ) -> None:
        super().__init__(model, contexts)
        self._capture = capture
        self._first: tuple[Expert, Tensor, ScaledAdapter | None] | None = None  # the graph reads this tensor
        self._replay: Computation | None = None

    @property
    def is_captured(self) -> bool:
        return self._replay is not None

    def run(self, expert: Expert, patches: Tensor, lora: ScaledAdapter | None = None) -> Tensor | None:
        if self._first is None:
            self._first = expert, patches.clone(), lora
            return self._velocities(ONE_STREAM)
        first_expert, inputs, first_lora = self._first
        assert (expert, lora) == (first_expert, first_lora)
        inputs.copy_(patches)
        self._replay = self._replay or self._capture(self._velocities)
        return self._replay() if self._replay else self._velocities(ONE_STREAM)

    def _velocities(self, for_markers: SecondStream) -> Tensor:
        assert self._first is not None
        velocities = self._run(*self._first, for_markers)
        assert velocities is not None
        return velocities
