"""`/v1/images/generations` and `/v1/images/edits`."""

import base64
import time
from typing import Any

from triton_omni.result import Result
from triton_omni.serving.openai.errors import invalid
from triton_omni.serving.openai.fields import Call, Fields, Unsupported
from triton_omni.serving.openai.replies import extras
from triton_omni.serving.openai.thoughts import ThoughtSplitter
from triton_omni.settings import Settings

_WHOLE_PICTURE = "BAGEL redraws the whole picture; say in the prompt what to change"
_USE_CHAT = "for progress, stream /v1/chat/completions with modalities"
_UNSUPPORTED: Unsupported = {
    "mask": ((), _WHOLE_PICTURE),
    "mask_image": ((), _WHOLE_PICTURE),
    "url": ((), "the server fetches no URL; send the file as image"),
    "response_format": (("b64_json",), "the server stores no pictures, so it can only be b64_json"),
    "stream": ((False,), _USE_CHAT),
    "partial_images": ((0,), _USE_CHAT),
    "background": (("auto", "opaque"), "BAGEL's pictures are opaque"),
    "quality": (("auto", "standard"), "use num_inference_steps"),
    "style": ((), "describe the style in the prompt"),
    "input_fidelity": ((), "use cfg_img_scale"),
    "output_compression": ((100,), "JPEG and WebP have a fixed quality"),
    "moderation": (("auto", "low"), "this server filters nothing"),
}


def read(given: dict[str, Any], settings: Settings, *, edit: bool) -> Call:
    fields = Fields(given, _UNSUPPORTED)
    fields.set("modality", "image", "this route")
    fields.set("text_input", fields.take("prompt"), "prompt")
    fields.take_sources("image")
    call = fields.finish(settings)
    if edit and not call.sources:
        raise invalid("image", "image is required: send the picture to edit")
    return call


def reply(call: Call, results: list[Result]) -> dict[str, Any]:
    data = [
        {
            "b64_json": base64.b64encode(result.image_bytes).decode(),
            **ThoughtSplitter(call.request).add(result.text, final=True),
            **extras(call, result),
        }
        for result in results
    ]
    return {
        "created": int(time.time()),
        "data": data,
        "output_format": call.request.output_format,
        "size": "{width}x{height}".format_map(results[0].info["request"]),
        "info": results[0].info,
    }
