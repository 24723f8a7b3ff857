"""Updates the model repositories of stage servers that import a class under its former name."""

import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from triton_omni.settings.triton_args import read_triton_args

_log = logging.getLogger(__name__)

_OLD_IMPORT = b"from triton_omni.serving.triton.steward import Steward\n"
_NEW_IMPORT = b"from triton_omni.serving.triton.health import HealthModel as Steward\n"


def migrated_scripts(repository: Path) -> dict[Path, bytes]:
    """Return the new content of each `model.py` that must change."""
    scripts = {}
    for script in repository.glob("*/*/model.py"):
        with suppress(OSError):  # Triton reports a model that it cannot read
            if _OLD_IMPORT in (code := script.read_bytes()):
                scripts[script] = code.replace(_OLD_IMPORT, _NEW_IMPORT)
    return scripts


def with_migrated_repositories(flags: Sequence[str], scratch: Path) -> Sequence[str]:
    """Point Triton's `flags` at copies in `scratch`, as the user's own folders may be read-only."""
    for index, given in enumerate(read_triton_args(flags).model_repository):
        if scripts := migrated_scripts(repository := Path(given).absolute()):
            _mirror(repository, copy := scratch / f"migrated-{index}", scripts)
            _log.warning("serving a migrated copy of %s; run `triton-omni migrate %s`", given, given)
            argument = rf"^(--model-[a-z]+=)?{re.escape(given)}$"  # after `=`, or on its own
            flags = [re.sub(argument, rf"\g<1>{copy}", flag) for flag in flags]
    return flags


def _mirror(source: Path, copy: Path, scripts: Mapping[Path, bytes]) -> None:
    """Write the new `scripts`, and link to everything else."""
    if source in scripts:
        copy.write_bytes(scripts[source])
    elif any(source in script.parents for script in scripts):
        copy.mkdir()
        for entry in source.iterdir():
            _mirror(entry, copy / entry.name, scripts)
    elif source.name != "__pycache__":  # through a link, Python would write into the user's folder
        copy.symlink_to(source)
