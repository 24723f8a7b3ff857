import base64
import contextlib
import http.client
import json
import socket
import threading
from functools import partial

import openai

from tests.support import small
from tests.support.server import Server, free_ports, wait_until
from triton_omni.runtime.metrics import BufferedMetrics
from triton_omni.serving.openai.server import serve_routes
from triton_omni.settings import Settings

KEY = "sk-7f3a'\"<b>$x"
HUB_ID, ORIGIN = "ByteDance-Seed/BAGEL-7B-MoT", "https://chat.example"
PICTURES = [small.as_file(small.noise_image(1)), small.as_file(small.noise_image(2, (40, 64)), "JPEG")]
QUICK = {"num_inference_steps": 3, "seed": 7}
# Long enough that only a cancellation or a deadline ends them within a test.
ENDLESS_DRAWING = {"num_inference_steps": 1_000_000}
FLAGS = (
    "--dtype",
    "float32",
    "--max-steps",
    ENDLESS_DRAWING["num_inference_steps"],
    "--timeout-ms",
    2**31 - 1,
)


class OpenAIServer(Server):
    def __init__(self, *flags, key=None, tls=None, **options):
        """`tls` is the context of a client, if the port speaks HTTPS."""
        self.key, self._tls = key, tls
        (self.openai_port,) = free_ports(1)
        super().__init__(f"--openai-port={self.openai_port}", *flags, **options)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.openai_port}"
        self.sdk = self.new_sdk()

    def new_sdk(self, **options):
        defaults = {"api_key": self.key or "unused", "max_retries": 0, "timeout": 120}
        direct = openai.DefaultHttpxClient(trust_env=False, verify=self._tls or True)
        return openai.OpenAI(base_url=f"{self.url}/v1", http_client=direct, **defaults | options)

    def connect(self):
        kind = http.client.HTTPConnection
        if self._tls:
            kind = partial(http.client.HTTPSConnection, context=self._tls)
        return contextlib.closing(kind("127.0.0.1", self.openai_port, timeout=60))

    def headers(self, **more):
        return {**({"Authorization": f"Bearer {self.key}"} if self.key else {}), **more}

    def call(self, path, body=None, **headers):
        """Return the response and its body, with no SDK in between."""
        data = json.dumps(body).encode() if isinstance(body, dict | list) else body
        with self.connect() as connection:
            connection.request("GET" if body is None else "POST", path, data, self.headers(**headers))
            response = connection.getresponse()
            return response, response.read()

    def chat(self, content, earlier=(), stream=False, **extra):
        messages = [*earlier, {"role": "user", "content": content}]
        return self.sdk.chat.completions.create(
            model="bagel", messages=messages, stream=stream, extra_body=extra
        )

    def ended(self, outcome):
        """How many requests have ended that way."""
        series = self.metrics().items()
        return sum(value for name, value in series if name.startswith("requests_total") and outcome in name)

    def wait_for_requests(self, count):
        wait_until(lambda: self.metrics()["requests_in_flight"] == count, what=f"{count} requests in flight")

    @contextlib.contextmanager
    def busy_drawing(self, count=1):
        with self.connect() as connection:
            body = json.dumps({"prompt": "a cat", "n": count, **ENDLESS_DRAWING})
            connection.request("POST", "/v1/images/generations", body, self.headers())
            self.wait_for_requests(count)
            yield


@contextlib.contextmanager
def routes_alone(metrics=None, **settings):
    """Yield their port and `ready`. Triton's port is ours too, and refuses connections."""
    ready = threading.Event()
    ready.set()
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as no_triton:
        no_triton.bind(("127.0.0.1", 0))
        settings = Settings(grpc_port=no_triton.getsockname()[1], **settings)
        with serve_routes(settings, listener, ready, threading.Event(), metrics or BufferedMetrics()):
            yield listener.getsockname()[1], ready


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def picture_part(file):
    return {"type": "image_url", "image_url": {"url": data_url(file)}}


def text_part(text):
    return {"type": "text", "text": text}


def file_in(content):
    (part,) = content
    return base64.b64decode(part["image_url"]["url"].partition(",")[2])


def files_in(response):
    return [base64.b64decode(item.b64_json) for item in response.data]
