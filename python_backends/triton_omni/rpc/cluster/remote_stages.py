"""All of a coordinator's stages that are not models of its own server."""

import threading
import time
from collections.abc import Mapping
from functools import partial

from triton_omni.bagel.checkpoint import Checkpoint
from triton_omni.coordinator.replicas import Replicas
from triton_omni.kv.store import Store
from triton_omni.metrics import Metrics
from triton_omni.run_folder import RunFolder
from triton_omni.serving.cluster.link import Link
from triton_omni.serving.cluster.roster import Roster
from triton_omni.serving.cluster.vetting import Line, Vetting
from triton_omni.serving.placement import ReplicaPlace, cluster_secret, local_replicas
from triton_omni.settings import Settings

_FIRST_CONTACT_S = 3


class Outposts:
    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: Settings,
        folder: RunFolder,
        store: Store,
        metrics: Metrics,
        inner: Mapping[str, Line],
    ) -> None:
        """`inner` has the stages that are models of this server. `stages` gets the others."""
        self._inner = inner
        vetting = Vetting(checkpoint, settings, store, self._line_to)
        places = [ReplicaPlace(folder, index) for index in local_replicas(settings)]
        local = {place.name(settings): place.address for place in places}
        own_secret, shared_secret = folder.secret(), cluster_secret(settings)

        def link(stage: str, name: str, address: str) -> Link:
            secret = own_secret if name in local else shared_secret
            return Link(stage, name, address, secret, vetting, metrics)

        self._rosters: dict[str, Roster] = {}
        urls = {"ar": [settings.ar_url or ""], "dit": list(settings.dit_url)}
        self.stages: dict[str, Replicas] = {}
        for stage in sorted(urls.keys() - inner.keys()):
            roster = Roster(local if stage == "dit" else {}, urls[stage], partial(link, stage))
            self._rosters[stage], self.stages[stage] = roster, Replicas(stage, roster.links, metrics)
        self._lock = threading.Lock()
        self._started_at: float | None = None

    def start(self) -> None:
        """Not done on construction, as vetting calls the inner stages, and Triton allows that only later."""
        with self._lock:
            if self._started_at is None:
                self._started_at = time.monotonic()
                for roster in self._rosters.values():
                    roster.start()

    def check_health(self) -> None:
        """After `start`. Raise unless every stage has a replica that takes work."""
        assert self._started_at is not None
        for replicas in self.stages.values():
            while outage := replicas.outage():
                if time.monotonic() > self._started_at + _FIRST_CONTACT_S:
                    raise outage
                time.sleep(0.05)

    def close(self) -> None:
        for stage, roster in self._rosters.items():
            roster.close()
            self.stages[stage].close()

    def _line_to(self, stage: str) -> Line | None:
        return self._inner.get(stage) or self._rosters[stage].any_line()
