"""The owner's slots. One thread brings the master into line with them, however long the master is away."""

import logging
import threading
import time

from triton_omni.errors import StageFailed
from triton_omni.kv.mooncake import names
from triton_omni.kv.mooncake.client import Client, Unavailable

_log = logging.getLogger(__name__)

_ROUND_S = 0.25
_MARK_WAIT_S = 2.0
_REMOVE_AGAIN_S = 1.0
_SECOND_SWEEP_S = 10.0  # for a writer that saw the mark just before the release, wrote, and then died


class Slots:
    def __init__(self, client: Client) -> None:
        self._client, self._roll = client, names.roll(client.segment)
        self._changed = threading.Condition()  # over the next six
        self._open: set[str] = set()
        self._marked: set[str] = set()
        self._removals: list[tuple[float, str]] = []  # when each name is due
        self._news = False
        self._in_touch = True
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="mooncake-slots", daemon=True)
        self._thread.start()

    def open(self) -> str:
        """Never fails: if the master is away, the slot is marked when it returns."""
        key = names.new_key(self._client.segment)
        with self._changed:
            self._open.add(key)
            self._announce()
            if not self._changed.wait_for(lambda: key in self._marked or not self._in_touch, _MARK_WAIT_S):
                self._set_in_touch(False, "it is slow to answer")
        return key

    def release(self, key: str) -> None:
        with self._changed:
            self._open.discard(key)
            self._marked.discard(key)
            # The mark first: a writer that finds it after writing leaves its entry to us.
            now = time.monotonic()
            self._removals += [(now, names.mark(key)), (now, names.entry(key))]
            self._removals.append((now + _SECOND_SWEEP_S, names.entry(key)))
            if not self._open:
                self._removals.append((now, self._roll))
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
                self._mark_open()
            except Unavailable as error:
                self._set_in_touch(False, str(error))
            except StageFailed:  # the client was closed while we waited for the master
                return

    def _remove_released(self) -> None:
        with self._changed:
            now = time.monotonic()
            due = dict.fromkeys(name for when, name in self._removals if when <= now)
            self._removals = [(when, name) for when, name in self._removals if when > now]
        marks = [name for name in due if names.is_mark(name)]
        left = self._remove(marks) + self._remove([name for name in due if not names.is_mark(name)])
        with self._changed:
            self._removals += [(time.monotonic() + _REMOVE_AGAIN_S, name) for name in left]

    def _remove(self, batch: list[str]) -> list[str]:
        """Return those that are left."""
        gone = self._client.remove(*batch) if batch else []
        return [name for name, is_gone in zip(batch, gone, strict=True) if not is_gone]

    def _mark_open(self) -> None:
        if not self._open:
            return
        # A master that restarted, or lost sight of us, has dropped the marks with all else.
        (remembered,) = self._client.exist(self._roll)
        with self._changed:
            unmarked = self._open - self._marked if remembered else set(self._open)
        for name in [*map(names.mark, unmarked), *([] if remembered else [self._roll])]:
            self._client.write(name, [b"1"], self._client.segment, pinned=True)
        with self._changed:
            self._marked |= unmarked & self._open
            self._set_in_touch(True)

    def _set_in_touch(self, in_touch: bool, reason: str = "") -> None:
        with self._changed:
            if in_touch and not self._in_touch:
                _log.info("Mooncake takes slots again")
            elif self._in_touch and not in_touch:
                _log.warning("cannot open slots in Mooncake, and will keep trying: %s", reason)
            self._in_touch = in_touch
            self._changed.notify_all()
