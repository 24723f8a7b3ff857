"""What one server takes up, counted apart from any other on the machine."""

import re
from pathlib import Path

import psutil


def entries(run_folder):
    """A server's folder in /dev/shm, and Triton's regions beside it."""
    return sorted(run_folder.parent.glob(f"{run_folder.name}*"))


def uploads_folder(server):
    """The launcher's own folder in /dev/shm, which keeps uploaded adapters across restarts."""
    config = (server.run_folder / "models/bagel_coordinator/config.pbtxt").read_text()
    return Path(re.search(r'"uploads_folder".*?"(/[^"]+)"', config, re.DOTALL)[1])


def shm_use(server):
    """Of an idle server: how many files and bytes there are besides the span cache, which is checked."""
    server.wait_until_idle()
    folder, cached = server.run_folder, set(server.store_files())
    files = [path for path in [*entries(folder), *folder.iterdir()] if path.is_file() and path not in cached]
    # After a restart, a process id may have another number of digits.
    return len(files), sum(path.stat().st_size for path in files if path.suffix != ".pid")


def resident_bytes(server):
    launcher = psutil.Process(server.process.pid)
    return sum(process.memory_info().rss for process in [launcher, *launcher.children(recursive=True)])
