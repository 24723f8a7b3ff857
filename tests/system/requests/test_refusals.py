"""Wrong input is refused by name, on every route, and costs the next request nothing."""

import json
import struct
import zlib

import pytest
from tritonclient.utils import InferenceServerException

from tests.support import routes
from tests.support.small import as_file, noise_image
from triton_omni import InvalidArgument

PNG = as_file(noise_image())
GOOD = {"text_input": "a cat", "seed": 1, "num_inference_steps": 2}


def claiming(width, height):
    """A PNG whose header claims a size that its data does not have."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


def history(*content, role="user", **extra):
    return json.dumps([{"role": role, "content": list(content), **extra}])


WRONG = [
    ({"modality": "video"}, "modality is 'video': must be 'image', 'text' or 'interleaved'"),
    ({"seed": -2}, "seed is -2"),
    ({"width": 0}, "width is 0"),
    ({"height": 4097}, "height is 4097: must be less than or equal to 4096"),
    ({"num_inference_steps": 1}, "num_inference_steps is 1"),
    ({"num_inference_steps": 1001}, "num_inference_steps is 1001 steps: the limit, max_steps, is 1000"),
    ({"modality": "text", "timestep_shift": 0.0}, "timestep_shift is 0.0: must be greater than 0"),
    ({"cfg_text_scale": -1.0}, "cfg_text_scale is -1.0"),
    ({"cfg_img_scale": 1e30}, "cfg_img_scale is 1"),
    ({"cfg_interval": [0.75, 0.5]}, "cfg_interval is [0.75, 0.5]: must be ascending"),
    ({"cfg_interval": [0.0, 2.0]}, "cfg_interval[1] is 2.0"),
    ({"cfg_renorm_type": "local"}, "cfg_renorm_type is 'local': must be 'global', 'channel' or"),
    ({"cfg_renorm_min": 1.5}, "cfg_renorm_min is 1.5"),
    ({"max_tokens": 0}, "max_tokens is 0"),
    ({"temperature": -0.5}, "temperature is -0.5"),
    ({"top_p": -0.5}, "top_p is -0.5"),
    ({"stop": ["a", ""]}, "stop[1] is ''"),
    ({"kv_transfer_criteria": "never"}, "kv_transfer_criteria is 'never'"),
    ({"kv_transfer_token": "two tokens"}, "kv_transfer_token is 'two tokens': must be one token"),
    ({"kv_transfer_token": ""}, "kv_transfer_token is '': must be one token"),
    ({"step_cache": 1.5}, "step_cache is 1.5"),
    ({"output_format": "gif\n\x1b"}, "output_format is 'gif\\n\\x1b'"),
    ({"timeout_ms": 0}, "timeout_ms is 0"),
    ({"text_input": "x" * (2**20 + 1)}, "text_input is 1048577 bytes long: the limit, max_text_bytes"),
    ({"text_input": "a cat " * 170_000}, "text_input is over 8192 tokens"),
    ({"negative_prompt": "9" * 5000}, "negative_prompt needs 5002 tokens"),
    ({"images": [PNG] * 9}, "images is 9 files: the limit, max_images, is 8"),
    ({"images": [PNG, "not a picture"]}, "images[1] is b'not a picture': must be a PNG, JPEG or WebP"),
    ({"images": [""]}, "images[0] is b''"),
    ({"images": [as_file(noise_image(), "JPEG2000")]}, "must be a PNG, JPEG or WebP file (or GIF"),
    ({"images": ["http://127.0.0.1:9/cat.png"]}, "the server fetches no URL"),
    ({"images": [__file__]}, "must be a PNG, JPEG or WebP"),
    ({"images": [PNG[:20]]}, "images[0] is damaged"),
    ({"images": [PNG[: len(PNG) // 2]]}, "images[0] is damaged"),
    ({"images": [as_file(noise_image(), "JPEG")[:900]]}, "images[0] is damaged"),
    (
        {"images": [claiming(15_000, 15_000)]},
        "images[0] is 225000000 pixels (15000x15000): the limit, max_image_pixels",
    ),
    ({"images": [claiming(100_000, 100_000)]}, "pixels, more than max_image_pixels can allow"),
    ({"images": [PNG + bytes(32 << 20)]}, "bytes long: the limit, max_image_bytes"),
    ({"messages": json.dumps([{"role": "user", "content": []}] * 70_000)}, "the limit, max_text_bytes"),
    ({"messages": "{"}, "messages must be a JSON list"),
    ({"messages": history(role="robot")}, "messages must be a JSON list"),
    ({"messages": history({"type": "input_audio"})}, "input_audio"),
    ({"messages": history(images=["x"])}, "messages[0] has images or audio"),
    ({"messages": history(tool_calls=[{}])}, "messages[0] has tool_calls"),
    ({"messages": history({"type": "image_url", "image_url": {"url": "x"}})}, "messages[0].content[0] is"),
]


@pytest.mark.parametrize(("wrong", "message"), WRONG, ids=[message[:40] for _, message in WRONG])
def test_wrong_input_is_refused_by_name(small_server, wrong, message):
    status, answer = routes.infer(small_server, GOOD | wrong)
    assert status == 400
    assert answer["error"].removeprefix("in ensemble 'bagel', ").startswith("invalid_argument: ")
    assert message in answer["error"]

    (streamed,) = routes.generate_stream(small_server, GOOD | wrong)
    assert streamed["error"].startswith("invalid_argument: ")
    assert message in streamed["error"]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"temperature": float("nan")}, "temperature is nan"),
        ({"cfg_text_scale": float("inf")}, "cfg_text_scale is inf"),
        ({"text_input": b"caf\xe9"}, "text_input is b'caf\\xe9': must be valid UTF-8"),
    ],
)
def test_what_only_grpc_can_carry_is_refused_too(small_server, wrong, message):
    with pytest.raises(InferenceServerException) as refusal:
        routes.grpc_infer(small_server, GOOD | wrong)
    assert refusal.value.status() == "StatusCode.INVALID_ARGUMENT"
    assert message in refusal.value.message()


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"steps": 4}, "'steps' is not a known input; did you mean num_inference_steps?"),
        ({"prompt": "x"}, "'prompt' is not a known input; did you mean text_input?"),
        ({"image": "x"}, "did you mean images?"),
        ({"negativePrompt": 'a "quoted"\nline'}, "did you mean negative_prompt?"),
        ({"guidance_scale": 4.5}, "guidance_scale"),
        ({"parameters": {"seeed": 1}}, "did you mean seed?"),
    ],
)
def test_an_unknown_key_is_refused_with_the_nearest_field(small_server, extra, message):
    status, answer = routes.generate(small_server, GOOD | extra)
    assert status == 400
    assert message in answer["error"]


def test_refusals_leave_the_server_as_it_was(small_server, small_pipeline):
    for wrong, _ in WRONG[-18:-6]:
        assert routes.generate(small_server, GOOD | wrong)[0] == 400
    assert small_server.client.generate(**GOOD).image_bytes == small_pipeline.generate(**GOOD).image_bytes
    small_server.wait_until_idle()


@pytest.mark.parametrize(
    ("wrong", "message"),
    [({"width": 2**32 + 64}, "width is 4294967360"), ({"images": "no.png"}, "cannot read no.png")],
)
def test_the_client_refuses_what_the_server_could_not_see(small_server, wrong, message):
    with pytest.raises(InvalidArgument, match=message):
        small_server.client.generate(**GOOD | wrong)


def test_an_empty_prompt_is_allowed(small_server):
    status, answer = routes.generate(small_server, GOOD | {"text_input": ""})
    assert status == 200
    assert json.loads(answer["info"])["branches"]["gen"]["tokens"] == 2
