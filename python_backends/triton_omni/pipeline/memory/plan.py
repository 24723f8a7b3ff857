"""Fits a host's stages into their devices: first the fewest exact measures, then the largest KV budgets."""

import logging
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations

from triton_omni.api.errors import SetupError
from triton_omni.bagel.checkpoint import Checkpoint
from triton_omni.bagel.config import BagelConfig
from triton_omni.pipeline.memory import needs
from triton_omni.pipeline.memory.devices import CONTEXT_BYTES, Devices
from triton_omni.pipeline.memory.needs import StageMemory, amount
from triton_omni.pipeline.memory.planned import PlannedSettings
from triton_omni.runtime.placement import inner_stages
from triton_omni.runtime.settings import Settings

_log = logging.getLogger(__name__)

_ALLOCATOR_SHARE = 1 / 20  # of a GPU, for the gaps between tensors and the libraries' workspaces
_TEXT_TOKENS = 2048  # the least pool has room for these behind the largest source image
_BUDGET_STEP = 256


@dataclass(frozen=True)
class Plan:
    """One way to run, and what it takes."""

    config: BagelConfig
    settings: PlannedSettings
    devices: Devices
    adapters: int = 0  # their bytes
    one_process: bool = False  # as in a `Pipeline`

    def changed(self, **changes: object) -> "Plan":
        return replace(self, settings=self.settings.model_copy(update=changes))

    @property
    def can_share(self) -> bool:
        together = len(inner_stages(self.settings)) == 2 and self.devices.dit[0] == self.devices.ar
        return together and self.settings.ar_engine == "pytorch"

    @property
    def shares(self) -> bool:
        wanted = self.settings.share_weights
        # On one GPU, two processes would take turns, and pass all KV through the host.
        by_default = self.one_process or (len(self.devices.dit) == 1 and self.devices.ar != "cpu")
        return self.can_share and (by_default if wanted is None else wanted)

    @property
    def budgets(self) -> dict[str, int]:
        """In tokens, by their settings' names."""
        return {
            "kv_cache_tokens": self.settings.pool_tokens(self.config.transformer.context),
            "resident_tokens": needs.resident_tokens(self.settings),
            "held_tokens": needs.held_tokens(self.settings),
            "graph_tokens": max(
                (needs.graph_tokens(self.config, self.settings, each) for each in self.devices.dit), default=0
            ),
        }

    @property
    def stages(self) -> list[StageMemory]:
        """Every rank counts as a whole DiT stage, which is a little more than it takes."""
        config, settings, ar = self.config, self.settings, self.devices.ar
        return ([needs.ar_need(config, settings, ar)] if ar else []) + [
            needs.dit_need(config, settings, device, shared=self.shares and not rank, adapters=self.adapters)
            for rank, device in enumerate(self.devices.dit)
        ]

    def on(self, device: str) -> list[StageMemory]:
        return [stage for stage in self.stages if stage.device == device]

    def for_one_edit(self, device: str) -> int:
        return sum(stage.total for stage in self.on(device))

    def under_load(self, device: str) -> int:
        return sum(stage.total + stage.more_under_load for stage in self.on(device))

    def room(self, device: str) -> int:
        """For tensors."""
        memory = self.devices.memory[device]
        if device == "cpu":
            return memory
        together = (self.shares or self.one_process) and device == self.devices.ar == self.devices.dit[0]
        processes = len(self.on(device)) - together
        return max(int(memory * (1 - _ALLOCATOR_SHARE)) - processes * CONTEXT_BYTES, 0)

    def is_elastic(self, device: str) -> bool:
        """A host's free memory is no limit: it changes, and a budget takes none of it until it is used."""
        return device == "cpu" and self.devices.host_memory is not None

    def shortage(self, *, lenient: bool = False) -> str | None:
        """Why one edit does not fit. If `lenient`, an elastic device need only hold the weights."""
        for device, memory in self.devices.memory.items():
            if lenient and self.is_elastic(device):
                need, purpose = sum(stage.at_start for stage in self.on(device)), "to start"
            else:
                need, purpose = self.for_one_edit(device), "for one edit"
            if need > (room := self.room(device)):
                usable = "" if room == memory else f", which leaves {amount(room)} for tensors"
                return f"{device} has {amount(memory)}{usable}, and the model needs {amount(need)} {purpose}"
        host = self.devices.host_memory
        if host is not None and self.pinned_bytes > host:
            return f"offloading needs {amount(self.pinned_bytes)} of host memory, and {amount(host)} is free"
        return None

    @property
    def pinned_bytes(self) -> int:
        ranks = sum(device != "cpu" for device in self.devices.dit) if self.settings.offload else 0
        return ranks * needs.pinned_bytes(self.config, self.settings)

    def __str__(self) -> str:
        pool, resident, held, _ = self.budgets.values()
        parts = ["shared weights"] if self.shares else []
        if self.settings.offload and self.devices.dit:
            pinned = f" to {amount(self.pinned_bytes)} of host memory" if self.pinned_bytes else ""
            parts.append(f"the image expert offloaded{pinned}")
        parts = [" and ".join(parts) or "no sharing or offloading"]
        tokens = [f"{pool} in the AR pool"] if self.devices.ar else []
        tokens += [f"{resident} resident", f"{held} for pictures"] if self.devices.dit else []
        parts.append(f"tokens of KV: {', '.join(tokens)}")
        for device, memory in self.devices.memory.items():
            parts.append(
                f"one edit takes about {amount(self.for_one_edit(device))} of {device}'s {amount(memory)}"
            )
        return "; ".join(parts)


def fit_to_memory(asked: Plan) -> Settings:
    """The settings to load with. The plan is logged, unless there was no limit to plan for."""
    plan = fit(asked)
    if asked.settings.share_weights and not plan.can_share:
        _log.warning(
            "share_weights has no effect: it needs the pytorch engine and one DiT stage, on one device"
        )
    measures = (plan.shares and not plan.one_process) or plan.settings.offload
    if measures or not all(map(plan.is_elastic, plan.devices.memory)):
        _log.info("memory plan: %s", plan)
    return plan.settings


def as_asked(
    settings: Settings, checkpoint: Checkpoint, devices: Devices | None = None, *, one_process: bool = False
) -> Plan:
    """With nothing decided yet. By default it is for this host's devices, as free as they are now."""
    devices = devices or Devices.of_this_host(settings, in_process=one_process)
    planned = PlannedSettings.of(settings)
    return Plan(checkpoint.config, planned, devices, needs.adapter_bytes(checkpoint, planned), one_process)


def fits(asked: Plan, **changes: object) -> bool:
    """Whether `fit` finds a way with these settings changed, as in `fits(asked, ar_engine="trtllm")`."""
    return _fewest_measures(asked.changed(**changes)) is not None


def fit(asked: Plan) -> Plan:
    """Only what the settings leave open is decided. If nothing fits, the error names flags that would."""
    if asked.settings.share_weights or asked.shares:  # the stages see only the settings
        asked = asked.changed(share_weights=asked.shares)
    if (chosen := _fewest_measures(asked)) is None:
        raise SetupError(f"{tightest(asked).shortage(lenient=True)}; {_way_out(asked)}")
    plan = _with_largest_budgets(chosen)
    return chosen if plan.budgets == chosen.budgets else plan


def _measures(asked: Plan) -> Iterator[Plan]:
    """The cheapest first: sharing costs no time, and offloading can."""
    yield asked
    if asked.can_share and asked.settings.share_weights is None and not asked.shares:
        yield (asked := asked.changed(share_weights=True))
    if asked.settings.offload is None and set(asked.devices.dit) - {"cpu"}:  # a CPU would gain nothing
        yield asked.changed(offload=True)


def tightest(asked: Plan) -> Plan:
    *_, plan = _measures(asked)
    return _with_least_budgets(plan)


def _fewest_measures(asked: Plan) -> Plan | None:
    plans = list(_measures(asked))
    # A host that is short even of the last is given the benefit of the doubt, as requests can be smaller.
    for plan, lenient in [*((plan, False) for plan in plans), (plans[-1], True)]:
        if not _with_least_budgets(plan).shortage(lenient=lenient):
            return plan
    return None


def _least_pool(plan: Plan) -> int:
    tokens = needs.source_tokens(plan.config) + _TEXT_TOKENS
    return min(tokens + -tokens % _BUDGET_STEP, plan.config.transformer.context)


def _with_least_budgets(plan: Plan) -> Plan:
    least = {
        "resident_tokens": 0,
        "graph_tokens": 0,
        "held_tokens": min(needs.edit_tokens(plan.config), plan.budgets["held_tokens"]),
    }
    if plan.devices.ar and plan.settings.kv_cache_tokens is None:
        # A stage server's fronts count on a whole context, unless both are told otherwise.
        has_front = plan.settings.runs("coordinator")
        least["kv_cache_tokens"] = _least_pool(plan) if has_front else plan.config.transformer.context
    return plan.changed(**least)


def _with_largest_budgets(chosen: Plan) -> Plan:
    """What helps most grows first, and none beyond its default."""
    config, most = chosen.config, chosen.budgets
    first = [
        ("resident_tokens", needs.source_tokens(config)),  # spares an edit two loads
        ("kv_cache_tokens", config.transformer.context),  # the longest chat
        ("resident_tokens", needs.source_tokens(config) + _TEXT_TOKENS),  # with sharing, spares it all loads
        ("held_tokens", 2 * needs.edit_tokens(config)),  # a picture loads while another is drawn
    ]
    plan = _with_least_budgets(chosen)
    for name, tokens in [*first, *most.items()]:
        plan = _grown(plan, name, min(tokens, most[name]))
    return plan


def _grown(plan: Plan, name: str, most: int) -> Plan:
    limits = {
        device: max(plan.room(device), plan.under_load(device))  # one that is full must only not get fuller
        for device in plan.devices.memory
        if not plan.is_elastic(device)
    }

    def too_large(tokens: int) -> bool:
        larger = plan.changed(**{name: tokens})
        return any(larger.under_load(device) > limit for device, limit in limits.items())

    if (now := plan.budgets[name]) >= most:
        return plan
    sizes = [*range(now, most, _BUDGET_STEP), most]
    return plan.changed(**{name: sizes[bisect_left(sizes, True, key=too_large) - 1]})


def _way_out(asked: Plan) -> str:
    """The fewest flags with which it fits. Those that change no result come first."""
    settings, pool = asked.settings, _least_pool(asked)
    possible: list[tuple[bool, str, str, object]] = [
        (settings.share_weights is False, "--share-weights", "share_weights", True),
        (settings.offload is False, "--offload", "offload", True),
        (asked.budgets["kv_cache_tokens"] > pool, f"--kv-cache-tokens {pool}", "kv_cache_tokens", pool),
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
