"""A few steps of the real training script."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

from tests.support.install import ROOT
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.files.tokenizer import Tokenizer
from triton_omni.bagel.loading.loader import load
from triton_omni.bagel.model.models import ImageModel, TextModel


def train(folder, interrupt_after=None):
    """Run a few steps of the real script, and return its log."""
    command = [
        sys.executable,
        "-m",
        "build_scripts.train_demo",
        f"--out={folder}/out",
        f"--state={folder}/state",
    ]
    command += ["--vae-steps=2", "--steps=4", "--interleaving-steps=2", "--sources=1", "--save-every=1"]
    log = ""
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            log += line
            if interrupt_after and interrupt_after in line:
                process.kill()
    assert process.returncode == (-signal.SIGKILL if interrupt_after else 0), log
    return log


def files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_resumed_run_writes_the_same_loadable_checkpoint(tmp_path):
    with ThreadPoolExecutor() as background:
        unbroken = background.submit(train, tmp_path / "unbroken")
        train(tmp_path / "broken", interrupt_after="transformer 1/4")
        log = train(tmp_path / "broken")
        unbroken.result()

    assert "transformer 1/4" not in log and "transformer 4/4" in log and "interleaving 2/2" in log
    assert files(tmp_path / "broken/out") == files(tmp_path / "unbroken/out")
    checkpoint = Checkpoint(tmp_path / "broken/out")
    for kind in (TextModel, ImageModel):
        load(kind, checkpoint, torch.device("cpu"), torch.float32)
    assert (checkpoint.config.largest_side, checkpoint.config.transformer.head_size) == (64, 64)
    tokenizer = Tokenizer(checkpoint)
    assert tokenizer.decode(tokenizer.encode("<think>A Red Circle</think>")) == "<think>a red circle</think>"
