"""What `bagel_stream` sends, whichever protocol carried it."""

import base64
import json
from typing import Any

import numpy as np

from triton_omni.api.result import Result, Update, to_update

Outputs = dict[str, Any]  # one response's, by name


class ResponseReader:
    def __init__(self) -> None:
        self._text: list[str] = []

    def read(self, outputs: Outputs) -> Update | Result:
        info, file = json.loads(outputs["info"]), base64.b64decode(outputs["image"])
        self._text.append(outputs["text_output"])
        if info["event"] != "done":
            return to_update(info, outputs["text_output"], file)
        del info["event"]
        latent = np.array(outputs["latent"], np.float32).reshape(info["latent_shape"])
        return Result("".join(self._text), file, latent, info)
