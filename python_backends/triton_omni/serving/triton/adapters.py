"""`bagel_adapters`. Uploads are received and checked here, so that no request waits for one."""

import json
import logging
from typing import Any

from triton_omni.api.adapters import UPLOADS_ARE_OFF, checked_adapter_name
from triton_omni.api.errors import InvalidArgument, RequestError, blame, quote
from triton_omni.bagel.files.uploads import checked_upload
from triton_omni.jobs.messages import CheckedUpload
from triton_omni.rpc import wire
from triton_omni.serving.common.loaded_models import require_loaded
from triton_omni.serving.common.model_ids import means_the_model
from triton_omni.serving.triton.backend import calls, tensors
from triton_omni.serving.triton.backend.base import WatchedModel

_log = logging.getLogger(__name__)

_INPUTS = {"list": (), "unload": ("name",), "load": ("name", "file")}  # a load may have a config too


class Adapters(WatchedModel):
    name = "adapters"

    def start(self) -> None:
        require_loaded(self.settings.name, ["coordinator"], self.loaded)
        super().start()
        self._checkpoint = self.checkpoint  # now, as its files may be replaced while the server runs

    def respond(self, request: Any) -> Any:
        if not (limit := self.settings.max_adapter_bytes):
            raise InvalidArgument(UPLOADS_ARE_OFF)
        arrays = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        action = arrays.pop("action")[0].decode(errors="replace")
        config = arrays.pop("config", [b""])[0] if action == "load" else b""
        if action not in _INPUTS:
            raise InvalidArgument(f"action is {quote(action)}: must be load, unload or list")
        if arrays.keys() != set(_INPUTS[action]):
            raise InvalidArgument(
                f"action {action} takes {' and '.join(_INPUTS[action]) or 'no other input'}"
            )
        name = checked_adapter_name(arrays["name"][0].decode(errors="replace")) if arrays else ""
        ids = self.settings.model_ids
        if action == "load" and ids and means_the_model(name, ids, self.settings.model):
            raise InvalidArgument(f"the adapter's name is {quote(name)}, which is an id of the model itself")
        try:
            digests = self._change(name, arrays["file"].data if action == "load" else None, config)
        except RequestError:
            raise
        except Exception as error:
            raise blame(self.name, error) from None
        listing = {"adapters": digests, "max_adapter_bytes": int(limit)}
        return tensors.reply(json.dumps(listing).encode())

    def _change(self, name: str, file: memoryview | None, config: bytes) -> dict[str, str]:
        if file is None:
            return self._tell_coordinator(name, None)
        with checked_upload(file, config, self._checkpoint, self.settings, self.folder.path) as upload:
            return self._tell_coordinator(name, upload)

    def _tell_coordinator(self, name: str, upload: CheckedUpload | None) -> dict[str, str]:
        calls.gate.note_request()  # the check may have taken long, and this request is still open
        call = wire.encode(wire.ChangeAdapter(self.folder.secret(), name, upload))
        reply: wire.Adapters = wire.read_reply(
            tensors.caller(self.model_name("coordinator"))(call), wire.Adapters
        )
        if name:
            _log.info("adapter %s is %s", name, f"now {upload.digest}" if upload else "unloaded")
        return reply.digests
