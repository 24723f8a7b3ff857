"""The messages between the leader and a follower. They are pickled, over a private socket pair."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from triton_omni.bagel.model.models import ImageModel
from triton_omni.jobs.messages import Lora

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


class Free(NamedTuple):
    cache: int


class Run(NamedTuple):
    cache: int
    contexts: list[tuple[range, range, int]]  # the slots, span and position of each `BranchKv`
    text_expert: bool
    kv_only: bool
    lora: Lora | None


class Heartbeat(NamedTuple):
    loaded: bool


class Fault(NamedTuple):
    detail: str


Instruction = LoadWeights | Connect | Keep | Free | Run


def describe(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"failed with {type(error).__name__}: {first_line}"
