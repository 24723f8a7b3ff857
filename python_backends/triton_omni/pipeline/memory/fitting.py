"""Fits a host's stages into their devices.

It aims first for the longest request, then for the least sharing and offloading, then for the largest
budgets.
"""

import logging
from bisect import bisect_left
from collections.abc import Iterator
from itertools import combinations

from pydantic import ByteSize

from triton_omni.api.errors import SetupError
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.files.hub import Precheck
from triton_omni.pipeline.memory import needs
from triton_omni.pipeline.memory.devices import Devices
from triton_omni.pipeline.memory.memory_plan import MemoryPlan, as_asked
from triton_omni.settings import Settings

_log = logging.getLogger(__name__)

_TEXT_TOKENS = 2048  # the smallest pool holds this much text after the largest source image
_BUDGET_STEP = 256


def fit_to_memory(asked: MemoryPlan) -> Settings:
    """Return the settings to load with. The memory plan is logged if it had any limit to meet."""
    plan = fit(asked)
    if asked.settings.share_weights and not plan.can_share:
        _log.warning(
            "share_weights has no effect: it needs the pytorch engine and one DiT stage, on one device"
        )
    saves_memory = (plan.shares and not plan.one_process) or plan.settings.offload
    if saves_memory or not all(map(plan.is_elastic, plan.devices.memory)):
        _log.info("memory plan: %s", plan)
    return plan.settings


def precheck(settings: Settings, devices: Devices | None = None, *, one_process: bool = False) -> Precheck:
    """Return a check that refuses a model that cannot fit, before its 29 GB are downloaded."""

    def refuse(outline: Checkpoint) -> None:
        asked = as_asked(settings, outline, devices, one_process=one_process)
        fit(asked.changed(ar_engine="pytorch") if settings.ar_engine == "auto" else asked)

    return refuse


def fits(asked: MemoryPlan, **changes: object) -> bool:
    """Whether `fit` finds a way with these settings changed, as in `fits(asked, ar_engine="trtllm")`."""
    return bool(_possible(asked.changed(**changes)))


def fit(asked: MemoryPlan) -> MemoryPlan:
    """Decide what the settings leave open. If nothing fits, the error names flags that would help."""
    if asked.settings.share_weights or asked.shares:  # the stages see only the settings
        asked = asked.changed(share_weights=asked.shares)
    if not (possible := _possible(asked)):
        raise SetupError(f"{tightest(asked).shortage(lenient=True)}; {_way_out(asked)}")
    plan, *others = map(_filled, possible)
    for other in others:
        if _is_worth_it(other, than=plan):
            plan = other
    return plan.changed(memory_caps=plan.memory_caps)


def _is_worth_it(plan: MemoryPlan, than: MemoryPlan) -> bool:
    """Whether `plan` gains enough. Without this, a card could serve less than a smaller one that offloads."""
    if plan.settings.offload != than.settings.offload:
        return plan.longest_request > than.longest_request
    return plan.budgets != than.budgets


def _filled(chosen: MemoryPlan) -> MemoryPlan:
    if (with_graphs := chosen.changed(graph_tokens=needs.step_tokens(chosen.config))).budgets["graph_tokens"]:
        chosen = with_graphs
    plan = _with_largest_budgets(chosen)
    return chosen if plan.budgets == chosen.budgets else plan


def _candidates(asked: MemoryPlan) -> Iterator[MemoryPlan]:
    """Yield the plan as asked, then with shared weights, then also with offloading, which costs time."""
    yield asked
    if asked.can_share and asked.settings.share_weights is None and not asked.shares:
        yield (asked := asked.changed(share_weights=True))
    if asked.settings.offload is None and set(asked.devices.dit) - {"cpu"}:  # a CPU would gain nothing
        yield asked.changed(offload=True)


def tightest(asked: MemoryPlan) -> MemoryPlan:
    *_, plan = _candidates(asked)
    return _with_least_budgets(_with_store_in_host(plan))


def _possible(asked: MemoryPlan) -> list[MemoryPlan]:
    plans = list(map(_with_store_in_host, _candidates(asked)))
    fitting = [plan for plan in plans if not _with_least_budgets(plan).shortage()]
    # If nothing fits, it is enough that a host can hold the weights, as requests may be small.
    return fitting or [plan for plan in plans[-1:] if not _with_least_budgets(plan).shortage(lenient=True)]


def _with_store_in_host(plan: MemoryPlan) -> MemoryPlan:
    """Shrink the default KV store to the free host memory, which the size of /dev/shm does not reflect."""
    room, settings = plan.room_for_store, plan.settings
    if room is None or settings.kv_store_bytes or room >= plan.store_bytes:
        return plan
    size = min(max(room, _least_store(plan), settings.span_cache_bytes or 0), plan.store_bytes)
    return plan.changed(kv_store_bytes=ByteSize(size)) if size else plan


def _least_store(plan: MemoryPlan) -> int:
    """Return the store's bytes for one edit and for the spans that are cached beside it."""
    return plan.config.transformer.kv_bytes(2 * needs.source_tokens(plan.config), plan.settings.value_bytes)


def _least_pool(plan: MemoryPlan) -> int:
    tokens = needs.source_tokens(plan.config) + _TEXT_TOKENS
    return min(tokens + -tokens % _BUDGET_STEP, plan.config.transformer.context)


def _with_least_budgets(plan: MemoryPlan) -> MemoryPlan:
    least = {
        "resident_tokens": 0,
        "graph_tokens": 0,
        "held_tokens": min(needs.edit_tokens(plan.config), plan.budgets["held_tokens"]),
    }
    if plan.devices.ar and plan.settings.kv_cache_tokens is None:
        # The fronts of a stage server assume a pool for a whole context, unless the user sizes both.
        has_front = plan.settings.runs("coordinator")
        least["kv_cache_tokens"] = _least_pool(plan) if has_front else plan.config.transformer.context
    return plan.changed(**least)


def _with_largest_budgets(chosen: MemoryPlan) -> MemoryPlan:
    """Grow the token budgets in order of benefit, each up to its default at most."""
    config, most = chosen.config, chosen.budgets
    first = [
        ("kv_cache_tokens", config.transformer.context),  # the longest request
        ("resident_tokens", needs.source_tokens(config) + _TEXT_TOKENS),  # an edit need not load KV
        ("held_tokens", 2 * needs.edit_tokens(config)),  # a picture loads while another is drawn
    ]
    plan = _with_least_budgets(chosen)
    rooms = {device: plan.room(device) for device in plan.devices.memory if not plan.is_elastic(device)}
    for name, tokens in [*first, *most.items()]:
        plan, full = _grown(plan, name, min(tokens, most[name]), rooms)
        rooms |= dict.fromkeys(full, 0)  # a later budget could otherwise shrink on a larger card
    return plan


def _grown(plan: MemoryPlan, name: str, most: int, rooms: dict[str, int]) -> tuple[MemoryPlan, list[str]]:
    """Grow one budget towards `most` as far as the devices allow. Also return the devices that stopped it."""
    # A device that is over its room already must only not get fuller.
    limits = {device: max(room, plan.under_load(device)) for device, room in rooms.items()}

    def overfull(tokens: int) -> list[str]:
        larger = plan.changed(**{name: tokens})
        return [device for device, limit in limits.items() if larger.under_load(device) > limit]

    if (now := plan.budgets[name]) >= most:
        return plan, []
    sizes = [*range(now, most, _BUDGET_STEP), most]
    fitting = bisect_left(sizes, True, key=lambda tokens: bool(overfull(tokens)))
    return plan.changed(**{name: sizes[fitting - 1]}), overfull(sizes[fitting]) if sizes[fitting:] else []


def _way_out(asked: MemoryPlan) -> str:
    """Name the fewest flags that would make the model fit. Flags that change no result are tried first."""
    settings, pool = asked.settings, _least_pool(asked)
    possible: list[tuple[bool, str, str, object]] = [
        (settings.share_weights is False, "--share-weights", "share_weights", True),
        (settings.offload is False, "--offload", "offload", True),
        (asked.budgets["kv_cache_tokens"] > pool, f"--kv-cache-tokens {pool}", "kv_cache_tokens", pool),
        (bool(settings.kv_store_bytes), "--kv-store-bytes auto", "kv_store_bytes", None),
        (bool(settings.max_adapter_bytes), "a lower --max-adapter-bytes", "max_adapter_bytes", None),
        (settings.ar_engine != "pytorch", "--ar-engine pytorch", "ar_engine", "pytorch"),
        (settings.dtype != "bfloat16", "--dtype bfloat16", "dtype", "bfloat16"),
        (settings.quantize != "int8", "--quantize int8", "quantize", "int8"),
    ]
    flags = [(flag, name, value) for applies, flag, name, value in possible if applies]
    for count in range(1, len(flags) + 1):
        for some in combinations(flags, count):
            plan = asked.changed(**{name: value for _, name, value in some})
            if (plan.settings.ar_engine == "pytorch" or not plan.settings.quantize) and fits(plan):
                return f"it would fit with {' '.join(flag for flag, _, _ in some)}"
    return "no flag makes it fit: free some memory, or place the stages with --ar-device and --dit-device"
