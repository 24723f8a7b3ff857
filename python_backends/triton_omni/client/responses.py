"""What `bagel_stream` sends, whichever protocol carried it."""

import base64
import json
from collections import defaultdict
from typing import Any

import numpy as np

from triton_omni.api.result import Result, Update, to_update

Outputs = dict[str, Any]  # one response's, by name


class ResponseReader:
    def __init__(self) -> None:
        self._pieces: dict[int, list[str]] = defaultdict(list)  # these two are by part
        self._files: dict[int, bytes] = {}

    def read(self, outputs: Outputs) -> Update | Result:
        info, file = json.loads(outputs["info"]), base64.b64decode(outputs["image"])
        if info["event"] != "done":
            update = to_update(info, outputs["text_output"], file)
            self._pieces[update.part].append(update.text)
            if update.event == "image":
                self._files[update.part] = file
            return update
        del info["event"]
        contents = [
            "".join(self._pieces[part]) if kind == "text" else self._files.get(part, file)
            for part, kind in enumerate(info["parts"])
        ]
        return Result.of(
            contents, np.array(outputs["latent"], np.float32).reshape(info["latent_shape"]), info
        )
