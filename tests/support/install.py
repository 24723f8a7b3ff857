"""The project installed outside the checkout, with no network. Dependencies come from this environment."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_PACKAGED = (
    "python_backends",
    "model_repository",
    "engines",
    "pyproject.toml",
    "README.md",
    "LICENSE",
    ".gitignore",
)


def copy_of_the_project(folder):
    folder.mkdir()
    for path in (ROOT / name for name in _PACKAGED):
        if path.is_dir():
            shutil.copytree(path, folder / path.name, ignore=shutil.ignore_patterns("__pycache__", "*.plan"))
        elif path.exists():
            shutil.copy(path, folder)
    return folder


def new_environment(folder):
    """Make a virtual environment without triton-omni, and return the variables that activate it."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    # A path in a .pth file is searched, but the .pth files in it, such as the editable one, are not read.
    (packages,) = folder.glob("lib/python3*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    (folder / "bin/pip").write_text(f'#!/bin/sh\nexec "{folder}/bin/python" -m pip "$@"\n')
    (folder / "bin/pip").chmod(0o755)
    # pip reads this variable inverted: 0 turns isolation off.
    offline = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}
    return {**os.environ, **offline, "PATH": f"{folder}/bin:{os.environ['PATH']}"}


def shell(command, folder, environment):
    done = subprocess.run(
        ["bash", "-o", "pipefail", "-c", command],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, f"{command}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout
