"""Profiles one step, as the difference between a request and the same request with more steps."""

from collections import Counter
from collections.abc import Callable, Iterator

from torch._C._autograd import DeviceType
from torch._C._profiler import _ExperimentalConfig
from torch.profiler import ProfilerActivity, profile

from build_scripts.gpu_check.report import Row

_LISTED = 12


def _profiled(work: Callable[[], object], on_gpu: bool) -> tuple[Counter[str], Counter[str]]:
    """Return each kernel's launches and microseconds. On a CPU, count the operators of all threads."""
    every_thread = None if on_gpu else _ExperimentalConfig(profile_all_threads=True)
    activity, kind = (
        (ProfilerActivity.CUDA, DeviceType.CUDA) if on_gpu else (ProfilerActivity.CPU, DeviceType.CPU)
    )
    with profile(activities=[activity], experimental_config=every_thread) as profiler:
        work()
    launches: Counter[str] = Counter()
    microseconds: Counter[str] = Counter()
    for event in profiler.key_averages():
        if event.device_type == kind:
            launches[event.key] = event.count
            microseconds[event.key] = event.self_device_time_total if on_gpu else event.self_cpu_time_total
    return launches, microseconds


def one_step(title: str, request: Callable[[int], object], steps: int, on_gpu: bool) -> Iterator[Row]:
    """`request(n)` makes the same request with `n` steps more than the fewest."""
    fewer, before = _profiled(lambda: request(0), on_gpu)
    launches, times = _profiled(lambda: request(steps), on_gpu)
    launches, times = launches - fewer, times - before
    yield Row(
        f"{title}: all kernels", times.total() / steps / 1000, "ms", note=_count(launches.total(), steps)
    )
    for name, taken in times.most_common(_LISTED):
        yield Row(f"    {name[:66]}", taken / steps / 1000, "ms", note=_count(launches[name], steps))


def _count(launches: int, steps: int) -> str:
    return f"{launches / steps:.0f} launches"
