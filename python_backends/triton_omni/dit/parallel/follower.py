"""The process of a rank other than 0. It executes the leader's instructions in order until it is killed."""

import os
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

import torch
from torch import Tensor

from triton_omni.api.errors import SetupError
from triton_omni.bagel.linear.low_rank import Adapter, ScaledAdapter
from triton_omni.bagel.model.models import ImageModel
from triton_omni.device.streams import StageStream
from triton_omni.dit.parallel import messages
from triton_omni.dit.parallel.collectives import CollectiveError, Collectives
from triton_omni.dit.parallel.share_pass import SharePass
from triton_omni.dit.span_pass import BranchKv
from triton_omni.runtime.threads import spawn


class Follower:
    _model: ImageModel
    _collectives: Collectives

    def __init__(self, rank: int) -> None:
        self.loaded, self._rank = False, rank
        self._caches: dict[int, Tensor] = {}
        self._adapters: dict[int, Adapter] = {}

    @torch.no_grad()
    def obey(self, instruction: messages.Instruction) -> None:
        match instruction:
            case messages.LoadWeights(load, device, threads):
                torch.set_num_threads(threads)
                StageStream(device).adopt()
                self._model, self.loaded = load(device), True
            case messages.Connect(rendezvous, ranks):
                self._collectives = Collectives(rendezvous, self._rank, ranks, self._model.markers.device)
            case messages.Keep(cache, shape):
                self._caches[cache] = self._model.markers.new_empty(shape)
                self._collectives.broadcast(self._caches[cache])
            case messages.KeepAdapter(adapter, shapes):
                self._adapters[adapter] = shapes.map(lambda like: self._model.markers.new_empty(like.shape))
                for tensor in self._adapters[adapter].tensors():
                    self._collectives.broadcast(tensor)
            case messages.Free(kept):
                self._caches.pop(kept, None)
                self._adapters.pop(kept, None)
            case messages.Run():
                contexts = [BranchKv(self._caches[instruction.cache], *each) for each in instruction.contexts]
                expert = self._model.text_expert if instruction.text_expert else self._model.image_expert
                share = SharePass(self._model, contexts, self._collectives, kv_only=instruction.kv_only)
                lora = instruction.lora
                share.run(expert, None, ScaledAdapter(self._adapters[lora[0]], lora[1]) if lora else None)


def main(rank: int) -> None:
    """Run a follower. Its standard input is a socket to the leader."""
    leader, follower, sending = Connection(0), Follower(rank), threading.Lock()

    def beat() -> None:
        with suppress(OSError):
            while True:
                with sending:
                    leader.send(messages.Heartbeat(follower.loaded))
                time.sleep(messages.HEARTBEAT_S)
        os._exit(0)  # the leader has gone, and a collective might never return

    heart = spawn("heartbeat", beat)
    try:
        while True:
            follower.obey(leader.recv())
    except Exception as error:
        if isinstance(error, CollectiveError | EOFError | ConnectionError):
            time.sleep(messages.ECHO_S)
        elif not isinstance(error, SetupError):
            traceback.print_exc()
        detail = f"cannot start: {error}" if isinstance(error, SetupError) else messages.describe(error)
        with suppress(OSError), sending:
            leader.send(messages.Fault(detail))
    heart.join()  # if it exited, the leader might report the exit instead of the fault
