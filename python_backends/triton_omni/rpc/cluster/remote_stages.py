"""All of a coordinator's stages that are not models of its own server."""

import threading
import time
from collections.abc import Mapping
from functools import partial

from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.kv.store import Store
from triton_omni.rpc.cluster.connection import ReplicaConnection
from triton_omni.rpc.cluster.discovery import ReplicaDiscovery
from triton_omni.rpc.cluster.handshake import Handshake, StageCaller
from triton_omni.rpc.cluster.replica_pool import ReplicaPool
from triton_omni.runtime.metrics import Metrics
from triton_omni.runtime.run_folder import RunFolder
from triton_omni.settings import Settings
from triton_omni.settings.placement import ReplicaPlace, cluster_secret, local_replicas

_FIRST_CONTACT_S = 3


class RemoteStages:
    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: Settings,
        folder: RunFolder,
        store: Store,
        metrics: Metrics,
        inner: Mapping[str, StageCaller],
    ) -> None:
        """`inner` has the stages that are models of this server. `stages` gets the others."""
        self._inner = inner
        self.handshake = handshake = Handshake(checkpoint, settings, store, self._caller_for)
        places = [ReplicaPlace(folder, index) for index in local_replicas(settings)]
        local = {place.name(settings): place.address for place in places}
        own_secret, shared_secret = folder.secret(), cluster_secret(settings)

        def connect(stage: str, name: str, address: str) -> ReplicaConnection:
            secret = own_secret if name in local else shared_secret
            return ReplicaConnection(stage, name, address, secret, handshake, metrics)

        self._discoveries: dict[str, ReplicaDiscovery] = {}
        urls = {"ar": [settings.ar_url or ""], "dit": list(settings.dit_url)}
        self.stages: dict[str, ReplicaPool] = {}
        for stage in sorted(urls.keys() - inner.keys()):
            fixed = local if stage == "dit" else {}
            self._discoveries[stage] = ReplicaDiscovery(fixed, urls[stage], partial(connect, stage))
            self.stages[stage] = ReplicaPool(stage, self._discoveries[stage].connections, metrics)
        self._lock = threading.Lock()
        self._started_at: float | None = None

    def start(self) -> None:
        """Start the handshakes. They call the inner stages, which Triton forbids while it loads models."""
        with self._lock:
            if self._started_at is None:
                self._started_at = time.monotonic()
                for discovery in self._discoveries.values():
                    discovery.start()

    def check_health(self) -> None:
        """Raise unless every stage has a replica that takes work. Call `start` first."""
        assert self._started_at is not None
        for replicas in self.stages.values():
            while outage := replicas.outage():
                if time.monotonic() > self._started_at + _FIRST_CONTACT_S:
                    raise outage
                time.sleep(0.05)

    def close(self) -> None:
        for stage, discovery in self._discoveries.items():
            discovery.close()
            self.stages[stage].close()

    def _caller_for(self, stage: str) -> StageCaller | None:
        return self._inner.get(stage) or self._discoveries[stage].any_caller()
