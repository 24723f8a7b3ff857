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

from build_scripts.gpu_check import kit
from build_scripts.gpu_check.kit import ROOT
from build_scripts.gpu_check.report import Row, Status
from build_scripts.gpu_check.schedule import COMMAND_S, PARTS, own_limit


def run_part(command: Sequence[str], log: Path, limit_s: float, if_late: Status = "FAILED") -> Iterator[Row]:
    """Yield the rows that the command prints, one on each line, and one more if it dies or hangs."""
    paths = [str(ROOT / "python_backends"), str(ROOT), os.environ.get("PYTHONPATH")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    with log.open("wb") as errors:
        part = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, cwd=ROOT, env=environment, start_new_session=True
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
        yield Row("The part did not finish", "", "", if_late if late else "FAILED", f"{cause}; see {log}")


def run_in_time(
    name: str, command: Sequence[str], log: Path, left_s: float, scale: int, *, first: bool
) -> Iterator[Row]:
    """Run the part if it is likely to end within `left_s`. The first always runs, as it has all the time."""
    if not first and left_s < PARTS[name]:
        note = f"it takes about {PARTS[name]} s, and {max(left_s, 0):.0f} s were left"
        yield Row("The part was not run", "", status="NO TIME", note=note)
        return
    limit_s, began = own_limit(name) * scale, time.monotonic()
    yield from run_part(
        command, log, min(limit_s, left_s), "FAILED" if first or limit_s <= left_s else "NO TIME"
    )
    yield Row("The part's time", time.monotonic() - began, "s")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu-check", description="Prove, serve and time the CUDA path.")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="default: every part")
    parser.add_argument("--skip", nargs="+", choices=PARTS, default=(), help="parts to leave out")
    parser.add_argument("--out", type=Path, default=ROOT / "output/gpu-check", help="for the report and logs")
    parser.add_argument("--time-scale", type=int, default=1, help="multiplies the limits, for a slow host")
    parser.add_argument("--kit", action="store_true", help="unpack .gpu-kit, and run the parts from it")
    arguments = parser.parse_args()
    if arguments.time_scale < 1:
        parser.error("--time-scale must be 1 or more")
    arguments.parts = [name for name in dict.fromkeys(arguments.only) if name not in arguments.skip]
    if not arguments.parts:
        parser.error("--skip leaves no part to run")
    return arguments


def main() -> None:
    arguments, began = _parse_arguments(), time.monotonic()
    out, scale = arguments.out.resolve(), arguments.time_scale
    out.mkdir(parents=True, exist_ok=True)
    python = str(kit.unpack()) if arguments.kit else sys.executable

    report: dict[str, list[dict[str, object]]] = {}
    for index, name in enumerate(arguments.parts):
        elapsed_s, command = time.monotonic() - began, [python, "-m", "build_scripts.gpu_check.parts", name]
        print(f"{name} (at {elapsed_s:.0f} s)", flush=True)
        left_s = COMMAND_S * scale - elapsed_s
        for row in run_in_time(name, command, out / f"{name}.log", left_s, scale, first=not index):
            print(row, flush=True)
            report.setdefault(name, []).append(asdict(row))
            (out / "report.json").write_text(json.dumps(report, indent=1) + "\n")

    failed, left_out = (
        [name for name, rows in report.items() if any(row["status"] == status for row in rows)]
        for status in ("FAILED", "NO TIME")
    )
    print(f"Wrote {out / 'report.json'}, after {time.monotonic() - began:.0f} s.")
    print(f"FAILED: {', '.join(failed)}." if failed else "No part that ran has failed.")
    if left_out:
        flags = ["--only", *left_out, *([f"--time-scale {scale}"] if scale > 1 else [])]
        print(f"NOT CHECKED, for lack of time: {', '.join(left_out)}. To go on, run:")
        print(f'make gpu-check GPU_CHECK_FLAGS="{" ".join(flags)}"')
    sys.exit(1 if failed else 3 if left_out else 0)


if __name__ == "__main__":
    main()
