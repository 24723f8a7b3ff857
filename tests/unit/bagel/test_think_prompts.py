import json

from tests.support import reference
from triton_omni.bagel.files.tokenizer import THINK_PROMPTS


def test_the_think_prompts_are_bagels_own():
    assert json.loads((reference.FOLDER / "think_prompts.json").read_bytes()) == THINK_PROMPTS
