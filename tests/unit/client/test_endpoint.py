"""URLs, CA files and headers as people give them. Nothing here connects."""

import codecs
import ssl

import pytest
from click.testing import CliRunner

from tests.support.certificates import Authority
from triton_omni import Client, SetupError
from triton_omni.cli.generate import generate
from triton_omni.client.endpoint import Endpoint, read_endpoint

URL = "https://127.0.0.1:8443"


@pytest.mark.parametrize(
    ("url", "endpoint"),
    [
        ("host:8001", Endpoint("host:8001")),
        (" grpc://[::1]:8001/\n", Endpoint("[::1]:8001", "grpc")),
        ("http://host:8000/bagel", Endpoint("host:8000", "http", "/bagel")),
        ("HTTPS://host/a/b/", Endpoint("host:443", "http", "/a/b", True)),
        ("grpcs://[::1]", Endpoint("[::1]:443", "grpc", "", True)),
        ("grpcs://host:8001", Endpoint("host:8001", "grpc", "", True)),
    ],
)
def test_urls(url, endpoint):
    assert read_endpoint(url, None, None) == endpoint


@pytest.mark.parametrize(
    "url", ["", "a", "a:0", "a:65536", "a:1/b", "ftp://a:1", "grpcs://a/b", "https://a/b c", "https://a..b"]
)
def test_other_urls_are_refused(url):
    with pytest.raises(SetupError, match="must be HOST:PORT, https://"):
        Client(url)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"url": "https://me:hunter2@host"}, "no user, password or query"),
        ({"url": "https://host?key=hunter2"}, "no user, password or query"),
        ({"url": "host:8001", "ca_file": "ca.pem"}, "must begin with https:// or grpcs://"),
        ({"headers": ["Key: hunter2"]}, "a mapping"),
        ({"headers": {"Bearer hunter2": "x"}}, "a header's name"),
        ({"headers": {"Key": "hunter2\r\nOther: x"}}, "one line of printable ASCII"),
        ({"headers": {"Key": "hunter2\xe9"}}, "one line of printable ASCII"),
        ({"headers": {"Key": None}}, "one line of printable ASCII"),
        ({"headers": {"Content-Length": "1"}}, "belongs to the protocol"),
    ],
)
def test_a_mistake_is_named_without_the_secret(options, text):
    with pytest.raises(SetupError, match=text) as error:
        Client(**{"url": URL, **options})
    assert "hunter2" not in str(error.value)


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority")).file.read_bytes()


def authorities(tmp_path, content):
    (tmp_path / "ca.pem").write_bytes(content)
    return read_endpoint(URL, tmp_path / "ca.pem", None).authorities


def test_a_ca_file_may_come_from_windows_a_yaml_file_or_a_bundle(tmp_path, pem):
    for content in (
        codecs.BOM_UTF8 + pem.replace(b"\n", b"\r\n"),
        b"  " + pem.replace(b"\n", b"\n  "),
        "# Főtanúsítvány\n".encode() + pem.strip(),
    ):
        assert authorities(tmp_path, content) == pem.decode()
    assert authorities(tmp_path, pem.strip() + pem) == pem.decode() * 2


def test_a_ca_file_that_cannot_serve_is_named(tmp_path, pem):
    lines = pem.splitlines(keepends=True)
    for content, text in [
        (b"", "no certificate in PEM"),
        (ssl.PEM_cert_to_DER_cert(pem.decode()), "converts a binary one"),
        (b"".join(lines[:2] + lines[3:]), "damaged"),
        (pem + pem[:200], "damaged"),
        (bytes(17 << 20), "more than 16 MiB"),
    ]:
        with pytest.raises(SetupError, match=text):
            authorities(tmp_path, content)
    with pytest.raises(SetupError, match=r"cannot read the CA file .*: No such file"):
        Client(URL, ca_file=tmp_path / "missing.pem")


@pytest.mark.parametrize(
    ("flags", "variable", "text"),
    [
        (["--header", "Key: hunter2"], "", "--header needs --url"),
        (["--ca-file", "ca.pem"], "", "--ca-file needs --url"),
        (["--url", URL, "--header", "Key=hunter2"], "", "--header must be `Name: value`"),
        (["--url", URL, "--header", "Key: "], "", "--header must be `Name: value`"),
        (["--url", URL], "hunter2", "each line of TRITON_OMNI_HEADERS must be"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, variable, text):
    done = CliRunner().invoke(generate, ["a cat", *flags], env={"TRITON_OMNI_HEADERS": variable})
    assert text in (shown := f"{done.output}{done.exception}")
    assert "hunter2" not in shown
