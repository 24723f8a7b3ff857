"""Supervises a stage's ranks. After a fault it fails the running jobs, and restarts all followers."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from triton_omni.api.errors import SetupError, StageFailed
from triton_omni.bagel.layers.kernels import on_device
from triton_omni.bagel.linear.low_rank import ScaledAdapter
from triton_omni.bagel.model.models import ImageModel
from triton_omni.bagel.model.transformer import Expert
from triton_omni.device.copies import report_if_broken
from triton_omni.dit.parallel import messages
from triton_omni.dit.parallel.collectives import require_backend
from triton_omni.dit.parallel.ranks import RankLost, Ranks
from triton_omni.dit.parallel.share_pass import SharePass
from triton_omni.dit.span_pass import BranchKv, MakePass, SpanPass
from triton_omni.runtime.threads import in_thread, spawn

_log = logging.getLogger(__name__)

_RETRY_S = 10
_JOIN_S = 30
_SELF_CHECK_S = 300
_CLOSE_S = 30  # a process that is stuck in its GPU's driver outlasts SIGKILL
_P2P_ADVICE = "ACS or an IOMMU may block copies between the GPUs, so try again with NCCL_P2P_DISABLE=1"

CheckRanks = Callable[[MakePass], None]  # tests newly started ranks, and may raise `SetupError`


class _Stuck(Exception):
    """Restarting followers has not helped, so the leader's device may be broken. This crashes its process."""


class _Closed(Exception):
    """Interrupts the supervising thread's wait when the group is closed."""


class _LeadingPass(SharePass):
    def __init__(
        self,
        ranks: Ranks,
        turn: threading.Lock,
        model: ImageModel,
        contexts: Sequence[BranchKv],
        *,
        kv_only: bool = False,
    ) -> None:
        super().__init__(model, contexts, ranks.collectives, kv_only=kv_only)
        self._ranks, self._turn = ranks, turn

    def run(self, expert: Expert, patches: Tensor | None, lora: ScaledAdapter | None = None) -> Tensor | None:
        cache, places = self.contexts[0].cache, [(c.slots, c.span, c.position) for c in self.contexts]
        picked = (id(lora.adapter), lora.scale) if lora else None
        run = messages.Run(id(cache), places, expert is self._model.text_expert, self._kv_only, picked)
        with self._turn, self._ranks.following(run, cache, lora.adapter if lora else None):
            return super().run(expert, patches, lora)


class RankGroup:
    def __init__(self, devices: Sequence[torch.device], load: messages.LoadModel, folder: Path) -> None:
        """Start the followers, which `load` while the leader does. Their rendezvous file is in `folder`."""
        require_backend(devices[0])
        self.outage: StageFailed | None = RankLost("the ranks have not started yet")
        self.on_loss: Callable[[StageFailed], None] = lambda error: None
        self._devices, self._load, self._folder = devices, load, folder
        self._self_check: CheckRanks | None = None
        self._started: Future[None] = Future()
        self._closed = threading.Event()
        self._turn = threading.Lock()  # a failed group's last pass may still be using the model
        self._thread = spawn("dit-ranks", self._keep)

    def start(self, self_check: CheckRanks) -> None:
        """Call this once the leader has loaded. It returns when the ranks work, or raises `SetupError`."""
        self._self_check = self_check
        self._started.result()

    def make_pass(
        self, model: ImageModel, contexts: Sequence[BranchKv], *, kv_only: bool = False
    ) -> SpanPass:
        self.check()
        return _LeadingPass(self._ranks, self._turn, model, contexts, kv_only=kv_only)

    def check(self) -> None:
        if outage := self.outage:
            raise RankLost(outage.detail)

    def close(self) -> None:
        self._closed.set()
        self._thread.join(_CLOSE_S)

    def _keep(self) -> None:
        while not self._closed.is_set():
            with on_device(self._devices[0]), closing(ranks := Ranks(self._devices, self._folder)):
                try:
                    self._lead(ranks)
                except _Closed:
                    return
                except Exception as error:
                    detail = getattr(error, "detail", str(error))
                    if not self._started.done():
                        self._started.set_exception(SetupError(f"dit_parallel: {detail}"))
                        return
                    if isinstance(error, _Stuck):
                        raise
                    # Fail the jobs first, as closing the ranks lets a GPU finish them with wrong values.
                    self.outage = RankLost(f"{detail}, and the ranks are starting again")
                    self.on_loss(self.outage)
                    _log.error("dit: %s", self.outage.detail)
            if not self._closed.is_set():
                spawn("dit-device", report_if_broken, self._devices[0])
                self._closed.wait(0 if ranks.at_work else _RETRY_S)

    def _lead(self, ranks: Ranks) -> None:
        devices, is_cuda = ", ".join(map(str, self._devices)), self._devices[0].type == "cuda"
        ranks.start(self._load)
        self._watch(ranks, lambda: ranks.loaded and self._self_check is not None)
        if not self._run(ranks, self._wait_for_the_model, _SELF_CHECK_S):
            raise _Stuck(f"a lost group's last pass did not end in {_SELF_CHECK_S} s")
        # A GPU has only queued the first collective when `join` returns.
        if not self._run(ranks, ranks.join, _JOIN_S, lambda: ranks.collectives.oldest_unfinished() is None):
            late = f"the ranks on {devices} did not finish their first collective in {_JOIN_S} s"
            raise _Stuck(f"{late}; {_P2P_ADVICE}" if is_cuda else late)
        if not self._run(ranks, partial(self._try, ranks), _SELF_CHECK_S):
            raise _Stuck(f"the ranks did not finish their first pass in {_SELF_CHECK_S} s")
        ranks.at_work, self._ranks, self.outage = True, ranks, None
        _log.info("the DiT stage's ranks on %s take work", devices)
        if not self._started.done():
            self._started.set_result(None)
        self._watch(ranks, lambda: False)

    def _watch(self, ranks: Ranks, until: Callable[[], bool]) -> None:
        ranks.watch(lambda: until() or self._closed.is_set())
        if self._closed.is_set():
            raise _Closed

    def _run(
        self, ranks: Ranks, work: Callable[[], None], limit_s: float, ended: Callable[[], bool] = lambda: True
    ) -> bool:
        """Run `work` in a thread, as it may hang. Return whether it finished and `ended()` held in time."""

        def on_the_leaders_device() -> None:
            with torch.no_grad(), on_device(self._devices[0]):
                work()

        def is_over() -> bool:
            return outcome.done() and (outcome.exception() is not None or ended())

        outcome, deadline = in_thread("dit-self-check", on_the_leaders_device), time.monotonic() + limit_s
        self._watch(ranks, lambda: is_over() or time.monotonic() > deadline)
        if not is_over():
            return False
        if error := outcome.exception():
            raise error if isinstance(error, SetupError) else SetupError(f"rank 0 {messages.describe(error)}")
        return True

    def _wait_for_the_model(self) -> None:
        with self._turn:  # the self-check's unsplit passes also use the model, without this lock
            pass

    def _try(self, ranks: Ranks) -> None:
        assert self._self_check is not None
        self._self_check(partial(_LeadingPass, ranks, self._turn))
