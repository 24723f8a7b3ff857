"""Which server runs which stage on this host.

Triton cannot replace a dead model, only be restarted whole. So wherever the DiT stage has several replicas,
each of this host's is a `tritonserver` of its own, in the same run folder.
"""

import os

from triton_omni.runtime.run_folder import RunFolder
from triton_omni.settings import CLUSTER_KEY_VARIABLE, Settings

REPLICA_VARIABLE = "TRITON_OMNI_REPLICA"


def local_replicas(settings: Settings) -> range:
    """Return the indices in `dit_devices` of the replicas that have a server of their own."""
    count = len(settings.dit_devices)
    return range(count if count > 1 or settings.dit_url else 0)


def inner_stages(settings: Settings) -> list[str]:
    """Return the stages that are models of this host's main server."""
    runs_dit = settings.runs("dit") and not local_replicas(settings)
    return [stage for stage, here in (("ar", settings.runs("ar")), ("dit", runs_dit)) if here]


def shares_a_process(settings: Settings) -> bool:
    """Return whether `bagel_ar` runs the DiT stage too, so that `bagel_dit` only redirects its callers."""
    return (
        bool(settings.share_weights) and settings.ar_engine == "pytorch" and len(inner_stages(settings)) == 2
    )


def cluster_secret(settings: Settings) -> str:
    """Read the cluster's key from the environment, as a model's parameters never hold it."""
    return os.environ.get(CLUSTER_KEY_VARIABLE, "") if settings.spans_hosts else ""


class ReplicaPlace:
    """A local replica's part of the run folder."""

    PORT = 1  # Triton appends a port to any address, so it ends up in the socket's name

    def __init__(self, folder: RunFolder, index: int) -> None:
        self.index = index
        self.label = f"dit-{index}"
        self.path = folder.path / self.label
        self.startup_error = self.path / "startup-error"
        self.region_prefix = f"{folder.region_prefix}-{self.label}-"
        self.grpc_host = f"unix:{self.path}/grpc"
        self.address = f"{self.grpc_host}:{self.PORT}"
        self.socket = self.path / f"grpc:{self.PORT}"

    @classmethod
    def of_this_server(cls, folder: RunFolder) -> "ReplicaPlace | None":
        return cls(folder, int(index)) if (index := os.environ.get(REPLICA_VARIABLE)) else None

    def name(self, settings: Settings) -> str:
        return f"{self.label} on {'+'.join(filter(None, settings.dit_group(self.index))) or 'this host'}"
