"""`Client` and the commands, over TLS and through a proxy."""

import io
import pickle

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from tests.support.certificates import GRPC_TOKEN, Authority
from tests.support.gateway import TOKEN, Gateway
from tests.support.server import run_command
from tests.support.workload import CHAT, THINKING_EDIT
from triton_omni import Client, InvalidArgument
from triton_omni.cli.batch.command import batch
from triton_omni.cli.generate import generate
from triton_omni.cli.server import health


@pytest.fixture(scope="module")
def gateway(server, authority):
    with Gateway(server.http, *authority.issue("gateway", "127.0.0.1")) as gateway:
        yield gateway


@pytest.fixture(params=["https", "grpcs"])
def protected(request, gateway, tls_server):
    """A URL with TLS, and the headers without which it refuses."""
    if request.param == "https":
        return f"{gateway.url}/bagel/", TOKEN
    return f"grpcs://{tls_server.grpc}", GRPC_TOKEN


def test_a_client_gets_what_it_gets_without_tls(protected, authority, server):
    url, headers = protected
    client, events = Client(url, ca_file=authority.file, headers=headers), []
    client.check_health()
    result = pickle.loads(pickle.dumps(client)).generate(**THINKING_EDIT, on_update=events.append)
    assert result.image_bytes == server.client.generate(**THINKING_EDIT).image_bytes
    assert [update.step for update in events if update.event == "step"] == [1, 2]
    with pytest.raises(InvalidArgument, match="kv_transfer_token"):
        client.generate("a cat", kv_transfer_token="a b")


def test_the_commands_take_a_ca_file_and_headers(protected, authority, server, tmp_path):
    url, ((name, value),) = protected[0], protected[1].items()
    flags, text = ["--url", url, "--ca-file", str(authority.file)], ["--modality=text", "--max-tokens=4"]
    expected = server.client.generate("hello", modality="text", max_tokens=4).text

    def run(command, *arguments, variable, **options):
        runner = CliRunner(env={"TRITON_OMNI_HEADERS": variable}, catch_exceptions=False)
        assert runner.invoke(command, [*flags, *map(str, arguments)], **options).exit_code == 0

    run(health, "--header", f"{name}: {value}", variable=f"{name.upper()}: overridden")
    run(generate, "hello", *text, "-o", tmp_path / "answer", variable=f"X-Team: a\r\n\n{name}:{value}\n")
    run(batch, "-", *text, "--out", tmp_path / "all", variable=f"{name}: {value}", input="hello\n")
    saved = [tmp_path / "answer", *(tmp_path / "all").glob("*.txt")]
    assert [file.read_bytes().decode() for file in saved] == [expected] * 2


def test_a_refusal_is_named_even_before_a_large_upload_ends(protected, authority):
    noise, file = np.random.default_rng(0).integers(256, size=(1200, 1200, 3), dtype=np.uint8), io.BytesIO()
    Image.fromarray(noise).save(file, "BMP")
    client = Client(protected[0], ca_file=authority.file)
    for call in (client.check_health, lambda: client.generate("a cat", file.getvalue())):
        with pytest.raises(ConnectionError, match=r"401 Unauthorized|restricted, expecting header"):
            call()


def test_a_certificate_of_another_authority_or_host_is_refused(protected, authority, tmp_path):
    url, headers = protected
    for ca_file in (None, Authority(tmp_path).file):
        with pytest.raises(ConnectionError, match=r"(?i)certificate.verify.failed.*CA file"):
            Client(url, ca_file=ca_file, headers=headers).check_health()
    with pytest.raises(ConnectionError, match=r"(?i)hostname"):
        Client(url.replace("127.0.0.1", "localhost"), ca_file=authority.file, headers=headers).check_health()


def test_a_failed_handshake_is_one_line(tls_server):
    done = run_command("health", "--url", f"grpcs://{tls_server.grpc}")
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1), done.stderr


def test_the_wrong_scheme_is_named(server, tls_server, authority):
    for url, ca_file, advice in [
        (tls_server.grpc, None, "grpcs://"),
        (f"https://{tls_server.grpc}", authority.file, "grpcs://"),
        (f"https://{server.http}", authority.file, "no TLS"),
        (f"grpcs://{server.grpc}", authority.file, "no TLS"),
        (tls_server.url, authority.file, "404 Not Found"),
    ]:
        with pytest.raises(ConnectionError, match=advice):
            Client(url, ca_file=ca_file).check_health()


@pytest.mark.parametrize(
    ("status", "body", "text"),
    [
        (200, b"<h1>Sign in</h1>", "not a triton-omni server"),
        (200, b"{}", "not a triton-omni server"),
        (307, b"", "307 Temporary Redirect"),
        (502, b"<h1>\x1b[31mBad\nGateway</h1>", "502 Bad Gateway"),
        (503, b"42", "503 Service Unavailable"),
    ],
)
def test_a_proxys_own_page_is_no_answer(gateway, authority, status, body, text):
    gateway.pages["page"] = status, [body]
    client = Client(f"{gateway.url}/page", ca_file=authority.file, headers=TOKEN)
    for call in (client.check_health, lambda: client.generate(**CHAT)):
        with pytest.raises(ConnectionError, match=text) as error:
            call()
        assert str(error.value).isprintable()


@pytest.mark.parametrize("port", ["http", "grpc"])
def test_a_clients_headers_carry_its_trace(server, collector, port):
    def call(headers):
        Client(getattr(server, port), headers={**headers, "Host": "bagel.example"}).generate(**CHAT)

    assert "ar decode" in [span.name for span in collector.trace(call)[1]]
