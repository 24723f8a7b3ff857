"""The checks that a replica must pass before the coordinator gives it work."""

import logging
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from triton_omni.api.errors import Reason, StageFailed, quote
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.jobs.ticket import Blob
from triton_omni.kv.store import Store
from triton_omni.rpc import wire
from triton_omni.settings import Settings

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StageCaller:
    """The function that calls one stage, and the secret that the stage expects."""

    call: Callable[[bytes], bytes]
    secret: str

    def ask(self, inquiry: wire.Inquiry, expected: Any = None) -> Any:
        return wire.read_reply(self.call(wire.encode(inquiry)), expected)


@dataclass(frozen=True)
class Handshake:
    """Each check raises a `RequestError` or a `ConnectionError` unless it passes."""

    checkpoint: Checkpoint
    settings: Settings
    store: Store
    caller_for: Callable[[str], StageCaller | None]  # any replica of a stage that has passed `self_check`
    failures: dict[str, str | None] = field(default_factory=dict)  # by replica; None if its self-check passed

    @property
    def engine_failure(self) -> str | None:
        """Blame the AR engine only if it has failed its self-check with every replica so far."""
        failures = list(self.failures.values())
        return failures[0] if failures and all(failures) else None

    def greet(self, stage: str, caller: StageCaller, caller_id: str) -> str:
        """Return the id of a new session. A stage that differs from this server refuses."""
        hello = wire.Hello(caller.secret, caller_id, identity(stage, self.checkpoint, self.settings))
        return caller.call(wire.encode(hello)).decode(errors="replace")

    def self_check(self, stage: str, caller: StageCaller, name: str) -> None:
        """Have the replica compare itself with the other stage.

        Every DiT replica waits for the AR stage. An AR stage that reconnects is compared with any one DiT.
        """
        if not self.settings.self_check:
            return
        if (other := self.caller_for("dit" if stage == "ar" else "ar")) is None:
            if stage == "dit":
                raise ConnectionError("its self-check waits for the AR stage")
            return
        findings = other.ask(wire.ShowFindings(other.secret), wire.Findings)
        engine = self.settings.ar_engine
        try:
            error = caller.ask(wire.Compare(caller.secret, findings, engine), float | None)
        except StageFailed as failure:
            if failure.reason is Reason.SELF_CHECK:
                self.failures.setdefault(name, failure.detail)
            raise
        self.failures[name] = None
        if error is None:
            _log.warning("no self-check with %s: one stage has it off, or too small a pool", name)
        else:
            _log.info("the %s AR engine passed its self-check with %s, within %.2g", engine, name, error)

    def check_store(self, caller: StageCaller) -> str | None:
        """Have the replica read our store. If the store or one of its ranks is down, return the reason."""
        with ExitStack() as cleanup:
            try:
                blob = cleanup.enter_context(sample(self.store))
            except StageFailed as error:
                return error.detail
            try:
                caller.ask(wire.Read(caller.secret, blob))
            except StageFailed as error:
                if error.reason is Reason.RANK_LOST:
                    return error.detail
                raise StageFailed(f"it cannot read the front's KV store: {error.detail}") from None
        return None


@contextmanager
def sample(store: Store) -> Iterator[Blob]:
    key = store.open_key()
    try:
        yield store.put(key, secrets.token_bytes(16))
    finally:
        store.release(key)


def identity(stage: str, checkpoint: Checkpoint, settings: Settings) -> dict[str, str]:
    """Return the values that a coordinator and a stage must agree on before they work together."""
    common = {**checkpoint.identity(settings), "protocol": str(wire.PROTOCOL)}
    if stage != "ar":
        adapters = sorted(checkpoint.adapters.items())
        digests = {f"lora {name}": adapter.digest for name, adapter in adapters}
        room = {"max_adapter_bytes": str(int(settings.max_adapter_bytes or 0))}  # its memory plan needs that
        return {**common, "lora": ", ".join(name for name, _ in adapters), **digests, **room}
    # The coordinator reports the engine in every answer, and plans for the pool.
    context = checkpoint.config.transformer.context
    longest = min(context, settings.pool_tokens(context))
    return {**common, "ar_engine": settings.ar_engine, "kv_cache_tokens, up to the context": str(longest)}


def mismatch(stage: Mapping[str, str], front: Mapping[str, str]) -> str | None:
    differences = [
        f"{name} ({quote(value)} on the stage, {quote(front.get(name))} on the front)"
        for name, value in stage.items()
        if front.get(name) != value
    ]
    return f"they differ in {' and '.join(differences)}" if differences else None
