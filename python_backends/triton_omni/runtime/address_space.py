"""Support for `ulimit -v`, which counts the addresses that a process reserves, even if it never uses them."""

import ctypes
import os
import re
import resource

from triton_omni.api.errors import SetupError

_LEAST_GIB = 4  # tritonserver alone reserves 2.9
_ARENAS, _M_ARENA_MAX = 16, -8
_SYMPTOMS = re.compile(
    "MemoryError|bad_alloc|Cannot allocate memory|failed to map segment"
    "|can't start new thread|ThreadPoolBuildError"
)


def limit_arenas() -> None:
    """Cap malloc's arenas, in child processes too. glibc reserves 64 MiB for each, and makes 8 a core."""
    if limit() is not None and "MALLOC_ARENA_MAX" not in os.environ:
        os.environ["MALLOC_ARENA_MAX"] = str(_ARENAS)
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, _ARENAS)


def require_room_for_a_server() -> None:
    """Refuse a low limit early, because a library that runs out as it loads may hang."""
    if (size := limit()) is not None and size < _LEAST_GIB << 30:
        raise SetupError(f"{_allowance(size)}, and a server needs at least {_LEAST_GIB} GiB")


def has_run_out(error: BaseException) -> bool:
    return limit() is not None and bool(_SYMPTOMS.search(f"{type(error).__name__} {error}"))


def with_limit(failure: str) -> str:
    """Name the limit, if there is one. A process that reaches it often dies without a word."""
    return failure if (size := limit()) is None else f"{failure}; {_allowance(size)}, which may be too little"


def limit() -> int | None:
    soft = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if soft == resource.RLIM_INFINITY else soft


def _allowance(size: int) -> str:
    return f"ulimit -v allows each process {size * 10 // 2**30 / 10} GiB of address space"
