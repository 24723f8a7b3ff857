"""The files of a TensorRT plan: its size profile, NAME.plan, and NAME.json, which says what it is for."""

import logging
from pathlib import Path

import msgspec
import xxhash
from msgspec.structs import replace

from triton_omni.api.errors import SetupError
from triton_omni.api.fingerprint import same_weights
from triton_omni.export.vision_parts import VisionPart
from triton_omni.runtime.files import write_atomically

_log = logging.getLogger(__name__)

REBUILD = "build it again with build_scripts/build_plans.py"

_CHECKOUT = Path(__file__).resolve().parents[4]
_LABELS = {"gpu": "GPU", "tensorrt": "TensorRT", "dtype": "dtype", "checkpoint": "checkpoint"}


class Profile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The range of sizes that a plan is built for. It applies to both height and width."""

    smallest: int
    usual: int
    largest: int

    def __post_init__(self) -> None:
        if not 0 < self.smallest <= self.usual <= self.largest:
            raise ValueError("must have 0 < smallest <= usual <= largest")

    def fitted_to(self, part: VisionPart) -> "Profile":
        """Convert from the picture's pixels to sizes that the part's input can have."""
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


class Target(msgspec.Struct, frozen=True):
    gpu: str
    tensorrt: str
    dtype: str
    checkpoint: str  # its fingerprint


class _Record(msgspec.Struct, frozen=True):
    target: Target
    profile: Profile
    checksum: str


def default_folder(fingerprint: str, dtype: str) -> Path:
    """Return the checkout's folder for plans. Each checkpoint and dtype has its own, so none are replaced."""
    return _CHECKOUT / "engines" / "plans" / f"{fingerprint}-{dtype}"


def write_plan(path: Path, plan: bytes, target: Target, profile: Profile) -> None:
    _write_record(path, _Record(target, profile, xxhash.xxh3_64_hexdigest(plan)))
    write_atomically(path, plan)  # written last, as the stage uses any plan that it finds


def _write_record(path: Path, record: _Record) -> None:
    write_atomically(path.with_suffix(".json"), msgspec.json.format(msgspec.json.encode(record)))


def read_plan(path: Path, target: Target) -> tuple[bytes, Profile]:
    """Read a plan, and check it. TensorRT would accept one for other weights, and some for other GPUs."""
    try:
        record = msgspec.json.decode(path.with_suffix(".json").read_bytes(), type=_Record)
        plan = path.read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {error.filename}: {error.strerror}; {REBUILD}") from None
    except msgspec.DecodeError as error:
        raise SetupError(f"{path.with_suffix('.json')} is damaged ({error}); {REBUILD}") from None
    built_for = record.target
    if same_weights(built_for.checkpoint, target.checkpoint):
        built_for = replace(built_for, checkpoint=target.checkpoint)
    differences = [
        f"{label} {getattr(built_for, field)}, not {getattr(target, field)}"
        for field, label in _LABELS.items()
        if getattr(built_for, field) != getattr(target, field)
    ]
    if differences:
        same_graphs = (built_for.checkpoint, built_for.dtype) == (target.checkpoint, target.dtype)
        advice = REBUILD if same_graphs else f"run `triton-omni export` for this model, then {REBUILD}"
        raise SetupError(f"{path} was built for {' and for '.join(differences)}; {advice}")
    if xxhash.xxh3_64_hexdigest(plan) != record.checksum:
        raise SetupError(f"{path} is damaged, or is not the plan that its .json describes; {REBUILD}")
    if record.target != target:  # the record has format 1, so give it the full fingerprint
        try:
            _write_record(path, replace(record, target=target))
        except SetupError as error:
            _log.warning("%s is known only by a sample of its weights (%s); %s", path, error, REBUILD)
    return plan, record.profile
