"""One generation of follower processes. All of them are killed at the first fault."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue

import torch
from torch import Tensor

from triton_omni.api.errors import Reason, StageFailed
from triton_omni.bagel.linear.low_rank import Adapter
from triton_omni.dit.parallel import messages
from triton_omni.dit.parallel.collectives import CollectiveError, Collectives
from triton_omni.runtime.threads import Inbox, spawn

_TICK_S = 0.1
_SILENT_S = 8.0
_SILENT_AT_START_S = 120.0  # importing torch, or compiling a kernel, can stop all of a process's threads
# The longest time in one collective. A CPU can take minutes for a layer, and its ranks drift as far apart.
_STALLED_S = {"cuda": 10.0, "cpu": 600.0}
# The kernel kills a follower, even a frozen one, when its leader dies. Only the leader handles Ctrl-C.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; "  # first, as -c would import from the working folder
    "import ctypes, signal; ctypes.CDLL(None).prctl(1, signal.SIGKILL); "  # PR_SET_PDEATHSIG
    "signal.signal(signal.SIGINT, signal.SIG_IGN); "
    f"from {__package__}.follower import main; main(int(sys.argv[1]))"
)


class RankLost(StageFailed):
    def __init__(self, detail: str) -> None:
        super().__init__(detail, Reason.RANK_LOST)


class Ranks:
    """One thread must start, watch and close the followers, as the kernel kills them when it ends."""

    collectives: Collectives

    def __init__(self, devices: Sequence[torch.device], folder: Path) -> None:
        self.at_work = False  # once this is set, the time limits are short
        self._devices, self._rendezvous = devices, folder / f"ranks-{secrets.token_hex(8)}"
        self._followers: dict[int, tuple[subprocess.Popen[bytes], Connection]] = {}
        self._loading = set(range(1, len(devices)))
        self._news: Inbox[tuple[int, messages.Heartbeat | messages.Fault]] = Inbox()
        self._instructions: SimpleQueue[messages.Instruction | None] = SimpleQueue()
        self._kept: set[int] = set()  # the ids of the caches and adapters that the followers hold
        self._fault, self._closed = "the group was closed", threading.Event()
        self._threads: list[threading.Thread] = []

    def start(self, load: messages.LoadModel) -> None:
        environment = {"OMP_WAIT_POLICY": "passive", **os.environ}  # CPU ranks may share their cores
        for rank in sorted(self._loading):
            ours, theirs = socket.socketpair()
            with ours, theirs:
                command = [sys.executable, "-c", _PROGRAM, str(rank), *sys.path]
                process = subprocess.Popen(command, stdin=theirs.fileno(), env=environment)
                self._followers[rank] = process, Connection(ours.detach())
            self._threads.append(spawn(f"dit-rank-{rank}", self._attend_to, rank, load))
        self._threads.append(spawn("dit-instructions", self._send_instructions))

    @property
    def loaded(self) -> bool:
        return not self._loading

    def join(self) -> None:
        """Connect the ranks once they are `loaded`. This blocks, so the watching thread must not call it."""
        self._instructions.put(messages.Connect(str(self._rendezvous), len(self._devices)))
        self.collectives = Collectives(str(self._rendezvous), 0, len(self._devices), self._devices[0])

    @contextmanager
    def following(self, run: messages.Run, cache: Tensor, adapter: Adapter | None) -> Iterator[None]:
        """Make the followers run the pass that the block runs here. Any failure ends the whole group."""
        try:
            if id(cache) not in self._kept:
                self._share(cache, messages.Keep(id(cache), tuple(cache.shape)), [cache])
            if adapter and id(adapter) not in self._kept:
                shapes = adapter.map(lambda tensor: torch.empty(tensor.shape, device="meta"))
                self._share(adapter, messages.KeepAdapter(id(adapter), shapes), adapter.tensors())
            self._instructions.put(run)
            yield
        except Exception as error:
            if isinstance(error, CollectiveError):
                self._closed.wait(messages.ECHO_S)
            self._news.put((0, messages.Fault(messages.describe(error))))
            self._closed.wait()
            raise RankLost(self._fault) from None

    def watch(self, until: Callable[[], bool]) -> None:
        """Raise `RankLost` at the first fault."""
        silent_s = _SILENT_S if self.at_work else _SILENT_AT_START_S
        clock, heard = 0.0, dict.fromkeys(self._followers, 0.0)
        oldest, oldest_since = None, 0.0
        while not until():
            before, news = time.monotonic(), self._news.take_all(_TICK_S)
            clock += min(time.monotonic() - before, 2 * _TICK_S)  # time in a paused container does not count
            for rank, message in news:
                if isinstance(message, messages.Fault):
                    raise self._lost(f"{self._name(rank)} {message.detail}")
                heard[rank] = clock
                if message.loaded:
                    self._loading.discard(rank)
            for rank, last in heard.items():
                if clock - last > silent_s:
                    raise self._lost(f"{self._name(rank)} has not answered for {silent_s:g} s")
            if not self.at_work:
                continue
            if (work := self.collectives.oldest_unfinished()) is None or work is not oldest:
                oldest, oldest_since = work, clock
            if clock - oldest_since > (limit_s := _STALLED_S[self._devices[0].type]):
                ranks = ", ".join(map(str, self._devices))
                raise self._lost(f"the ranks on {ranks} have been in one collective for {limit_s:g} s")

    def close(self) -> None:
        self._closed.set()
        self._instructions.put(None)
        for process, _ in self._followers.values():
            process.kill()
        self._rendezvous.unlink(missing_ok=True)  # or the FileStore would write to it when dropped
        if hasattr(self, "collectives"):
            self.collectives.abort()
        for thread in self._threads:
            thread.join()
        for _, connection in self._followers.values():
            connection.close()
        self._rendezvous.unlink(missing_ok=True)  # a dying follower may have created it again

    def _share(self, owner: object, keep: messages.Instruction, tensors: Iterable[Tensor]) -> None:
        """Give the followers copies of `tensors`, which they hold for as long as `owner` lives here."""
        self._kept.add(id(owner))
        weakref.finalize(owner, _free, id(owner), self._kept, self._instructions)
        self._instructions.put(keep)
        for tensor in tensors:
            self.collectives.broadcast(tensor)

    def _lost(self, fault: str) -> RankLost:
        self._fault = fault
        return RankLost(fault)

    def _name(self, rank: int) -> str:
        return f"rank {rank} on {self._devices[rank]}"

    def _attend_to(self, rank: int, load: messages.LoadModel) -> None:
        process, connection = self._followers[rank]
        with suppress(EOFError, OSError):
            connection.send(messages.LoadWeights(load, self._devices[rank], torch.get_num_threads()))
            while True:
                self._news.put((rank, connection.recv()))
        status = process.wait()
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        self._news.put((rank, messages.Fault(f"died ({cause})")))

    def _send_instructions(self) -> None:
        while (instruction := self._instructions.get()) is not None:
            for _, connection in self._followers.values():
                with suppress(OSError):  # `_attend_to` reports a broken connection
                    connection.send(instruction)


def _free(owner: int, kept: set[int], instructions: SimpleQueue[messages.Instruction | None]) -> None:
    """Free the followers' copies. This finalizer can run in any thread, so it takes no lock."""
    kept.discard(owner)
    instructions.put(messages.Free(owner))
