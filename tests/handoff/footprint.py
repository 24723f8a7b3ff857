"""What one server takes up, counted apart from any other on the machine."""

import psutil


def entries(run_folder):
    """A server's folder in /dev/shm, and Triton's regions beside it."""
    return sorted(run_folder.parent.glob(f"{run_folder.name}*"))


def shm_use(run_folder):
    """How many files, and how many bytes."""
    files = [path for path in [*entries(run_folder), *run_folder.iterdir()] if path.is_file()]
    return len(files), sum(path.stat().st_size for path in files)


def resident_bytes(server):
    launcher = psutil.Process(server.process.pid)
    return sum(process.memory_info().rss for process in [launcher, *launcher.children(recursive=True)])
