"""A rank's end of `torch.distributed`: NCCL between GPUs, and gloo between CPUs.

It uses a back end of its own, not the default group, as the back end is replaced whenever a rank is lost.
"""

import os
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from triton_omni.api.errors import SetupError
from triton_omni.runtime.threads import spawn

_TIMEOUT = timedelta(minutes=15)  # for NCCL and gloo; the limits in `Ranks` always expire first
_POLL = timedelta(milliseconds=100)
_ABORT_S = 2
_NCCL_ENVIRONMENT = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",  # for GPUs that have neither a link nor shared memory
    "NCCL_RAS_ENABLE": "0",  # NCCL would otherwise listen on a fixed port
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",  # torch would otherwise end the leader if a follower fails
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",  # torch would otherwise keep reading the rendezvous file
}


class CollectiveError(Exception):
    """A collective failed, which usually means that another rank has failed."""


def require_backend(device: torch.device) -> None:
    name = "nccl" if device.type == "cuda" else "gloo"
    if not (distributed.is_available() and distributed.is_backend_available(name)):
        raise SetupError(f"dit_parallel needs {name}, and PyTorch {torch.__version__} was built without it")


class Collectives:
    """All ranks make the same calls in the same order. On a GPU a call only queues work."""

    def __init__(self, rendezvous: str, rank: int, size: int, device: torch.device) -> None:
        """Block until all ranks have connected through the file `rendezvous`."""
        self.rank, self.size, self._device = rank, size, device
        self._unfinished: deque[Any] = deque()  # only the leader keeps these
        self._backend = _connect(rendezvous, rank, size, device)
        self.all_gather(torch.zeros(1, device=device))  # NCCL connects at the first collective

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite `tensor` with the leader's values."""
        self._run(lambda backend: backend.broadcast([tensor]))

    def scatter(self, own: Tensor, shares: Sequence[Tensor] = ()) -> Tensor:
        """Fill `own` with this rank's element of `shares`, which only the leader passes."""
        self._run(lambda backend: backend.scatter([own], [list(shares)] if shares else []))
        return own

    def all_gather(self, own: Tensor, into: Tensor | None = None) -> Tensor:
        """Return `[ranks, *own.shape]`."""
        gathered = own.new_empty(self.size, *own.shape) if into is None else into
        self._run(lambda backend: backend._allgather_base(gathered.view(-1), own.view(-1)))
        return gathered

    def oldest_unfinished(self) -> object | None:
        """Return the oldest collective that is still running. Only the monitoring thread may call this."""
        while self._unfinished and self._unfinished[0].is_completed():
            self._unfinished.popleft()
        return self._unfinished[0] if self._unfinished else None

    def abort(self) -> None:
        """Unblock every waiting thread and the device. Queued collectives then produce wrong values."""
        last, self._backend = [self._backend], None
        self._unfinished.clear()

        def drop() -> None:
            if self._device.type == "cuda":  # gloo's abort does nothing, and is missing in torch 2.6
                last[0].abort()
            last.clear()

        spawn("dit-abort", drop).join(_ABORT_S)  # the abort may hang, as may the destructor

    def _run(self, start: Callable[[Any], Any]) -> None:
        if self._backend is None:
            raise CollectiveError("the group was given up")
        try:
            work = start(self._backend)
            if self.rank == 0:
                self._unfinished.append(work)
            # gloo cannot be aborted, and may miss that a peer has died in the middle of a message.
            while self._device.type == "cpu" and not work.is_completed():
                if self._backend is None:
                    raise CollectiveError("the group was given up")
                with suppress(RuntimeError):  # a time-out raises too; the final wait repeats a real error
                    work.wait(_POLL)
            work.wait()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise CollectiveError(str(error)) from error


def _connect(rendezvous: str, rank: int, size: int, device: torch.device) -> Any:
    library: Any = distributed  # a build has only some of these names
    placement = {}
    if device.type == "cuda":
        os.environ.update(_NCCL_ENVIRONMENT)
        backend, options = library.ProcessGroupNCCL, library.ProcessGroupNCCL.Options()
        # From torch 2.16 the default is GPU number `rank`. Earlier versions use the first tensor's GPU.
        if "device_id" in backend.__init__.__doc__:  # where pybind11 keeps the signature
            placement["device_id"] = device
    else:
        backend, options = library.ProcessGroupGloo, library.ProcessGroupGloo._Options()
        options._devices = [backend.create_device(hostname="127.0.0.1")]
    options._timeout = _TIMEOUT
    return backend(library.FileStore(os.fsencode(rendezvous), size), rank, size, options, **placement)
