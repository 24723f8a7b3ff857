"""Runs in LiteLLM's own environment: calls the server at PORT with KEY, and prints what came back."""

import json
import sys
from pathlib import Path

PORT, KEY = int(sys.argv[1]), sys.argv[2]
elsewhere = []


def stay_on_the_server(event, arguments):
    address = {"socket.connect": arguments[1:2], "socket.getaddrinfo": [arguments[:2]]}.get(event)
    if address and address[0] != ("127.0.0.1", PORT):
        elsewhere.append(str(address))
        raise OSError(f"{address} is not the server")


sys.addaudithook(stay_on_the_server)
import litellm  # noqa: E402

litellm.telemetry = False
server = {"api_base": f"http://127.0.0.1:{PORT}/v1", "api_key": KEY}
quick = {"seed": 7, "num_inference_steps": 3}
cat = {"role": "user", "content": "a cat"}
tools = [{"type": "function", "function": {"name": "now", "parameters": {"type": "object"}}}]


def draw(*messages, **options):
    return litellm.completion("openai/bagel-image", list(messages), **server, **quick, **options)


answer = litellm.completion("openai/bagel", [cat], tools=tools, max_tokens=12, **server)
*_, responded = litellm.responses("a cat", "openai/bagel", max_output_tokens=12, stream=True, **server)
drawn = draw(cat).choices[0].message
streamed = litellm.stream_chunk_builder(list(draw(cat, stream=True))).choices[0].message
continued = draw(cat, drawn, {"role": "user", "content": "bluer"}).choices[0].message
generation = litellm.image_generation("a cat", "openai/bagel", **server, **quick)
with Path("source.png").open("rb") as source:
    edit = litellm.image_edit(source, "bluer", "openai/bagel", **server, **quick)

results = {
    "answer": answer.choices[0].message.content,
    "response": responded.response.output_text,
    "drawn": drawn.images[0]["image_url"]["url"],
    "streamed": [streamed.content, *(image["image_url"]["url"] for image in streamed.images)],
    "continued": continued.images[0]["image_url"]["url"],
    "generation": generation.data[0].b64_json,
    "edit": edit.data[0].b64_json,
    "elsewhere": elsewhere,
}
print(json.dumps(results))
