"""The messages between the leader and a follower. They are pickled, over a private socket pair."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from triton_omni.bagel.linear.low_rank import Adapter
from triton_omni.bagel.model.models import ImageModel

HEARTBEAT_S = 0.5
ECHO_S = 2.0  # a failed collective is reported after this delay, so that its cause arrives first

LoadModel = Callable[[torch.device], ImageModel]  # it must pickle


class LoadWeights(NamedTuple):
    load: LoadModel
    device: torch.device
    threads: int


class Connect(NamedTuple):
    rendezvous: str
    ranks: int


class Keep(NamedTuple):
    """Allocate a job's KV cache. Its values follow in a broadcast."""

    cache: int
    shape: tuple[int, ...]


class KeepAdapter(NamedTuple):
    """Allocate an adapter. The values of its tensors follow, in a broadcast each."""

    adapter: int
    shapes: Adapter  # on the meta device


class Free(NamedTuple):
    kept: int  # a cache or an adapter


class Run(NamedTuple):
    cache: int
    contexts: list[tuple[range, range, int]]  # the slots, span and position of each `BranchKv`
    text_expert: bool
    kv_only: bool
    lora: tuple[int, float] | None  # a kept adapter and its scale


class Heartbeat(NamedTuple):
    loaded: bool


class Fault(NamedTuple):
    detail: str


Instruction = LoadWeights | Connect | Keep | KeepAdapter | Free | Run


def describe(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"failed with {type(error).__name__}: {first_line}"
