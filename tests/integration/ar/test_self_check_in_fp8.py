"""In fp8 the self-check allows values a trained model's rounding, and still catches faults."""

import pytest
import torch

from tests.support import reference
from triton_omni import Pipeline, SetupError
from triton_omni.ar.pytorch import sequence
from triton_omni.ar.pytorch.pool import KvPool
from triton_omni.bagel.linear import tuning
from triton_omni.jobs.ticket import next_position, slot_count
from triton_omni.pipeline.self_check import check

KEYS, VALUES = 0, 1


@pytest.fixture(autouse=True)
def fp8_on_a_cpu(monkeypatch):
    """torch has the product there too, only slowly."""
    monkeypatch.setattr(tuning, "has_fp8", lambda _: True)


def refusal(quantize="fp8"):
    """Empty, if the stages start."""
    try:
        Pipeline(reference.CHECKPOINT, device="cpu", quantize=quantize, kv_cache_tokens=1024).close()
    except SetupError as error:
        return str(error)
    return ""


@pytest.mark.parametrize(
    ("quantize", "part", "error", "refused"),
    [
        ("fp8", VALUES, 0.2, ""),
        ("fp8", VALUES, 0.35, "layer 2's values after a loaded prefix"),
        ("fp8", KEYS, 0.2, "layer 2's keys after a loaded prefix"),
        ("int8", VALUES, 0.2, "layer 2's values after a loaded prefix"),
    ],
)
def test_only_values_in_fp8_get_the_wider_limit(quantize, part, error, refused, monkeypatch):
    ask_engine = check.ask_engine

    def with_an_error(*arguments):
        findings = ask_engine(*arguments)
        findings["sequel"][2, part] *= 1 + error  # a stand-in for the rounding of many trained layers
        return findings

    monkeypatch.setattr(check, "ask_engine", with_an_error)
    message = refusal(quantize)
    assert (refused in message and "give --no-self-check" in message) if refused else not message


@pytest.mark.parametrize(
    "position", [lambda prefix: next_position(prefix) + bool(prefix), slot_count], ids=["one off", "the slot"]
)
def test_a_wrong_position_is_caught(position, monkeypatch):
    monkeypatch.setattr(sequence, "next_position", position)
    assert "layer 0's keys after a loaded prefix" in refusal()


def with_values(change):
    return lambda span: torch.stack([span[:, KEYS], change(span[:, VALUES])], 1)


LOADING_FAULTS = {
    "no values": with_values(torch.zeros_like),
    "values one slot off": with_values(lambda values: values.roll(1, 2)),
    "keys for values": lambda span: span.flip(1),
    "layers out of order": lambda span: span.roll(1, 0),
    "a lost block": lambda span: span.index_fill(3, torch.arange(16), 0),
}


@pytest.mark.parametrize("fault", LOADING_FAULTS)
def test_a_prefix_that_is_loaded_wrongly_is_caught(fault, monkeypatch):
    install, spoil = KvPool.install, LOADING_FAULTS[fault]
    monkeypatch.setattr(KvPool, "install", lambda pool, at, spans: install(pool, at, list(map(spoil, spans))))
    assert "after a loaded prefix" in refusal()
