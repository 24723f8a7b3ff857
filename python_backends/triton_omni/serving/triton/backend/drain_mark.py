"""How the model that is told to drain tells the one that answers Triton's `is_ready`.

They must differ. Triton asks `is_ready` before every BLS call too, and refuses the call if the answer is no.
So a model whose polls and jobs a drain still needs must not have the method. Triton 2.51 never calls it.
"""

from contextlib import suppress
from pathlib import Path


class DrainMark:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "draining"

    def set(self) -> None:
        with suppress(OSError):  # a full /dev/shm must not stop the drain
            self._path.touch()

    def is_set(self) -> bool:
        return self._path.exists()
