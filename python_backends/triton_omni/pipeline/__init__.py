"""The coordinator and both stages in the caller's process."""

import gc
import os
import queue
import secrets
import weakref
from contextlib import ExitStack

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from triton_omni.api.adapters import checked_adapter_name
from triton_omni.api.errors import SetupError, StageFailed
from triton_omni.api.interface import Bagel, OnUpdate
from triton_omni.api.result import Result, to_update
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.files.hub import open_checkpoint
from triton_omni.bagel.files.uploads import checked_upload
from triton_omni.coordinator.coordinator import Coordinator
from triton_omni.coordinator.generation import Stages
from triton_omni.jobs import intake
from triton_omni.jobs.messages import CallInfo, Event, Failed, Progress, RequestJob, Sample
from triton_omni.jobs.ticket import Blob
from triton_omni.kv import outbox
from triton_omni.kv.opening import open_store, store_budget
from triton_omni.pipeline.engine_choice import choose_engine, fall_back
from triton_omni.pipeline.memory.fitting import fit_to_memory, precheck
from triton_omni.pipeline.memory.memory_plan import as_asked
from triton_omni.runtime.metrics import Metrics
from triton_omni.runtime.run_folder import RunFolder
from triton_omni.settings import Settings, parse_settings


class Pipeline(Bagel):
    """BAGEL without a server. It gives the same bytes as one, and threads may share it."""

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: object) -> None:
        """`model` is a folder or a Hugging Face id. `settings` are those of `serve`, such as `dtype`."""
        self._settings = parse_settings({**settings, "model": None if model is None else os.fspath(model)})
        _refuse_what_needs_a_server(self._settings)
        checkpoint = self._open_checkpoint()
        try:
            self._start(checkpoint)
            return
        except SetupError as error:
            self._settings = fall_back(self._settings, error)
        gc.collect()  # the plan counts what is free, and the first try's weights may be in a cycle
        self._start(checkpoint)

    def _start(self, checkpoint: Checkpoint) -> None:
        self._settings = fit_to_memory(choose_engine(as_asked(self._settings, checkpoint, one_process=True)))

        # These import torch, so they come after the quick refusals.
        from triton_omni.pipeline.self_check.check import SelfCheck
        from triton_omni.pipeline.stage_factory import StageFactory

        with ExitStack() as cleanup:
            folder = RunFolder()
            cleanup.callback(folder.close)
            metrics = Metrics()
            store_bytes = store_budget(self._settings, folder)
            store = open_store(self._settings, folder.path, metrics, store_bytes)
            cleanup.callback(store.close)
            factory = StageFactory(checkpoint, store, self._settings, metrics)
            cleanup.callback((ar := factory.ar()).close)
            cleanup.callback((dit := factory.dit(folder=folder.path)).close)
            self_check = SelfCheck(factory, folder.path)
            self_check.check_ar(ar)
            self_check.check_dit()
            stages = Stages(ar, dit, store)
            coordinator = Coordinator(checkpoint, stages, self._settings, store_bytes, metrics, folder.path)
            cleanup.callback(coordinator.close)
            self._checkpoint, self._folder = checkpoint, folder.path
            self._coordinator: Coordinator | None = coordinator
            self._finalizer = weakref.finalize(self, cleanup.pop_all().close)

    def _open_checkpoint(self) -> Checkpoint:
        return open_checkpoint(self._settings, precheck(self._settings, one_process=True))

    def _generate(
        self,
        inputs: dict[str, object],
        files: list[bytes],
        mask: bytes | None,
        samples: int,
        on_update: OnUpdate | None,
    ) -> list[Result]:
        coordinator = self._open_coordinator()
        payload = replace(
            intake.make_payload(inputs, files, self._settings, mask=mask), call=CallInfo(samples)
        )
        job_id, results = secrets.token_hex(8), dict[int, Result]()
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        trajectories: dict[Blob, NDArray[np.uint8]] = {}

        def hear(event: Event) -> None:
            if isinstance(event, Sample) and event.trajectory:  # at once, as `on_update` may outlast it
                trajectories[event.trajectory] = outbox.take(self._folder, event.trajectory)
            events.put(event)

        coordinator.submit(RequestJob(id=job_id, request_id=job_id, payload=payload), hear)
        try:
            while len(results) < samples:
                match event := events.get():
                    case Progress() if on_update:
                        on_update(to_update(event.info, event.text, event.preview or event.picture))
                    case Sample():
                        results[event.info.get("sample", 0)] = event.to_result(trajectories.pop)
                    case Failed():
                        raise event.failure.error
        finally:
            coordinator.abort(job_id)
        return [results[each] for each in range(samples)]

    def _load_adapter(self, name: str, file: bytes, config: bytes) -> str:
        registry = self._open_coordinator().adapters
        with checked_upload(file, config, self._checkpoint, self._settings, self._folder) as upload:
            registry.change(name, upload)
            return upload.digest

    def unload_adapter(self, name: str) -> None:
        self._open_coordinator().adapters.change(checked_adapter_name(name), None)

    def list_adapters(self) -> dict[str, str]:
        return self._open_coordinator().adapters.digests()

    def _open_coordinator(self) -> Coordinator:
        if (coordinator := self._coordinator) is None:
            raise StageFailed("coordinator: it has been closed")
        return coordinator

    def close(self) -> None:
        """Free the model and empty the store. That also happens when the pipeline is dropped."""
        self._coordinator = None
        self._finalizer()

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _refuse_what_needs_a_server(settings: Settings) -> None:
    if settings.spans_hosts:
        name = next(name for name in ("ar_url", "dit_url", "stages") if getattr(settings, name))
        raise SetupError(f"{name} needs a server: a Pipeline runs every stage in this process")
    if len(settings.dit_devices) > 1:
        raise SetupError(
            "more than one dit_device needs a server, or dit_parallel: a Pipeline has one DiT stage"
        )
