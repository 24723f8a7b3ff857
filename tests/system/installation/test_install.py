"""Installed from a wheel or from a git URL, the command works far from any checkout."""

import shlex
import shutil

import numpy as np
from PIL import Image

from tests.support import reference
from tests.support.install import copy_of_the_project, new_environment, shell

WAYS = {
    "wheel": "pip wheel --no-deps --wheel-dir ../dist . && pip install ../dist/*.whl",
    "git URL": "git init -q && git add . && git -c user.name=test -c user.email=test@localhost "
    '-c commit.gpgsign=false commit -qm all && pip install "git+file://$PWD"',
}


def install(way, folder):
    """Return the environment's variables, and the files that were installed."""
    folder.mkdir(exist_ok=True)
    environment, project = new_environment(folder / "venv"), copy_of_the_project(folder / "project")
    shell(WAYS[way], project, environment)
    shutil.rmtree(project)
    (package,) = folder.glob("venv/lib/*/site-packages/triton_omni")
    files = [path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    return environment, {path.relative_to(package): path.read_bytes() for path in files}


def test_both_ways_install_the_same_files_and_those_edit_a_picture(tmp_path):
    environment, files = install("wheel", tmp_path)
    from_git, its_files = install("git URL", tmp_path / "git")
    assert files == its_files
    assert "serve" in shell("triton-omni --help", tmp_path, from_git)
    where = shell("python -c 'import triton_omni; print(triton_omni.__file__)'", tmp_path, environment)
    assert where.startswith(str(tmp_path / "venv"))

    case = "edit_resized"
    inputs = dict(reference.CASES[case]["request"])
    command = ["triton-omni", "generate", inputs.pop("text_input"), "-o", "out.png", "--return-latent"]
    command += [f"--image={reference.FOLDER / inputs.pop('images')[0]}", f"--model={reference.CHECKPOINT}"]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in inputs.items()]
    shell(shlex.join(command), tmp_path, environment)
    with Image.open(tmp_path / "out.png") as picture:
        assert picture.size == (160, 128)
    assert reference.latent_error(case, np.load(tmp_path / "out.png.npy")) <= reference.TOLERANCES["bfloat16"]
