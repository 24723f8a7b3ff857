"""The range of sizes that a plan is built for."""

from pathlib import Path

import msgspec

from triton_omni.api.errors import SetupError
from triton_omni.bagel.spec.parts import Part


class Profile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """It applies to height and width alike."""

    smallest: int
    usual: int
    largest: int

    def __post_init__(self) -> None:
        if not 0 < self.smallest <= self.usual <= self.largest:
            raise ValueError("must have 0 < smallest <= usual <= largest")

    def fitted_to(self, part: Part) -> "Profile":
        """From pixels of the picture to sizes that the part's input can have."""
        sides = (side // part.pixels // part.step * part.step for side in msgspec.structs.astuple(self))
        return Profile(*(min(max(side, part.step), part.largest) for side in sides))

    def admits(self, *sides: int) -> bool:
        return all(self.smallest <= side <= self.largest for side in sides)


def read_profiles(path: Path) -> dict[str, Profile]:
    try:
        return msgspec.yaml.decode(path.read_bytes(), type=dict[str, Profile])
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except msgspec.DecodeError as error:
        raise SetupError(f"{path}: {error}") from None
