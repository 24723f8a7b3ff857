"""An input is declared once, in `Request`."""

import pytest

from build_scripts.model_configs import configs
from triton_omni.api.tensors import INPUTS


@pytest.mark.parametrize(
    ("name", "spec"),
    [
        ("seed", ("INT64", 1)),
        ("width", ("INT32", 1)),
        ("top_p", ("FP32", 1)),
        ("think", ("BOOL", 1)),
        ("cfg_renorm_type", ("BYTES", 1)),
        ("cfg_interval", ("FP32", 2)),
        ("stop", ("BYTES", -1)),
    ],
)
def test_a_tensor_follows_from_its_field(name, spec):
    assert INPUTS[name] == spec


def test_the_models_configs_are_up_to_date():
    for path, expected in configs().items():
        assert path.read_text() == expected, "run make configs"


def test_a_new_input_reaches_every_config(monkeypatch):
    monkeypatch.setitem(INPUTS, "novelty", ("FP32", 3))
    assert [text.count('"novelty"') for text in configs().values()] == [3, 1, 1]  # the ensemble maps it too
