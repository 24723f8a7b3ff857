"""The processes of a DiT stage's ranks."""

import contextlib

import psutil


def group_flags(ranks, replicas=1):
    return "--dit-parallel", ranks, *["--dit-device", "cpu"] * (ranks * replicas)


def followers(ancestor=None):
    """Those below a process, or else this one's own, by rank."""
    found = []
    for process in psutil.Process(ancestor).children(recursive=ancestor is not None):
        with contextlib.suppress(psutil.Error):
            if "parallel.follower" in "".join((command := process.cmdline())[:3]):
                found.append((int(command[3]), process))
    return [process for _, process in sorted(found, key=lambda pair: pair[0])]


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
