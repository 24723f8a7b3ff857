"""Installed from a wheel or from a git URL, the command works far from any checkout."""

import shlex
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.support import reference
from tests.support.install import copy_of_the_project, new_environment, shell

WAYS = {
    "wheel": "pip wheel --no-deps --wheel-dir ../dist . && pip install ../dist/*.whl",
    "git URL": "git init -q && git add . && git -c user.name=test -c user.email=test@localhost "
    '-c commit.gpgsign=false commit -qm all && pip install "git+file://$PWD"',
}


@pytest.mark.parametrize("way", WAYS)
def test_an_installed_copy_edits_a_picture(tmp_path, way):
    environment, project = new_environment(tmp_path / "venv"), copy_of_the_project(tmp_path / "project")
    shell(WAYS[way], project, environment)
    shutil.rmtree(project)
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
