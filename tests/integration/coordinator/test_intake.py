"""No file holds up another request, or outlasts its own."""

import os
import re
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tests.support import hostile_files
from tests.support.rig import Started
from tests.support.server import wait_until
from tests.support.workload import CHAT, EDIT, RED, WIDE
from triton_omni import InvalidArgument, StageFailed, Timeout
from triton_omni.api.errors import Cancelled
from triton_omni.coordinator import image_decoder
from triton_omni.jobs.messages import Failed, RequestJob, RequestPayload

QUESTION = {**CHAT, "images": [RED]}


def worker(rig):
    return psutil.Process(rig.coordinator.decoder._worker[0].pid)


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def frozen_while_reading(rig, **inputs):
    """A stand-in for a file that takes for ever: a slow one, whose reader is then stopped."""
    rig.warm_up()
    wait_until(lambda: not worker(rig).children())
    request = rig.start({**CHAT, "images": [hostile_files.padded_png()], **inputs})
    (reader,) = wait_until(worker(rig).children)
    reader.suspend()
    return request, reader


@pytest.mark.parametrize("height", [65_536, 64_000_000])
def test_a_side_that_is_too_long_is_refused_by_name(rig, height):
    with pytest.raises(InvalidArgument, match=rf"images\[0\] is 1x{height}: the limit for a side is 65535"):
        rig.answer({**CHAT, "images": [hostile_files.thin_png(height)]})


def test_the_longest_side_is_read(rig):
    assert rig.answer({**CHAT, "images": [hostile_files.thin_png(65_535)]}).text


@pytest.mark.parametrize(
    "make",
    [
        hostile_files.padded_png,
        lambda: hostile_files.padded_png(before_the_pixels=False),
        hostile_files.padded_jpeg,
        hostile_files.jpeg_of_many_scans,
        hostile_files.jpeg_whose_tags_all_name_the_same_bytes,
    ],
)
def test_a_costly_file_is_refused_or_read_within_its_limits(rig, make):
    rig.coordinator.decoder.start()
    request, most_bytes, most_s = rig.start({**CHAT, "images": [make()]}), 0, 0
    while not request.ended:
        for reader in worker(rig).children():
            with suppress(psutil.Error):
                most_bytes = max(most_bytes, reader.memory_info().rss)
                most_s = max(most_s, sum(reader.cpu_times()[:2]))
        time.sleep(0.01)
    assert most_bytes < 500e6
    assert most_s < 4  # of the processor's time, which the limit is set in
    if isinstance(request.ending(), Failed):  # a quick enough machine reads some of them
        assert re.match(
            r"invalid_argument: images\[0\] (is too slow|needs more memory)", request.error_text()
        )
    assert rig.answer(QUESTION).text


@pytest.mark.parametrize(
    ("end", "error"), [("deadline", Timeout), ("abort", Cancelled), ("kill", StageFailed)]
)
def test_others_are_served_beside_a_file_that_is_never_read_and_it_still_ends(rig, end, error):
    request, reader = frozen_while_reading(rig, timeout_ms=3000 if end == "deadline" else None)
    assert rig.answer(QUESTION).text
    if end == "abort":
        rig.coordinator.abort(request.id)
    elif end == "kill":
        reader.kill()
    with pytest.raises(error):
        request.result()
    wait_until(lambda: not worker(rig).children())
    rig.assert_idle()


def test_a_frozen_reader_and_a_frozen_worker_end_their_requests_and_are_replaced_within_20_s(rig):
    being_read, reader = frozen_while_reading(rig, timeout_ms=25_000)
    assert rig.answer(QUESTION).text
    (frozen := worker(rig)).suspend()
    try:
        since = time.monotonic()
        not_taken = rig.start({**QUESTION, "cache_salt": "new", "timeout_ms": 25_000})
        assert rig.answer(QUESTION).text  # its file is known, and its span cached
        assert not not_taken.ended
        for request in being_read, not_taken:
            assert request.error_text() == "stage_failed: coordinator: the process that read images[0] froze"
        assert rig.answer({**QUESTION, "cache_salt": "new"}).text
        assert time.monotonic() - since < 20
        wait_until(lambda: has_ended(frozen) and has_ended(reader))
    finally:
        for process in frozen, reader:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    rig.assert_idle()


def test_a_frozen_worker_is_replaced_though_no_file_waits_and_an_idle_one_is_not(rig, monkeypatch):
    rig.warm_up()
    monkeypatch.setattr("triton_omni.coordinator.freeze_watch.FROZEN_S", 1.5)
    first = worker(rig)
    time.sleep(2.5)
    assert worker(rig) == first
    first.suspend()
    wait_until(lambda: has_ended(first) and rig.coordinator.decoder._worker)
    assert worker(rig) != first


def test_a_reader_that_a_busy_host_starves_is_not_taken_for_frozen(rig, monkeypatch):
    request, reader = frozen_while_reading(rig)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as hog:
        try:
            for pid in hog.pid, reader.pid:
                os.sched_setaffinity(pid, [min(os.sched_getaffinity(0))])
            os.sched_setscheduler(reader.pid, os.SCHED_IDLE, os.sched_param(0))
            reader.resume()
            wait_until(lambda: reader.status() == psutil.STATUS_RUNNING)
            time.sleep(0.3)  # for the watch to see it so
            monkeypatch.setattr("triton_omni.coordinator.freeze_watch.FROZEN_S", 1.5)
            time.sleep(2.5)
            assert not request.ended
        finally:
            hog.kill()


def test_frozen_processes_neither_delay_a_shutdown_nor_outlive_it(rig):
    request, reader = frozen_while_reading(rig)
    assert rig.answer(QUESTION).text
    (frozen := worker(rig)).suspend()
    try:
        rig.coordinator.close()
        assert request.error_text() == "stage_failed: coordinator: it has been closed"
        wait_until(lambda: has_ended(frozen) and has_ended(reader), 10)
    finally:
        with suppress(psutil.NoSuchProcess):
            reader.kill()


def test_a_dead_worker_is_replaced_and_none_outlives_the_coordinator(rig):
    rig.answer(QUESTION)
    (first := worker(rig)).kill()
    wait_until(lambda: first.status() == psutil.STATUS_ZOMBIE)
    assert rig.answer({**QUESTION, "cache_salt": "again"}).text
    second = worker(rig)
    rig.coordinator.close()
    assert not second.is_running()


def test_each_file_is_parsed_once_and_never_in_the_coordinator(rig, monkeypatch):
    sent, send = [], image_decoder.socket.send_fds
    monkeypatch.setattr(image_decoder.socket, "send_fds", lambda *given: sent.append(given) or send(*given))
    monkeypatch.setattr("PIL.Image.open", None)
    rig.answer({**EDIT, "images": [RED, WIDE]})
    assert len(sent) == 2


def test_the_deadline_starts_on_arrival(rig):
    payload = RequestPayload({**CHAT, "timeout_ms": 60_000}, (), arrived=time.monotonic() - 61)
    started = Started(rig.coordinator, RequestJob(id="late", request_id="late", payload=payload))
    assert started.error_text().startswith("timeout: ")


def test_files_wait_for_a_worker_that_is_behind(rig):
    control = rig.coordinator.decoder.start().control
    control.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)  # a few files fill it, instead of hundreds
    worker(rig).suspend()
    try:
        requests = [rig.start({**QUESTION, "cache_salt": str(number)}) for number in range(12)]
        with pytest.raises(Timeout, match=r"reading images\[0\]"):
            rig.answer({**QUESTION, "timeout_ms": 500})
    finally:
        worker(rig).resume()
    assert all(request.result().text for request in requests)
