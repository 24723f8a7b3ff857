"""Standard error, on a pipe whose reader stalls."""

import fcntl
import os
import re
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.server import COMMAND
from triton_omni.runtime.metrics import BufferedMetrics
from triton_omni.serving.common.log import DroppingWriter

LINES = [b"line %07d %b\n" % (number, b"x" * 200) for number in range(100_000)]  # 21 MB


@pytest.fixture
def pipe():
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as reader, os.fdopen(writing, "wb") as writer:
        yield reader, writer


@pytest.fixture
def full_pipe(pipe):
    os.write(pipe[1].fileno(), bytes(fcntl.fcntl(pipe[1], fcntl.F_GETPIPE_SZ)))
    return pipe[1]


def read_all(log, reader, writer):
    with ThreadPoolExecutor(1) as threads:
        reading = threads.submit(reader.readlines)
        with writer:
            assert log.wait_until_written(60)
    return reading.result()


def test_a_stall_costs_bounded_memory_and_the_oldest_lines_which_are_counted(pipe):
    log, metrics = DroppingWriter(pipe[1].fileno()), BufferedMetrics()
    log.count_in(metrics)
    tracemalloc.start()
    try:
        for line in LINES:
            log.write(bytearray(line))
        assert tracemalloc.get_traced_memory()[0] < 9 << 20
    finally:
        tracemalloc.stop()
    assert not log.wait_until_written(0.1)

    place, dropped = 0, 0
    for line in read_all(log, *pipe):
        if gap := re.match(rb"triton-omni: dropped (\d+) log lines", line):
            place, dropped = place + int(gap[1]), dropped + int(gap[1])
        else:
            assert line == LINES[place]
            place += 1
    assert (place, line) == (len(LINES), LINES[-1])
    assert metrics.take() == (("LOG_LINES_DROPPED_TOTAL", {}, dropped),)


@pytest.mark.parametrize("blocking", [True, False])
def test_a_short_stall_loses_nothing(pipe, blocking):
    os.set_blocking(pipe[1].fileno(), blocking)
    log = DroppingWriter(pipe[1].fileno())
    log.writelines(LINES[:10_000])
    assert read_all(log, *pipe) == LINES[:10_000]


def test_what_a_full_disk_refuses_is_counted():
    with Path("/dev/full").open("wb") as disk:
        log, metrics = DroppingWriter(disk.fileno()), BufferedMetrics()
        log.writelines(LINES[:3])
        assert log.wait_until_written(60)
    log.count_in(metrics)
    assert metrics.take() == (("LOG_LINES_DROPPED_TOTAL", {}, 3),)


def test_serve_exits_though_nobody_takes_its_last_line(full_pipe, tmp_path):
    command = [*COMMAND, "serve", "--config", tmp_path / "missing.yaml"]
    assert subprocess.run(command, stderr=full_pipe, timeout=60).returncode == 1


def test_native_code_does_not_block_either_and_the_parents_pipe_is_left_alone(full_pipe):
    program = (
        "import ctypes; from triton_omni.serving.common.log import unblock_stderr\n"
        "unblock_stderr(); ctypes.CDLL(None).perror(b'native')"
    )
    subprocess.run([sys.executable, "-c", program], stderr=full_pipe, timeout=60, check=True)
    assert os.get_blocking(full_pipe.fileno())
