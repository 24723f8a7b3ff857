"""The coordinator's questions to a replica, before it gives it work."""

import logging
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from triton_omni.bagel.checkpoint import Checkpoint
from triton_omni.errors import StageFailed
from triton_omni.kv.store import Store
from triton_omni.kv.ticket import Blob
from triton_omni.serving import wire
from triton_omni.serving.cluster.identity import identity
from triton_omni.settings import Settings

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Line:
    """How to ask one stage."""

    call: Callable[[bytes], bytes]
    secret: str


class Vetting:
    """Each check raises a `RequestError` or a `ConnectionError` unless it passes."""

    def __init__(
        self, checkpoint: Checkpoint, settings: Settings, store: Store, line_to: Callable[[str], Line | None]
    ) -> None:
        """`line_to` gives a line to any replica of a stage that has passed `self_check`."""
        self._checkpoint, self._settings, self._store, self._line_to = checkpoint, settings, store, line_to

    def greet(self, stage: str, line: Line, caller: str) -> str:
        """Return the id of a new session. A stage that differs from this server refuses."""
        hello = wire.Hello(line.secret, caller, identity(stage, self._checkpoint, self._settings))
        return line.call(wire.encode(hello)).decode(errors="replace")

    def self_check(self, stage: str, line: Line, name: str) -> None:
        """Have the replica compare itself with the other stage.

        A DiT replica waits for the AR stage, so that each is compared. An AR stage that returns meets one.
        """
        if not self._settings.self_check:
            return
        if (other := self._line_to("dit" if stage == "ar" else "ar")) is None:
            if stage == "dit":
                raise ConnectionError("its self-check waits for the AR stage")
            return
        findings = wire.decode(other.call(wire.encode(wire.ShowFindings(other.secret))), wire.Findings)
        engine = self._settings.ar_engine
        error = wire.decode(line.call(wire.encode(wire.Compare(line.secret, findings, engine))), float | None)
        if error is None:
            _log.warning("no self-check with %s: one stage has it off, or too small a pool", name)
        else:
            _log.info("the %s AR engine passed its self-check with %s, within %.2g", engine, name, error)

    def check_store(self, line: Line) -> str | None:
        """Have the replica read from this server's store. If the store itself fails, return the reason."""
        with ExitStack() as slot:
            try:
                blob = slot.enter_context(sample(self._store))
            except StageFailed as error:
                return error.detail
            try:
                line.call(wire.encode(wire.Read(line.secret, blob)))
            except StageFailed as error:
                raise StageFailed(f"it cannot read the front's KV store: {error.detail}") from None
        return None


@contextmanager
def sample(store: Store) -> Iterator[Blob]:
    key = store.open_slot()
    try:
        yield store.put(key, secrets.token_bytes(16))
    finally:
        store.release(key)
