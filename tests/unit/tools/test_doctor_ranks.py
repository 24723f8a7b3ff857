"""Which groups `doctor` tries, and what their failure means."""

import pytest
import torch

from triton_omni import SetupError
from triton_omni.settings import parse_settings
from triton_omni.tools.doctor import live_checks
from triton_omni.tools.doctor.findings import Verdict


@pytest.mark.parametrize(
    ("gpus", "values", "tried", "verdict"),
    [
        (1, {}, [], None),
        (4, {"device": "cpu"}, [], None),
        (3, {}, ["cuda:2, cuda:1, cuda:0"], Verdict.WARNING),
        (
            4,
            {"dit_device": "cuda:3,cuda:2,cuda:1,cuda:0", "dit_parallel": 2},
            ["cuda:3, cuda:2", "cuda:1, cuda:0"],
            Verdict.BROKEN,
        ),
    ],
)
def test_a_group_that_fails_is_broken_only_if_it_was_asked_for(monkeypatch, gpus, values, tried, verdict):
    def refuse(settings):
        raise SetupError(f"{settings.dit_parallel} ranks")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(live_checks, "private_server", refuse)
    found = [
        (each.detail, each.verdict) for each in live_checks.try_groups(parse_settings(values), requests=True)
    ]
    details = [f"--dit-parallel would fail on {group}: {group.count(':')} ranks" for group in tried]
    assert found == [(detail, verdict) for detail in details]
