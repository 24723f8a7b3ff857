"""Stops a model's BLS calls while Triton unloads it.

To unload a model, Triton waits for its pending responses, then for one second, and then for a moment at which
the model has no BLS call open. It then stops serving the model's calls, and only afterwards runs `finalize`.
Overlapping polls would postpone that moment for ever, and a call after it crashes the server. So a model with
no pending response checks that it is still loaded before it calls. Its polls cause two checks a second.

That check is a BLS call too. If the last one is too old, as after a slow call, Triton may already have
stopped serving. The gate then first waits briefly for `finalize`, which closes it.
"""

import threading
import time
from collections.abc import Callable

from triton_omni.api.errors import Reason, StageFailed

_FRESH_S = 0.1  # this plus one poll's wait must stay under `_SAFE_S`
_SAFE_S = 0.8
_FINALIZE_S = 0.5


class CallGate:
    def __init__(self) -> None:
        self.is_loaded: Callable[[], bool] = lambda: False
        self._changed, self._owed, self._is_closed = threading.Condition(), 0, False
        self._loaded_at = self._unloaded_at = 0.0  # when the model was last seen in each state

    def note_request(self, owed: int = 0) -> None:
        """A request proves that the model is loaded. `owed` is the change in pending responses."""
        with self._changed:
            self._owed += owed
            self._loaded_at = time.monotonic()
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def check(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_shut() or self._age() < _SAFE_S, _FINALIZE_S)
            must_ask, now = not self._is_shut() and self._age() >= _FRESH_S, time.monotonic()
        is_loaded = must_ask and self.is_loaded()
        with self._changed:
            if is_loaded:
                self._loaded_at = max(self._loaded_at, now)
            elif must_ask:
                self._unloaded_at = max(self._unloaded_at, now)
            if self._is_shut():
                raise StageFailed("its caller is being unloaded", Reason.NOT_LOADED)

    def _age(self) -> float:
        return 0 if self._owed else time.monotonic() - self._loaded_at

    def _is_shut(self) -> bool:
        return self._is_closed or (not self._owed and self._unloaded_at > self._loaded_at)
