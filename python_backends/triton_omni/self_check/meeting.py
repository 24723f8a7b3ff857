"""Where two stages that load in separate processes, in any order, compare their findings.

Triton may load its models one at a time, so neither stage waits. Each leaves its findings and only then looks
for the other's, so the later one always finds both.
"""

import os
from pathlib import Path
from typing import Literal

from safetensors.torch import load, save

from triton_omni.errors import SetupError
from triton_omni.self_check.probe import Findings


class Meeting:
    def __init__(self, folder: Path, subject: str) -> None:
        """Only findings on one `subject` meet: a model may be loaded again with other settings."""
        self._files = {side: folder / f"self-check-{subject}-{side}" for side in ("engine", "expert")}

    def attend(
        self, side: Literal["engine", "expert"], findings: Findings
    ) -> tuple[Findings, Findings] | None:
        """Return the engine's findings and the expert's, if both are there."""
        file = self._files[side]
        draft = file.with_name(f"{file.name}-{os.getpid()}")
        try:
            draft.write_bytes(save({name: tensor.contiguous() for name, tensor in findings.items()}))
            draft.replace(file)
        except OSError as error:
            draft.unlink(missing_ok=True)
            raise SetupError(f"cannot write {file}: {error.strerror}") from None
        try:
            return load(self._files["engine"].read_bytes()), load(self._files["expert"].read_bytes())
        except FileNotFoundError:
            return None

    def adjourn(self) -> None:
        """After agreement. The expert's findings stay, for an engine that is loaded again."""
        self._files["engine"].unlink(missing_ok=True)
