"""What the tests run in a `RemoteStore`'s process. `here.store` is its store."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.support.held_store import Hold, failure, wait_for_losers
from tests.support.server import wait_until
from triton_omni.kv.mooncake import client, open_keys
from triton_omni.kv.mooncake.client import MooncakeClient
from triton_omni.kv.mooncake.store import MooncakeStore
from triton_omni.settings import parse_settings


def settle(here):
    wait_for_losers()
    return here.metrics.stale


def timed(here, method, *arguments):
    """The call's error, its seconds, and the longest that another thread was kept from running."""
    started, pause = time.monotonic(), 0
    with ThreadPoolExecutor(1) as thread:
        last, call = started, thread.submit(failure, getattr(here.store, method), *arguments)
        while last == started or not call.done():
            time.sleep(0.01)
            pause, last = max(pause, time.monotonic() - last), time.monotonic()
    return call.result(), last - started, pause


def put_pattern(here, key, size):
    return here.store.put(key, np.arange(size // 8, dtype=np.uint64).view(np.uint8).data)


def has_pattern(here, blob):
    """The checksum has covered every byte, so a sample will do."""
    return np.array_equal(here.store.get(blob).view(np.uint64)[::999], np.arange(0, blob.size // 8, 999))


def echo_at_once(here, keys):
    """All threads write from one piece of memory, which Mooncake lets only one register."""
    common = random.Random(1).randbytes(300_000)

    def echo(key):
        return here.store.get(here.store.put(key, common, key.encode())).tobytes() == common + key.encode()

    with ThreadPoolExecutor(8) as threads:
        return all(threads.map(echo, keys))


def hold_mooncake(here, method):
    here.hold = Hold(MooncakeStore, method)


def lift(here):
    """The count of late completions before, and after."""
    before = here.metrics.stale
    here.hold.lift()
    return before, settle(here)


def start_put_and_stop_before_writing(here, key, data, then_die=False):
    if then_die:
        write = MooncakeClient.write
        MooncakeClient.write = lambda *arguments, **keywords: (write(*arguments, **keywords), os._exit(0))
    here.hold = Hold(MooncakeClient, "write")
    here.put = ThreadPoolExecutor(1).submit(failure, here.store.put, key, data)
    wait_until(lambda: here.hold.caught)


def finish_put(here):
    here.hold.lift()
    return here.put.result()


def sweep_again_after(here, seconds):
    open_keys._SECOND_SWEEP_S = seconds


def fail_removals_for(here, seconds):
    remove, until = MooncakeClient.remove, time.monotonic() + seconds
    MooncakeClient.remove = lambda self, *names: (
        remove(self, *names) if time.monotonic() > until else [False] * len(names)
    )


def start_rdma_with_a_device_file(here, master, folder, **settings):
    """As on a host whose only adapter is down."""
    (folder / "uverbs0").touch()
    client._RDMA_DEVICES = folder
    MooncakeClient(
        parse_settings({"mooncake_master": master, "mooncake_protocol": "rdma", **settings}), 0
    ).close()
