"""Stand-ins for CUDA's graphs and streams, on a CPU."""

import contextlib
from collections import deque
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Stream:
    """It only notes its work, and the points of other streams that it waits for."""

    device = None

    def __init__(self):
        self.entries = []

    def wait_stream(self, other):
        self.entries.append((other, len(other.entries)))


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it repeats operations on the same memory, without the Python around them."""

    def __init__(self, streams):
        super().__init__()
        self._streams, self._current = streams, streams[0]

    @contextlib.contextmanager
    def recording(self):
        with (
            mock.patch.multiple(torch.cuda, stream=self._using, current_stream=lambda _: self._current),
            self,
        ):
            yield
        self._entries = {stream: stream.entries for stream in self._streams}
        for stream in self._streams:
            stream.entries = []

    @contextlib.contextmanager
    def _using(self, stream):
        before, self._current = self._current, stream
        try:
            yield
        finally:
            self._current = before

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        assert operation is not torch.ops.aten.lift_fresh.default, "a graph cannot copy from the host"
        assert operation is not torch.ops.aten._local_scalar_dense.default, "nor read the device"
        result = operation(*arguments, **options or {})
        self._current.entries.append((operation, arguments, options or {}, result))
        return result

    def replay(self, eager_stream):
        """`eager_stream` runs whenever it can, and another only while that waits. Return each one's count."""
        left = {stream: deque(entries) for stream, entries in self._entries.items()}

        def can_run(stream):
            if left[stream] and isinstance(other := left[stream][0][0], Stream):
                return len(self._entries[other]) - len(left[other]) >= left[stream][0][1]
            return bool(left[stream])

        while left[self._streams[0]]:  # the graph has ended once the stream that it began on has
            entry = left[next(filter(can_run, [eager_stream, *self._streams]))].popleft()
            if not isinstance(entry[0], Stream):
                _repeat(*entry)
        unjoined = [
            entry for entries in left.values() for entry in entries if not isinstance(entry[0], Stream)
        ]
        assert not unjoined, "CUDA refuses a capture whose streams are not joined"
        return [len(self._entries[stream]) for stream in self._streams]


def _repeat(operation, arguments, options, result):
    for old, new in zip(tree_leaves(result), tree_leaves(operation(*arguments, **options)), strict=True):
        if old.data_ptr() != new.data_ptr():
            old.copy_(new)


class Taping:
    """A `Capture`. Its replays let the stream with the index `ahead` run as early as the waits allow."""

    def __init__(self, ahead=0):
        self.captured, self.replayed_rows, self.work_by_stream = 0, [], []
        self.streams, self._ahead = (Stream(), Stream()), ahead

    def __call__(self, work):
        self.captured += 1
        with (tape := Tape(self.streams)).recording():
            result = work()

        def replay():
            result.fill_(torch.nan)
            self.work_by_stream = tape.replay(self.streams[self._ahead])
            self.replayed_rows.append(len(result))
            return result.clone()

        return replay
