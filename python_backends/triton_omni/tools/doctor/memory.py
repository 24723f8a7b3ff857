"""Reports the memory plan that `serve` would make, and how full each device would be."""

from collections.abc import Iterator, Mapping

from triton_omni.api.errors import SetupError
from triton_omni.pipeline.memory.fitting import fit, tightest
from triton_omni.pipeline.memory.memory_plan import MemoryPlan
from triton_omni.pipeline.memory.needs import StageMemory, amount
from triton_omni.tools.doctor.findings import Finding, Verdict


def examine_memory_plan(asked: MemoryPlan) -> Iterator[Finding]:
    try:
        plan = fit(asked)
    except SetupError as error:
        yield Finding("memory plan", str(error), Verdict.BROKEN)
        plan = tightest(asked)
    else:
        yield Finding("memory plan", str(plan))
    yield from judge(plan.stages, {device: plan.room(device) for device in plan.devices.memory})


def summarise(subject: str, asked: MemoryPlan) -> Finding:
    """Report the memory plan for a model that will not be served. If it does not fit, that is a warning."""
    try:
        return Finding(subject, str(fit(asked)))
    except SetupError as error:
        return Finding(subject, str(error), Verdict.WARNING)


def judge(needs: list[StageMemory], free: Mapping[str, int]) -> Iterator[Finding]:
    """Only a shortage at start counts as broken. The rest is an estimate, which depends on the requests."""
    for need in needs:
        shares = (
            f"weights {amount(need.weights)}, KV {amount(need.kv)}, activations {amount(need.activations)}"
        )
        yield Finding(f"{need.stage} stage", f"on {need.device}: {shares}")
    for device, room in free.items():
        here = [need for need in needs if need.device == device]
        at_start, one = sum(need.at_start for need in here), sum(need.total for need in here)
        loaded = one + sum(need.more_under_load for need in here)
        detail = f"about {amount(one)} for one edit and {amount(loaded)} under load, of {amount(room)}"
        verdict = Verdict.BROKEN if at_start > room else Verdict.WARNING if loaded > room else Verdict.OK
        if verdict is Verdict.WARNING and one <= room:
            detail += "; if requests run out of memory, lower --max-image-requests"
        yield Finding(f"memory of {device}", detail, verdict)
