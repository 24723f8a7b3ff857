"""Earlier turns through `Pipeline`, against one plain pass."""

import base64
import json

import torch

from tests.integration.bagel.test_plain_pass import FIRST, ONE_STEP, SECOND, THIRD, assert_close
from tests.support import small


def image_part(image):
    url = "data:image/png;base64," + base64.b64encode(small.as_file(image)).decode()
    return {"type": "image_url", "image_url": {"url": url}}


TWO_TURNS = json.dumps(
    [
        {"role": "user", "content": [image_part(FIRST), {"type": "text", "text": "what is this?"}]},
        {"role": "assistant", "content": "a picture of the sea"},
        {"role": "user", "content": "make it red"},
        {"role": "assistant", "content": [image_part(SECOND)]},
    ]
)


def earlier_spans(plain, generator=None):
    texts = map(plain.text, ["what is this?", "a picture of the sea", "make it red"])
    return [*plain.source(FIRST, generator), *texts, *plain.source(SECOND, generator)]


def test_a_third_turn_is_answered_as_in_one_pass(small_pipeline, plain):
    result = small_pipeline.generate(
        "and this?", THIRD, messages=TWO_TURNS, modality="text", max_tokens=12, ignore_eos=True
    )
    context = [*earlier_spans(plain), *plain.source(THIRD), plain.text("and this?")]
    assert result.text == plain.tokenizer.decode(plain.greedy(context, 12))
    assert result.info["usage"]["prompt_tokens"] == sum(len(span.embeddings) for span in context)


def test_a_third_turn_is_drawn_as_in_one_pass(small_pipeline, plain):
    result = small_pipeline.generate("now blue", messages=TWO_TURNS, negative_prompt="dim", **ONE_STEP)
    assert result.image.size == (32, 64), "an edit takes its size from the last picture, in the history too"

    generator = torch.Generator().manual_seed(5)
    earlier, prompt = earlier_spans(plain, generator), plain.text("now blue")
    noise = torch.randn(8, 64, generator=generator)
    texts = [span for span in earlier if span.kind == "text"]
    gen, without_text, without_images = (
        plain.velocity(context, noise, rows=4)
        for context in ([*earlier, prompt], [*earlier, plain.text("dim")], [*texts, prompt])
    )
    by_text = without_text + 4 * (gen - without_text)
    assert_close(result.latent, noise - (without_images + 2 * (by_text - without_images)))
