"""When a Triton model may call the others.

A second after its unloading began, and once it owes no response, Triton waits for a moment in which a model
has no call open. Then it stops serving its calls, and only then runs `finalize`. Polls that overlap would
put that moment off for ever, and a call after it crashes the server. So a model that owes nothing asks
before a call whether it is still loaded, which its polls make it do twice a second.

Asking is a call too. After a longer gap, as behind a slow call, Triton may have stopped serving just now,
so `finalize` gets time to come first.
"""

import threading
import time
from collections.abc import Callable

from triton_omni.api.errors import Reason, StageFailed

_FRESH_S = 0.1  # with one poll's wait, still within `_SAFE_S`
_SAFE_S = 0.8
_FINALIZE_S = 0.5


class CallGate:
    def __init__(self) -> None:
        self.is_loaded: Callable[[], bool] = lambda: False
        self._changed, self._owed, self._is_closed = threading.Condition(), 0, False
        self._loaded_at = self._unloaded_at = 0.0  # when it was last known to be either

    def note_request(self, owed: int = 0) -> None:
        """Triton keeps a model that has a request. `owed` is the change in the responses yet to be sent."""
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
