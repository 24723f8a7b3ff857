"""What `bagel_stream` sends, whichever protocol carried it."""

import base64
import json
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_omni.api.result import TRAJECTORY_OUTPUTS, Result, Trajectory, Update, to_update

Outputs = dict[str, Any]  # one response's, by name


class ResponseReader:
    def __init__(self) -> None:
        self._samples: dict[int, _SampleReader] = defaultdict(_SampleReader)

    def read(self, outputs: Outputs) -> tuple[int, Update | Result | None]:
        """Return the sample's number and the event. A piece of a trajectory is kept for the result."""
        info = json.loads(outputs["info"])
        sample = info.get("sample", 0)
        event = self._samples[sample].read(info, outputs)
        if isinstance(event, Result):
            del self._samples[sample]
        return sample, event


class _SampleReader:
    def __init__(self) -> None:
        self._pieces: dict[int, list[str]] = defaultdict(list)  # these two are by part
        self._files: dict[int, bytes] = {}
        self._trajectory: list[list[NDArray[np.float32]]] = []

    def read(self, info: dict[str, Any], outputs: Outputs) -> Update | Result | None:
        file = base64.b64decode(outputs["image"])
        if info["event"] == "trajectory":  # in JSON, Triton writes a tensor of one element as a number
            self._trajectory.append([np.atleast_1d(np.float32(outputs[name])) for name in TRAJECTORY_OUTPUTS])
            return None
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
        latent, trajectory = np.array(outputs["latent"], np.float32).reshape(info["latent_shape"]), None
        if shape := info.get("trajectory_shape"):
            latents, times, log_probs = map(np.concatenate, zip(*self._trajectory, strict=True))
            trajectory = Trajectory(latents.reshape(shape), times, log_probs)
        return Result.of(contents, latent, info, trajectory)
