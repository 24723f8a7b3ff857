"""Builds a virtual environment from the archive of `make gpu-kit` and the host's own packages."""

import shutil
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
KIT = ROOT / ".gpu-kit"

_ENVIRONMENT = ROOT / "build/gpu-kit"
_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


def archive_name(python: str) -> str:
    return f"python{python}.tar.xz"


def unpack() -> Path:
    """Return the Python of a new virtual environment, in which the kit's packages come before the host's."""
    if not (archive := KIT / archive_name(_VERSION)).is_file():
        remedy = f"run `make gpu-kit GPU_KIT_PYTHON={_VERSION}` where there is a network"
        sys.exit(f"gpu-check: {KIT} has no kit for Python {_VERSION}; {remedy}")
    if Path(sys.prefix) == _ENVIRONMENT:
        sys.exit(f"gpu-check: it replaces {_ENVIRONMENT}, so start it with the host's own Python")
    venv.create(_ENVIRONMENT, clear=True, symlinks=True)
    site = _ENVIRONMENT / f"lib/python{_VERSION}/site-packages"
    shutil.unpack_archive(archive, site)
    # In a .pth file, the host's packages come after the kit's.
    (site / "host.pth").write_text("".join(f"{path}\n" for path in (ROOT / "python_backends", *sys.path)))
    return _ENVIRONMENT / "bin/python"
