"""Triton's Python ignores PYTHONPATH, so the stand-in gets a virtual environment of its own."""

import os
import sysconfig

from tests.support.install import ROOT, new_environment

WRONG_LAYOUT = "stand_in.api.LLM.habits.token_major = True"


def python_with_stand_in(folder, before="pass"):
    new_environment(folder)
    packages = folder / os.path.relpath(sysconfig.get_path("purelib"), sysconfig.get_path("data"))
    (packages / "checkout.pth").write_text(f"{ROOT}\n{ROOT / 'python_backends'}\n")
    (packages / "tensorrt_llm.py").write_text(
        f"import tests.support.trtllm_stand_in as stand_in\n{before}\nstand_in.install()\n"
    )
    return folder / "bin/python"
