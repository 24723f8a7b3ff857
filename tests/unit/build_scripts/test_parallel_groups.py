"""Which groups `make gpu-check` splits a picture over. The workload is a stand-in."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from build_scripts.gpu_check.parts import parallel


@pytest.mark.parametrize(("gpus", "reverse"), [(2, "cuda:1 cuda:0"), (3, "cuda:2 cuda:1 cuda:0")])
def test_all_gpus_are_tried_in_reverse_and_can_fail(gpus, reverse, monkeypatch):
    started = []

    def start(dit_device, dit_parallel):
        assert dit_parallel == len(dit_device)
        started.append(" ".join(dit_device))
        return nullcontext(started[-1])

    def draw(group, *_, **__):
        return SimpleNamespace(latent=np.full(4, 2.0 if group == reverse else 1.0))

    workload = SimpleNamespace(side=32, long_steps=3, prompt=str, picture=str, start=start, draw=draw)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    failed = [row.name for row in parallel.compare(workload) if row.status == "FAILED"]
    assert started == ["cuda:0", "cuda:0 cuda:1", reverse]
    assert failed == [f"An edit on {gpus} ranks in reverse order, from one rank's"]
