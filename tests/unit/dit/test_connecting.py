"""How ranks on GPUs connect. NCCL and the followers are stand-ins."""

import os
import threading
import time
from contextlib import closing, nullcontext
from types import SimpleNamespace

import pytest
import torch

from triton_omni import SetupError
from triton_omni.dit.parallel import collectives, group

GPUS = [torch.device("cuda:3"), torch.device("cuda:2")]


class NcclUntilTorch215:
    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        """__init__(self, store: Store, rank: int, size: int, options: Options) -> None"""
        self.gpu = "the first tensor's"


class NcclFromTorch216:
    Options = SimpleNamespace

    def __init__(self, store, rank, size, options, device_id=None):
        """__init__(self, store: Store, rank: int, size: int, options: Options, device_id: torch.device | None
        = None) -> None"""
        self.gpu = device_id or torch.device("cuda", rank)


@pytest.mark.parametrize(
    ("nccl", "gpu"), [(NcclUntilTorch215, "the first tensor's"), (NcclFromTorch216, GPUS[1])]
)
def test_a_rank_connects_on_its_own_gpu_with_either_constructor(nccl, gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", nccl, raising=False)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    assert collectives._connect(str(tmp_path / "ranks"), 1, 2, GPUS[1]).gpu == gpu


class StandInRanks:
    """`hangs` is where they wait until they are closed: in the `call`, on the `device`, or nowhere."""

    loaded = True

    def __init__(self, hangs):
        self._hangs, self.closed = hangs, threading.Event()

    def start(self, load):
        pass

    def join(self):
        if self._hangs == "call":
            self.closed.wait()
        self.collectives = SimpleNamespace(
            oldest_unfinished=lambda: self if self._hangs == "device" else None
        )

    def watch(self, until):
        while not until():
            time.sleep(0.001)

    def close(self):
        self.closed.set()


@pytest.fixture
def start(monkeypatch, tmp_path):
    monkeypatch.setattr(group, "require_backend", lambda _: None)
    monkeypatch.setattr(group, "on_device", lambda _: nullcontext())

    def start_group(ranks, devices, trial):
        monkeypatch.setattr(group, "Ranks", lambda *_: ranks)
        with closing(started := group.RankGroup(devices, None, tmp_path)):
            started.start(trial)

    return start_group


@pytest.mark.parametrize("hangs", ["call", "device"])
@pytest.mark.parametrize("devices", [GPUS, [torch.device("cpu")] * 2], ids=["cuda", "cpu"])
def test_a_first_collective_that_hangs_ends_the_start_with_advice(hangs, devices, start, monkeypatch):
    monkeypatch.setattr(group, "_JOIN_S", 0.05)
    ranks, trials = StandInRanks(hangs), []
    with pytest.raises(
        SetupError, match=f"on {devices[0]}, {devices[1]} .* first collective in 0.05 s"
    ) as late:
        start(ranks, devices, trials.append)
    assert ("NCCL_P2P_DISABLE=1" in str(late.value)) == (devices == GPUS)
    assert (trials, ranks.closed.is_set()) == ([], True)


def test_a_first_pass_that_hangs_is_not_blamed_on_peer_copies(start, monkeypatch):
    monkeypatch.setattr(group, "_SELF_CHECK_S", 1)
    ranks = StandInRanks(hangs=None)
    with pytest.raises(SetupError, match=r"did not finish their first pass in 1 s$"):
        start(ranks, GPUS, lambda _: ranks.closed.wait())
