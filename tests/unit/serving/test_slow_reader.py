import asyncio
from functools import partial

import numpy as np
import pytest

from triton_omni.api.result import Result, Update
from triton_omni.serving.openai import backend


class StandInBackend:
    async def generate(self, call, arrival, emit):
        on_update = partial(emit, 0)
        on_update(Update("queued"))
        for number in range(3):
            await asyncio.sleep(0)
            on_update(Update("preview", index=number, image_bytes=b"%d" % number))
            on_update(Update("step", step=number))
            await asyncio.sleep(0)
        on_update(Update("image", image_bytes=b"part"))
        emit(0, Result.of((b"picture",), np.zeros(0), {}))


@pytest.mark.parametrize(("turns", "previews"), [(0, [b"0", b"1", b"2"]), (100, [])])
def test_a_slow_reader_loses_previews_and_nothing_else(turns, previews):
    async def read():
        events = []
        async for _, event in backend.run(StandInBackend(), None, 0):
            events.append(event)
            for _ in range(turns):
                await asyncio.sleep(0)
        return events

    events = asyncio.run(read())
    assert [event.image_bytes for event in events if event.image_bytes] == [*previews, b"part", b"picture"]
    assert [event.step for event in events[:-1] if event.event == "step"] == [0, 1, 2]
