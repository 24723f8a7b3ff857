"""Tracks the owner's open keys. A thread mirrors them to the master, and catches up after an outage."""

import logging
import threading
import time
from collections.abc import Callable
from itertools import compress

from triton_omni.api.errors import StageFailed
from triton_omni.kv.mooncake import names
from triton_omni.kv.mooncake.client import Absent, MooncakeClient, Unavailable
from triton_omni.runtime.threads import spawn

_log = logging.getLogger(__name__)

_ROUND_S = 0.25
_MARK_WAIT_S = 2.0
_REMOVE_AGAIN_S = 1.0
_SECOND_SWEEP_S = 10.0  # for a writer that saw the mark just before the release, wrote, and then died


class OpenKeys:
    def __init__(self, client: MooncakeClient) -> None:
        self._client, self._owner_mark = client, names.owner_mark(client.segment)
        self._changed = threading.Condition()  # guards the next six fields
        self._open: set[str] = set()
        self._marked: set[str] = set()
        self._released: dict[str, float] = {}  # when each is due for removal
        self._news = False
        self._reachable = True
        self._closing = False
        self._swept: dict[str, float] = {}  # when each is due for its second sweep
        self._owner_mark_may_exist = False
        self._thread = spawn("mooncake-keys", self._run)

    def open(self) -> str:
        """Open a key. This never fails: if the master is down, the key is marked when it returns."""
        key = names.new_key(self._client.segment)
        with self._changed:
            self._open.add(key)
            self._announce()
            if not self._changed.wait_for(lambda: key in self._marked or not self._reachable, _MARK_WAIT_S):
                self._set_reachable(False, "it is slow to answer")
            return key if key in self._marked else names.UNCONFIRMED + key

    def release(self, key: str) -> None:
        key = names.plain(key)
        with self._changed:
            self._open.discard(key)
            self._marked.discard(key)
            self._released[key] = time.monotonic()
            self._announce()

    def close(self) -> None:
        with self._changed:
            for key in list(self._open):
                self.release(key)
            self._closing = True
            self._announce()
        self._thread.join(_MARK_WAIT_S)

    def _announce(self) -> None:
        self._news = True
        self._changed.notify_all()

    def _run(self) -> None:
        closing = False
        while not closing:
            with self._changed:
                self._changed.wait_for(lambda: self._news, _ROUND_S)
                self._news, closing = False, self._closing
            try:
                self._remove_released()
                if self._open:
                    self._mark_open()
                elif self._owner_mark_may_exist:
                    self._owner_mark_may_exist = not all(self._client.remove(self._owner_mark))
            except (Unavailable, Absent) as error:
                self._set_reachable(False, str(error))
            except StageFailed:  # the client was closed while we waited for the master
                return

    def _remove_released(self) -> None:
        with self._changed:
            due = _due(self._released)
        # Marks are removed first, as a writer that finds its mark after writing leaves its entry to us.
        gone = self._remove(names.entry, self._remove(names.mark, due))
        with self._changed:
            self._released |= dict.fromkeys(due, time.monotonic() + _REMOVE_AGAIN_S)
            for key in gone:
                del self._released[key]
        self._swept |= dict.fromkeys(gone, time.monotonic() + _SECOND_SWEEP_S)
        for key in self._remove(names.entry, _due(self._swept)):
            del self._swept[key]

    def _remove(self, name_of: Callable[[str], str], keys: list[str]) -> list[str]:
        """Return the keys whose object is gone."""
        return list(compress(keys, self._client.remove(*map(name_of, keys)))) if keys else []

    def _mark_open(self) -> None:
        self._owner_mark_may_exist = True
        # A master that restarted, or lost its connection to us, has dropped all our marks.
        (remembered,) = self._client.exist(self._owner_mark)
        with self._changed:
            unmarked = self._open - self._marked if remembered else set(self._open)
        for name in [*map(names.mark, unmarked), *([] if remembered else [self._owner_mark])]:
            self._client.write(name, [b"1"], self._client.segment, pinned=True)
        with self._changed:
            self._marked |= unmarked & self._open
            self._set_reachable(True)

    def _set_reachable(self, reachable: bool, reason: str = "") -> None:
        with self._changed:
            if reachable and not self._reachable:
                _log.info("Mooncake takes keys again")
            elif self._reachable and not reachable:
                _log.warning("cannot open keys in Mooncake, and will keep trying: %s", reason)
            self._reachable = reachable
            self._changed.notify_all()


def _due(times: dict[str, float]) -> list[str]:
    now = time.monotonic()
    return [key for key, when in times.items() if when <= now]
