"""The memory plan: settings for a host's stages, and the memory that they take on each device."""

from dataclasses import dataclass, replace

from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.spec.config import BagelConfig
from triton_omni.pipeline.memory import needs
from triton_omni.pipeline.memory.devices import CONTEXT_BYTES, Devices
from triton_omni.pipeline.memory.needs import StageMemory, amount
from triton_omni.settings import Settings
from triton_omni.settings.placement import inner_stages
from triton_omni.settings.planned import PlannedSettings

_ALLOCATOR_SHARE = 1 / 50  # of a GPU is set aside for fragmentation and the libraries' workspaces
_PROCESS_BYTES = 4 * 10**9  # of host memory, for our processes, CUDA's libraries and copy buffers


@dataclass(frozen=True)
class MemoryPlan:
    config: BagelConfig
    settings: PlannedSettings
    devices: Devices
    adapters: int = 0  # their bytes
    one_process: bool = False  # as in a `Pipeline`

    def changed(self, **changes: object) -> "MemoryPlan":
        return replace(self, settings=self.settings.model_copy(update=changes))

    @property
    def can_share(self) -> bool:
        together = len(inner_stages(self.settings)) == 2 and self.devices.dit[0] == self.devices.ar
        return together and self.settings.ar_engine == "pytorch"

    @property
    def shares(self) -> bool:
        wanted = self.settings.share_weights
        # Sharing is the default on a GPU, where two processes would take turns and pass KV through the host.
        by_default = self.one_process or (len(self.devices.dit) == 1 and self.devices.ar != "cpu")
        return self.can_share and (by_default if wanted is None else wanted)

    @property
    def budgets(self) -> dict[str, int]:
        """The budgets in tokens, by the names of their settings."""
        return {
            "kv_cache_tokens": self.settings.pool_tokens(self.config.transformer.context),
            "resident_tokens": needs.resident_tokens(self.settings),
            "held_tokens": needs.held_tokens(self.settings),
            "graph_tokens": max((needs.graph_tokens(self.settings, d) for d in self.devices.dit), default=0),
        }

    @property
    def longest_request(self) -> int:
        return min(self.budgets["kv_cache_tokens"], self.config.transformer.context)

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
        """Return the bytes that are left for tensors after CUDA contexts and fragmentation."""
        memory = self.devices.memory[device]
        if device == "cpu":
            return memory
        return max(int(memory * (1 - _ALLOCATOR_SHARE)) - self._context_bytes(device), 0)

    def _processes(self, device: str) -> int:
        has_both = device == self.devices.ar and self.devices.dit[:1] == (device,)
        return len(self.on(device)) - (has_both and (self.shares or self.one_process))

    def _context_bytes(self, device: str) -> int:
        # Triton's ensemble makes a CUDA stream, so the server itself has a context on the first GPU.
        triton = device == "cuda:0" and self.settings.runs("coordinator") and not self.one_process
        return (self._processes(device) + triton) * CONTEXT_BYTES

    @property
    def memory_caps(self) -> tuple[str, ...]:
        """A cap for each process on a shared GPU: its need under load, plus an equal part of what is left."""
        caps = {}
        for device, memory in self.devices.memory.items():
            if device == "cpu" or self.one_process or self._processes(device) < 2:
                continue
            one, loaded, stages = self.for_one_edit(device), self.under_load(device), self.on(device)
            granted = min(loaded, self.room(device)) - one  # the part of the extra need under load that fits
            rest = (memory - self._context_bytes(device) - one - granted) // len(stages)
            for stage in stages:
                cap = stage.total + stage.more_under_load * granted // max(loaded - one, 1) + rest
                if stage.stage == "AR" and self.settings.ar_engine == "trtllm":
                    cap -= stage.kv  # its pool is not torch's memory
                caps[f"{stage.stage.lower()}@{device}"] = cap
        return tuple(f"{name}={size}" for name, size in caps.items())

    def is_elastic(self, device: str) -> bool:
        """Whether budgets ignore this device's size. Free host memory varies, and is taken only when used."""
        return device == "cpu" and self.devices.host_memory is not None

    def shortage(self, *, lenient: bool = False) -> str | None:
        """Say why one edit does not fit, if so. With `lenient`, an elastic device only has to start."""
        for device, memory in self.devices.memory.items():
            if lenient and self.is_elastic(device):
                need, purpose = sum(stage.at_start for stage in self.on(device)), "to start"
            else:
                need, purpose = self.for_one_edit(device), "for one edit"
            if need > (room := self.room(device)):
                usable = "" if room == memory else f", which leaves {amount(room)} for tensors"
                return f"{device} has {amount(memory)}{usable}, and the model needs {amount(need)} {purpose}"
        if (room_for_store := self.room_for_store) is not None and self.store_bytes > room_for_store:
            need = self.pinned_bytes + _PROCESS_BYTES + self.store_bytes
            free = self.devices.host_memory or 0
            return f"offloading needs {amount(need)} of host memory, and {amount(free)} is free"
        return None

    @property
    def store_bytes(self) -> int:
        """The budget of the KV store, if this host has it."""
        own = self.settings.kv_store_bytes or self.devices.default_store_bytes
        return int(own) if self.settings.runs("coordinator") else 0

    @property
    def room_for_store(self) -> int | None:
        """The host memory left for the store, if any is pinned. Overrunning it would get a stage killed."""
        host = self.devices.host_memory
        return host - self.pinned_bytes - _PROCESS_BYTES if host is not None and self.pinned_bytes else None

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
        if self.room_for_store is not None and self.store_bytes:
            parts.append(f"{amount(self.store_bytes)} for the KV store")
        for device, memory in self.devices.memory.items():
            parts.append(
                f"one edit takes about {amount(self.for_one_edit(device))} of {device}'s {amount(memory)}"
            )
        return "; ".join(parts)


def as_asked(
    settings: Settings, checkpoint: Checkpoint, devices: Devices | None = None, *, one_process: bool = False
) -> MemoryPlan:
    """Return a memory plan with nothing decided yet. By default it is for this host's free memory."""
    devices = devices or Devices.of_this_host(settings, in_process=one_process)
    planned = PlannedSettings.of(settings)
    return MemoryPlan(
        checkpoint.config, planned, devices, needs.adapter_bytes(checkpoint, planned), one_process
    )
