"""NAME.plan, and NAME.json beside it, which says what the plan was built for."""

from pathlib import Path

import msgspec
import xxhash

from triton_omni.api.errors import SetupError
from triton_omni.export.tensorrt.profiles import Profile
from triton_omni.runtime.files import write_atomically

REBUILD = "build it again with build_scripts/build_plans.py"

_CHECKOUT = Path(__file__).resolve().parents[4]
_LABELS = {"gpu": "GPU", "tensorrt": "TensorRT", "dtype": "dtype", "checkpoint": "checkpoint"}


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
    """In a checkout. Each checkpoint and dtype has its own, so that serving another needs no tidying."""
    return _CHECKOUT / "engines" / "plans" / f"{fingerprint}-{dtype}"


def write_plan(path: Path, plan: bytes, target: Target, profile: Profile) -> None:
    record = msgspec.json.encode(_Record(target, profile, xxhash.xxh3_64_hexdigest(plan)))
    write_atomically(path.with_suffix(".json"), msgspec.json.format(record))
    write_atomically(path, plan)  # last, as its presence is what makes the stage use it


def read_plan(path: Path, target: Target) -> tuple[bytes, Profile]:
    """TensorRT itself would load a plan of another checkpoint, and only warn of some other GPUs."""
    try:
        record = msgspec.json.decode(path.with_suffix(".json").read_bytes(), type=_Record)
        plan = path.read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {error.filename}: {error.strerror}; {REBUILD}") from None
    except msgspec.DecodeError as error:
        raise SetupError(f"{path.with_suffix('.json')} is damaged ({error}); {REBUILD}") from None
    differences = [
        f"{label} {getattr(record.target, field)}, not {getattr(target, field)}"
        for field, label in _LABELS.items()
        if getattr(record.target, field) != getattr(target, field)
    ]
    if differences:
        raise SetupError(f"{path} was built for {' and for '.join(differences)}; {REBUILD}")
    if xxhash.xxh3_64_hexdigest(plan) != record.checksum:
        raise SetupError(f"{path} is damaged, or is not the plan that its .json describes; {REBUILD}")
    return plan, record.profile
