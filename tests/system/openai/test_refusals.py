"""What cannot be honoured is refused by name, in OpenAI's shape."""

import http.client
import json
from contextlib import closing

import openai
import pytest

from tests.support.server import wait_until
from tests.system.openai.support import KEY, PICTURES, QUICK, picture_part, routes_alone, text_part
from triton_omni.runtime.metrics import BufferedMetrics

# Nothing listens there, and nothing is fetched.
REMOTE = {"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/cat.png"}}
USER = {"role": "user", "content": "hi"}


def refusal(call, *arguments, **options):
    with pytest.raises(openai.BadRequestError) as caught:
        call(*arguments, **options)
    assert caught.value.type == "invalid_request_error"
    return caught.value.param, caught.value.body["message"]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"response_format": "url"}, "response_format", "b64_json"),
        ({"background": "transparent"}, "background", "not supported"),
        ({"stream": "maybe"}, "stream", "true or false"),
        ({"stream": True, "partial_images": 4}, "partial_images", "less than or equal to 3"),
        ({"guidance_scal": 7.5}, "guidance_scal", "cfg_text_scale"),
        ({"negative_promt": "x"}, "negative_promt", "did you mean negative_prompt?"),
        ({"size": "big"}, "size", "WIDTHxHEIGHT"),
        ({"size": "5000x64"}, "size", "from 16 to 4096"),
        ({"size": "64x8"}, "size", "from 16 to 4096"),
        ({"size": "64x64", "width": 32}, "width", "contradicts size"),
        ({"width": 2**40}, "width", "less than or equal to 4096"),
        ({"n": 0}, "n", "from 1"),
        ({"n": 4}, "n", "max_image_requests, 3"),
        ({"n": 2, "seed": 2**63 - 1}, "seed", "2**63"),
        ({"output_format": "gif"}, "output_format", "'webp'"),
        ({"modality": "text"}, "modality", "this route"),
        ({"prompt": None}, "prompt", "required"),
        ({"prompt": "x" * 20_001}, "prompt", "max_text_bytes"),
        ({"extra_params": {"seed": 1}, "seed": 2}, "extra_params", "'seed'"),
    ],
)
def test_generations(server, fields, param, words):
    named, message = refusal(server.sdk.images.generate, prompt="a cat", extra_body=fields)
    assert named == param
    assert param in message
    assert words in message


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"mask": b"no picture"}, "mask", "PNG"),
        ({"image": b"no picture"}, "image", "PNG, JPEG or WebP"),
        ({"image": [PICTURES[0], PICTURES[0][:200]]}, "image[1]", "damaged"),
        ({"image": PICTURES[0] + bytes(100_000)}, "image", "max_image_bytes"),
        ({"image": PICTURES * 2}, "images", "max_images"),
        ({"image": []}, "image", "required"),
        ({"extra_body": {"messages": [USER]}}, "messages", "one JSON string"),
    ],
)
def test_edits(server, fields, param, words):
    named, message = refusal(server.sdk.images.edit, **{"prompt": "bluer", "image": PICTURES[0], **fields})
    assert named == param
    assert words in message


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"tool_choice": "required"}, "tool_choice", "not supported"),
        ({"response_format": {"type": "yaml"}}, "response_format", "json_object"),
        ({"presence_penalty": 2.5}, "presence_penalty", "less than or equal to 2"),
        ({"modalities": ["audio"]}, "modalities", "text, image"),
        ({"content": [text_part("see"), REMOTE]}, "messages[0].content[1]", "fetches no URL"),
        ({"earlier": [{"role": "user", "content": [REMOTE]}]}, "messages[0].content[0]", "fetches no URL"),
        ({"content": [{"type": "input_audio"}]}, "messages", "input_audio"),
        ({"content": [picture_part(b"text")]}, "messages[0].content[0]", "PNG"),
        ({"messages": []}, "messages", "at least one"),
        ({"max_tokens": 3, "max_completion_tokens": 4}, "max_tokens", "contradicts"),
        # Only the planner can refuse this, after the request has reached Triton.
        (
            {"earlier": [{"role": "user", "content": "é" * 3000}], "stream": True},
            "messages",
            "context length",
        ),
    ],
)
def test_chat(server, fields, param, words):
    named, message = refusal(server.chat, **{"content": "hi", **fields})
    assert named == param
    assert words in message


@pytest.mark.parametrize(
    ("path", "body", "headers", "status"),
    [
        ("/v1/embeddings", {}, {}, 404),
        ("/playground/%2e%2e/app.py", None, {}, 404),
        ("/v1/chat/completions", None, {}, 405),
        ("/v1/chat/completions", {"model": "gpt-4o", "messages": [USER]}, {}, 404),
        ("/v1/chat/completions", b"{", {}, 400),
        ("/v1/chat/completions", b"[]", {}, 400),
        ("/v1/chat/completions", b'{"messages": "\xff"}', {}, 400),
        ("/v1/images/generations", b'{"prompt": "\\ud800"}', {}, 400),
        ("/v1/chat/completions", b"[" * 50_000, {}, 400),
        ("/v1/chat/completions", b'{"metadata": [' + b"[]," * 100_000 + b"0]}", {}, 413),
        ("/v1/images/edits", b"junk", {"Content-Type": "multipart/form-data; boundary=x"}, 400),
    ],
    ids=lambda value: str(value)[:30],
)
def test_every_error_has_openais_shape(server, path, body, headers, status):
    response, answer = server.call(path, body, **headers)
    assert response.status == status
    assert json.loads(answer)["error"].keys() == {"message", "type", "param", "code"}
    assert "Traceback" not in server.log


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_over_the_limit_is_refused_before_its_end(server, chunked):
    framing = {"Transfer-Encoding": "chunked"} if chunked else {"Content-Length": 10**10}
    with server.connect() as connection:
        connection.putrequest("POST", "/v1/chat/completions")
        for name, value in server.headers(**framing).items():
            connection.putheader(name, value)
        connection.endheaders(b"%x\r\n%b\r\n" % (10**6, b" " * 10**6) if chunked else b"{")
        response = connection.getresponse()
        assert response.status == 413
        assert "max_image_bytes" in json.load(response)["error"]["message"]


def test_the_sdk_hears_why_its_upload_was_too_large(server):
    with pytest.raises(openai.APIStatusError) as caught:
        server.sdk.images.edit(image=bytes(20_000_000), prompt="bluer")
    assert caught.value.code == "request_too_large"


@pytest.mark.parametrize("key", ["wrong", KEY[:-1], KEY + "x"])
def test_every_route_needs_the_key(server, key):
    sdk = server.new_sdk(api_key=key)
    for call in (
        sdk.models.list,
        lambda: sdk.images.generate(prompt="a cat"),
        lambda: sdk.responses.create(model="bagel", input="hi"),
        lambda: sdk.images.edit(prompt="bluer", image=PICTURES[0]),
        lambda: sdk.chat.completions.create(model="bagel", messages=[USER]),
    ):
        with pytest.raises(openai.AuthenticationError) as caught:
            call()
        assert key not in caught.value.body["message"].replace("missing or wrong", "")


def test_the_key_stays_in_the_launcher(server):
    configs = list(server.run_folder.glob("models/*/config.pbtxt"))
    assert configs
    places = [
        server.log,
        *(path.read_text() for path in configs),
        *server.stub("bagel_ar").environ().values(),
    ]
    assert not [text for text in places if KEY[:7] in text]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://elsewhere.example"}, 403),
        ({"Origin": "http://127.0.0.1:1", "Sec-Fetch-Site": "same-site"}, 403),
        ({"Origin": "null"}, 403),
        (
            {"Origin": "http://rebound.example", "Host": "rebound.example", "Sec-Fetch-Site": "same-origin"},
            403,
        ),
        ({"Origin": "http://localhost:8080", "Host": "localhost:8080"}, 200),
        ({"Host": "[::1]:8080"}, 200),
    ],
)
def test_pages_of_other_sites_cannot_use_a_server_without_a_key(keyless_server, headers, status):
    body = {"prompt": "a cat", "size": "16x16", **QUICK}
    response, _ = keyless_server.call("/v1/images/generations", body, **headers)
    assert response.status == status
    assert response.getheader("Access-Control-Allow-Origin") is None


def test_with_a_key_a_proxy_may_use_any_name(server):
    assert server.call("/v1/models", Host="bagel.example")[0].status == 200


def wait_for_earlier_counts(server):
    """The routes log a refusal at once, but their counts reach Triton later."""
    wait_until(lambda: server.ended("invalid_argument") == server.log.count(": invalid_argument: "))


def test_each_refusal_is_counted_and_logged_once(server):
    wait_for_earlier_counts(server)
    before = server.ended("invalid_argument")
    server.call("/v1/chat/completions", b"{")
    server.call("/v1/images/generations", {"prompt": "a cat", "line\nbreak": 1})
    server.call("/v1/images/generations", {"prompt": "a cat"}, Authorization="Bearer wrong")
    server.call("/v1/images/generations", {"prompt": "a cat", "lora": "none"})  # by the coordinator
    server.call("/v1/models/other")  # asks for no work
    server.call("/v1/chat/completions", {"messages": [USER], "modality": "last"})
    wait_until(lambda: server.ended("invalid_argument") >= before + 5)
    assert server.ended("invalid_argument") == before + 5
    assert " to '/v1/chat/completions': invalid_argument: " in server.log
    assert "\nbreak" not in server.log


def test_a_refused_chat_is_counted_under_the_modality_that_it_asked_for(server):
    def counts():
        metrics, name = server.metrics(), 'requests_total{{modality="{}",outcome="invalid_argument"}}'
        return [metrics[name.format(modality)] for modality in ("image", "text")]

    wait_for_earlier_counts(server)
    images, texts = counts()
    for fields in ({"modalities": ["image"]}, {"model": "bagel-image"}, {}):
        server.call("/v1/chat/completions", {"messages": [USER], "audio": {}, **fields})
    server.call("/v1/responses", {"input": 7, "tools": [{"type": "image_generation"}]})
    wait_until(lambda: sum(counts()) >= images + texts + 4)
    assert counts() == [images + 3, texts + 1]


def test_a_chat_that_comes_before_triton_is_ready_is_counted_so_too():
    metrics = BufferedMetrics()
    with routes_alone(metrics) as (port, ready):
        ready.clear()
        for model in ("bagel-image", "bagel-image", "bagel"):
            with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
                body = json.dumps({"model": model, "messages": [USER]})
                connection.request("POST", "/v1/chat/completions", body)
                assert "is starting" in json.load(connection.getresponse())["error"]["message"]
    ended = [(labels, count) for name, labels, count in metrics.take() if name == "REQUESTS_TOTAL"]
    counts = {(labels["modality"], labels["outcome"]): count for labels, count in ended}
    assert counts == {("image", "overloaded"): 2, ("text", "overloaded"): 1}
