"""A client of Triton's model repository API."""

import http.client
import json
from contextlib import closing

from tests.support.server import wait_until


class ModelControl:
    def __init__(self, server):
        self._address = server.http

    def try_to_load(self, model):
        """Return Triton's error, or None."""
        return self._post(f"models/{model}/load").get("error")

    def load(self, *models):
        for model in models:
            assert self.try_to_load(model) is None

    def unload(self, *models):
        """Triton answers before it has begun, so this waits for the end."""
        for model in models:
            assert self._post(f"models/{model}/unload") == {}
        wait_until(lambda: not (self._in_state("UNLOADING") or self.ready() & set(models)), 60, "unloading")

    def ready(self):
        return self._in_state("READY")

    def _in_state(self, state):
        return {model["name"] for model in self._post("index") if model.get("state") == state}

    def _post(self, route):
        with closing(http.client.HTTPConnection(self._address, timeout=180)) as connection:
            connection.request("POST", f"/v2/repository/{route}")
            return json.loads(connection.getresponse().read() or "{}")
