"""A picture chat that no longer fits loses its oldest pictures, and nothing else."""

import json

import pytest

from tests.integration.coordinator.test_history import image_part
from tests.support import small
from triton_omni import InvalidArgument

PICTURES = [small.noise_image(seed, (64, 64)) for seed in range(4)]  # each takes 45 tokens of an edit
DRAW = {"text_input": "5", "seed": 1, "num_inference_steps": 2, "width": 16, "height": 16}


def chat(first_picture=0):
    turns = []
    for index, picture in enumerate(PICTURES):
        turns += [{"role": "user", "content": str(index)}]
        turns += [{"role": "assistant", "content": [image_part(picture)]}] * (index >= first_picture)
    return {**DRAW, "messages": json.dumps(turns)}


@pytest.mark.parametrize(
    "limit",
    [{"kv_cache_tokens": 128}, {"max_images": 2}, {"kv_store_bytes": 140 * small.TOKEN_BYTES + 60_000}],
)
def test_the_oldest_pictures_are_dropped_until_the_request_fits(make_rig, limit):
    rig = make_rig(**limit)
    whole, shorter = (rig.start(chat(first)).result() for first in (0, 2))
    assert whole.info["dropped_images"] == ["messages[1].content[0]", "messages[3].content[0]"]
    assert "dropped_images" not in shorter.info
    assert whole.latent.tobytes() == shorter.latent.tobytes()
    rig.assert_idle()


def test_a_picture_is_dropped_before_a_thought_is_cut_short(make_rig):
    rig, inputs = make_rig(kv_cache_tokens=448), {**chat(), "think": True, "ignore_eos": True}
    short = rig.start({**inputs, "max_tokens": 1}).result().info
    room = 448 - short["usage"]["prompt_tokens"]
    longer = rig.start({**inputs, "max_tokens": room + 10}).result().info
    assert longer["usage"]["completion_tokens"] == room + 10
    assert len(longer["dropped_images"]) == len(short.get("dropped_images", ())) + 1


def test_the_last_turns_pictures_and_the_edited_one_are_never_dropped(make_rig):
    rig, files = make_rig(kv_cache_tokens=128), [small.as_file(each) for each in PICTURES]
    assert len(rig.start({**chat(), "images": files[:2]}).result().info["dropped_images"]) == 4
    for inputs in {"images": files[:3]}, {"text_input": "0" * 80}:
        with pytest.raises(InvalidArgument, match="the limit, kv_cache_tokens, is 128"):
            rig.start({**chat(), **inputs}).result()


@pytest.mark.parametrize("limit", [{"kv_cache_tokens": 64}, {"max_images": 2}])
def test_a_question_may_be_about_any_picture_so_it_is_refused(make_rig, limit):
    with pytest.raises(InvalidArgument, match=next(iter(limit))):
        make_rig(**limit).start({**chat(), "modality": "text"}).result()
