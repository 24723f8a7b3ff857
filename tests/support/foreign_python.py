"""A Python like a GPU host's: it has numpy 2, and of this environment's packages only those asked for."""

import subprocess
import sys
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def foreign_python(folder, packages):
    """Make a virtual environment with links to `packages` and their requirements. Return its Python."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True, timeout=60)
    (site,) = folder.glob("lib/python3*/site-packages")
    install = ["install", "--quiet", "--no-compile", "--no-warn-conflicts", "--target", site, "numpy>=2"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, timeout=300)
    for distribution in _with_requirements(packages):
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(distribution.locate_file(name))
    return folder / "bin/python"


def _with_requirements(packages):
    found, wanted = {}, list(packages)
    while wanted:
        if (name := canonicalize_name(wanted.pop())) not in found:
            found[name] = metadata.distribution(name)
            requirements = map(Requirement, found[name].requires or ())
            wanted += [each.name for each in requirements if not each.marker or each.marker.evaluate()]
    return found.values()
