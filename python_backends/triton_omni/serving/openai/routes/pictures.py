"""`/v1/images/generations` and `/v1/images/edits`."""

import base64
import time
from collections.abc import AsyncIterator
from typing import Any

from triton_omni.api.result import Result
from triton_omni.serving.openai.backend import Events, all_results
from triton_omni.serving.openai.routes.replies import extras
from triton_omni.serving.openai.wire.errors import invalid
from triton_omni.serving.openai.wire.fields import OPAQUE, Call, Fields, Unsupported
from triton_omni.serving.openai.wire.thoughts import ThoughtSplitter
from triton_omni.serving.openai.wire.vllm_fields import take_vllm_fields
from triton_omni.settings import Settings

_UNSUPPORTED: Unsupported = {
    "response_format": (("b64_json",), "the server stores no pictures, so it can only be b64_json"),
    "background": OPAQUE,
}


def read(given: dict[str, Any], settings: Settings, *, edit: bool) -> Call:
    fields = Fields(given, settings)
    fields.refuse(_UNSUPPORTED)
    fields.ignore("moderation")
    take_vllm_fields(fields)
    fields.set("modality", "image", "this route")
    fields.rename("prompt", "text_input")
    fields.rename("partial_images", "previews")
    fields.take_sources("image")
    fields.take_sources("url")
    call = fields.finish()
    if edit and not fields.sources:
        raise invalid("image", "image is required: send the picture to edit")
    return call


async def reply(call: Call, events: Events) -> dict[str, Any]:
    results = await all_results(events)
    return {
        "created": int(time.time()),
        "data": [_picture(call, result) for result in results],
        "output_format": call.request.output_format,
        "size": "{width}x{height}".format_map(results[0].info["request"]),
        "info": results[0].info,
    }


async def chunks(call: Call, stride: int, events: Events, *, edit: bool) -> AsyncIterator[dict[str, Any]]:
    """`stride` is the side of a patch, in pixels."""
    kind = "image_edit" if edit else "image_generation"
    async for index, event in events:
        if (image := event.image) is None:
            yield {}
            continue
        if isinstance(event, Result):
            chunk = {"type": f"{kind}.completed", **_picture(call, event), "usage": _usage(event, stride)}
        else:
            file = base64.b64encode(event.image_bytes).decode()
            chunk = {"type": f"{kind}.partial_image", "b64_json": file, "partial_image_index": event.index}
        yield {
            **chunk,
            "index": index,
            "created_at": int(time.time()),
            "output_format": call.request.output_format,
            "size": f"{image.width}x{image.height}",
            "background": "opaque",
            "quality": "auto",
        }


def _picture(call: Call, result: Result) -> dict[str, Any]:
    return {
        "b64_json": base64.b64encode(result.image_bytes).decode(),
        **ThoughtSplitter(call.request).add(result.text, final=True),
        **extras(call, result, logprobs=True),
    }


def _usage(result: Result, stride: int) -> dict[str, Any]:
    usage, spans, drawn = result.info["usage"], result.info["spans"], result.info["drawn"]
    patches = drawn["width"] * drawn["height"] // stride**2
    given, made = usage["prompt_tokens"], usage["completion_tokens"] + patches
    in_images = sum(span["tokens"] for span in spans if span["stage"] == "dit" and "gen" in span["branches"])
    return {
        "input_tokens": given,
        "input_tokens_details": {"image_tokens": in_images, "text_tokens": given - in_images},
        "output_tokens": made,
        "total_tokens": given + made,
    }
