"""`bagel_ar` and `bagel_dit`, the two models that import torch."""

from triton_omni.assembly import Assembly
from triton_omni.kv.store import SharedMemoryStore
from triton_omni.serving.triton.worker import WorkerModel


class _Stage(WorkerModel):
    def assembly(self) -> Assembly:
        return Assembly(self.checkpoint, SharedMemoryStore(self.folder.path), self.settings, self.metrics)


class Ar(_Stage):
    def start(self) -> None:
        assembly = self.assembly()
        self.serve(engine := assembly.ar())
        assembly.check_ar(engine, self.folder.path)


class Dit(_Stage):
    def start(self) -> None:
        assembly = self.assembly()
        self.serve(assembly.dit())
        assembly.check_dit(self.folder.path)
