"""Weights that are not safetensors are refused by their format, and the conversion that is advised works."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from triton_omni import SetupError
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.files.hub import open_checkpoint
from triton_omni.settings import parse_settings

FORMATS = {
    "pytorch_model-00001-of-00002.bin": "a PyTorch pickle",
    "lora_rank64.pt": "a PyTorch pickle",
    "ema.pth": "a PyTorch pickle",
    "last.ckpt": "a PyTorch pickle",
    "pytorch_model_fsdp_0/__0_0.distcp": "torch.distributed checkpoint.* dcp_to_torch",
    "global_step9/zero_pp_rank_0_mp_rank_00_model_states.pt": "DeepSpeed checkpoint.* zero_to_fp32.py",
    "actor/model_world_size_8_rank_3.pt": "FSDP checkpoint.*full_state_dict",
}


@pytest.mark.parametrize("name", FORMATS)
def test_the_format_is_named_however_it_is_given(name, small_checkpoint, tmp_path):
    (file := tmp_path / name).parent.mkdir(exist_ok=True)
    for each in file, tmp_path / "optimizer.pt", tmp_path / "data_status.pt":
        each.touch()
    partial = {"model": str(small_checkpoint / "ae.safetensors")}
    for path in map(str, (file, tmp_path)):
        for settings in {"model": path}, partial | {"base_model": path}, {"lora": f"ink={path}"}:
            with pytest.raises(SetupError, match=f"{file} is .*{FORMATS[name]}"):
                open_checkpoint(parse_settings(settings))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_advised_conversion_gives_the_same_model(small_checkpoint, tmp_path):
    """Its second command is the one that converts any pickle."""
    state = {"model": load_file(small_checkpoint / "ema.safetensors"), "optimizer": {"step": torch.ones(1)}}
    dcp.save({"app": state}, checkpoint_id=tmp_path / "FOLDER", no_dist=True)
    with pytest.raises(SetupError) as refusal:
        Checkpoint(tmp_path / "FOLDER")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = str(refusal.value).split("with: ")[1]
    subprocess.run(["sh", "-c", command], cwd=tmp_path, env=environment, check=True, timeout=120)
    assert Checkpoint(tmp_path, small_checkpoint).fingerprint == Checkpoint(small_checkpoint).fingerprint

    with pytest.raises(SetupError, match="is a PyTorch pickle under another name"):
        Checkpoint(Path(shutil.copy(tmp_path / "model.pt", tmp_path / "renamed.safetensors")))
