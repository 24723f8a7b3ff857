"""Runs each part in a process of its own, and reports as it goes. It imports nothing that a host may lack."""

import argparse
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from build_scripts.gpu_check.report import Row

PARTS = ("kernels", "tests", "reference", "fused", "plain", "fp8", "int8", "neighbours", "memory", "parallel")

_ROOT = Path(__file__).resolve().parents[2]
_KIT = _ROOT / ".gpu-kit" / f"{sys.version_info.major}.{sys.version_info.minor}"
_PART_S, _ALL_S = 200, 530
_OWN_LIMITS_S = {"memory": 400, "parallel": 400}  # they start many pipelines, and come on top of the whole


def time_limit(name: str, elapsed_s: float, scale: int) -> float:
    if name in _OWN_LIMITS_S:
        return _OWN_LIMITS_S[name] * scale
    return max(min(_PART_S * scale, _ALL_S * scale - elapsed_s), 0)


def run_part(command: Sequence[str], log: Path, limit_s: float) -> Iterator[Row]:
    """The command writes a row a line to its standard output. One that dies or hangs gets a row for that."""
    paths = [str(_ROOT / "python_backends"), str(_ROOT), str(_KIT), os.environ.get("PYTHONPATH")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    with log.open("wb") as errors:
        part = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, cwd=_ROOT, env=environment, start_new_session=True
        )

    def kill() -> None:
        with suppress(ProcessLookupError):
            os.killpg(part.pid, signal.SIGKILL)

    watchdog, began = threading.Timer(limit_s, kill), time.monotonic()
    watchdog.start()
    try:
        yield from (Row(**json.loads(line)) for line in part.stdout or ())
        status = part.wait()
    finally:
        watchdog.cancel()
        kill()
    if status:
        last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
        late = time.monotonic() - began >= limit_s
        cause = f"stopped after {limit_s:.0f} s" if late else f"exit status {status}: {last_line}"
        yield Row("The part did not finish", "", status="FAILED", note=f"{cause}; see {log}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="gpu-check", description="Prove and time the CUDA path.")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="default: every part")
    parser.add_argument(
        "--out", type=Path, default=_ROOT / "output/gpu-check", help="for the report and logs"
    )
    parser.add_argument("--time-scale", type=int, default=1, help="multiplies the limits, for a slow host")
    arguments = parser.parse_args()
    if arguments.time_scale < 1:
        parser.error("--time-scale must be 1 or more")
    out: Path = arguments.out.resolve()
    out.mkdir(parents=True, exist_ok=True)

    began, failed = time.monotonic(), 0
    report: dict[str, list[dict[str, object]]] = {}
    for name in arguments.only:
        print(f"{name} (at {time.monotonic() - began:.0f} s)", flush=True)
        limit_s = time_limit(name, time.monotonic() - began, arguments.time_scale)
        command = [sys.executable, "-m", "build_scripts.gpu_check.part", name]
        for row in run_part(command, out / f"{name}.log", limit_s):
            print(row, flush=True)
            failed += row.status == "FAILED"
            report.setdefault(name, []).append(asdict(row))
            (out / "report.json").write_text(json.dumps(report, indent=1) + "\n")
    print(f"{failed} rows failed, in {time.monotonic() - began:.0f} s. Wrote {out / 'report.json'}")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
