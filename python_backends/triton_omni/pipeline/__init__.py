"""The coordinator and both stages in the caller's process."""

import os
import queue
import secrets
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack

from triton_omni import intake
from triton_omni.bagel.checkpoint import Checkpoint
from triton_omni.bagel.hub import locate
from triton_omni.coordinator.coordinator import Coordinator
from triton_omni.coordinator.generation import Stages
from triton_omni.errors import SetupError, StageFailed, parse_error
from triton_omni.jobs import Answer, Event, Failed, Progress, RequestJob
from triton_omni.metrics import Metrics
from triton_omni.owned_store import open_owned_store
from triton_omni.result import Result, Update, to_result, to_update
from triton_omni.run_folder import RunFolder
from triton_omni.settings import Settings, parse_settings
from triton_omni.sources import Source, read_sources


class Pipeline:
    """BAGEL without a server. It gives the same bytes as one, and threads may share it."""

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: object) -> None:
        """`model` is a folder or a Hugging Face id. `settings` are those of `serve`, such as `dtype`."""
        self._settings = parse_settings({**settings, "model": None if model is None else os.fspath(model)})
        _refuse_what_needs_a_server(self._settings)
        checkpoint = self._open_checkpoint()

        from triton_omni.assembly import Assembly  # imports torch, which a client does not need

        with ExitStack() as cleanup:
            folder = RunFolder()
            cleanup.callback(folder.close)
            metrics = Metrics()
            store, store_bytes = open_owned_store(self._settings, folder, metrics)
            cleanup.callback(store.close)
            assembly = Assembly(checkpoint, store, self._settings, metrics)
            cleanup.callback((ar := assembly.ar()).close)
            cleanup.callback((dit := assembly.dit()).close)
            assembly.check_ar(ar, folder.path)
            assembly.check_dit(folder.path)
            stages = Stages(ar, dit, store)
            coordinator = Coordinator(checkpoint, stages, self._settings, store_bytes, metrics)
            cleanup.callback(coordinator.close)
            self._coordinator: Coordinator | None = coordinator
            self._finalizer = weakref.finalize(self, cleanup.pop_all().close)

    def _open_checkpoint(self) -> Checkpoint:
        return Checkpoint(locate(self._settings.model, self._settings.revision))

    def generate(
        self,
        text_input: str,
        images: Source | Iterable[Source] | None = None,
        *,
        on_update: Callable[[Update], object] | None = None,
        **inputs: object,
    ) -> Result:
        """Run one request. `inputs` are the Triton model's. An exception in `on_update` cancels it."""
        if (coordinator := self._coordinator) is None:
            raise StageFailed("coordinator: it has been closed")
        order = intake.take_order({**inputs, "text_input": text_input}, read_sources(images), self._settings)
        job_id = secrets.token_hex(8)
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        coordinator.submit(RequestJob(id=job_id, request_id=job_id, order=order), events.put)
        try:
            while True:
                match event := events.get():
                    case Progress() if on_update:
                        on_update(to_update(event.info, event.text))
                    case Answer():
                        return to_result(event)
                    case Failed():
                        raise parse_error(event.message)
        finally:
            coordinator.abort(job_id)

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
    if len(settings.dit_device) > 1:
        raise SetupError("more than one dit_device needs a server: a Pipeline has one DiT stage")
