"""Pictures given as URLs. Every host here is a server of the test's own, on loopback."""

import base64
import gzip
import itertools
import logging
import re
import socket
import threading
import time
import traceback
import tracemalloc
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from tests.support import small
from tests.support.certificates import Authority
from tests.support.image_forms import RGB, with_alpha
from tests.support.picture_host import PictureHost, answer
from tests.support.server import wait_until
from triton_omni import InvalidArgument
from triton_omni.api.conversation import ImagePart, MaskPart
from triton_omni.api.images.sources import read_sources
from triton_omni.coordinator import image_fetcher
from triton_omni.coordinator.source_images import SourceImages
from triton_omni.settings import parse_settings

NO_DEADLINE = SimpleNamespace(check=lambda _: None)
PICTURE, OTHER = small.as_file(RGB.copy()), small.as_file(RGB.rotate(180))
SECRET = "sesame"


@pytest.fixture
def host(request, tmp_path, monkeypatch):
    certificate = None
    if getattr(request, "param", "") == "https":
        certificate = (authority := Authority(tmp_path)).issue("host", "127.0.0.1")
        monkeypatch.setenv("SSL_CERT_FILE", str(authority.file))
    with PictureHost(certificate) as host:
        yield host


@pytest.fixture
def unlisted():
    with PictureHost() as host:
        host.offer(answer(PICTURE))
        yield host
        assert not host.connections


@pytest.fixture
def fetch(host):
    def fetch(*sources, mask=None, **settings):
        decoder = SimpleNamespace(settings=parse_settings({"allowed_image_host": host.address, **settings}))
        parts = [ImagePart(f"images[{index}]", data) for index, data in enumerate(read_sources(sources))]
        parts += [MaskPart("mask", mask.encode())] if mask else []
        return [file.data for file in SourceImages(parts, (), decoder, NO_DEADLINE)._files]

    return fetch


@pytest.fixture
def refusal(fetch, caplog):
    def refusal(*sources, **settings):
        with caplog.at_level(logging.DEBUG), pytest.raises(InvalidArgument) as caught:
            fetch(*sources, **settings)
        assert SECRET not in "".join(traceback.format_exception(caught.value)) + caplog.text
        return caught.value.detail

    return refusal


def redirect(location, **headers):
    return answer(status=302, location=location, **headers)


def drip(start, piece=b"a"):
    def pieces():
        yield start
        for _ in range(3000):
            time.sleep(0.01)
            yield piece

    return pieces


def test_urls_and_files_keep_their_order_and_a_repeated_url_is_fetched_once(host, fetch):
    one, other = host.offer(answer(PICTURE)), host.offer(answer(OTHER))
    sources = one, OTHER, f" {other.replace('http', 'HTTP')}#part\n", one
    assert fetch(*sources) == [PICTURE, OTHER, OTHER, PICTURE]
    assert sorted(path for path, _ in host.requests) == ["/0.png", "/1.png"]


def test_all_urls_and_the_masks_are_fetched_at_once(host, fetch):
    everyone = threading.Barrier(4, timeout=20)

    def together():
        everyone.wait()
        yield answer(PICTURE)

    *urls, mask = (host.offer(together) for _ in range(4))
    assert fetch(*urls, mask=mask) == [PICTURE] * 3


@pytest.mark.parametrize(
    ("typed", "sent"),
    [
        ("/a%2Fb/%7e/../c?key=a%2Fb%3a+c&d=%7E", "/a%2Fb/%7e/../c?key=a%2Fb%3a+c&d=%7E"),
        ("/my caf\u00e9.png?a\r\nCookie: b", "/my%20caf%C3%A9.png?a%0D%0ACookie:%20b"),
        ("?a", "/?a"),
        ("//a@b/c", "//a@b/c"),
    ],
)
def test_a_path_is_sent_as_it_was_signed(host, fetch, typed, sent, monkeypatch):
    lines, parse = [], host.RequestHandlerClass.parse_request
    monkeypatch.setattr(
        host.RequestHandlerClass,
        "parse_request",
        lambda self: lines.append(self.raw_requestline) or parse(self),
    )
    with pytest.raises(InvalidArgument, match="the status is 404"):
        fetch(host.url + typed)
    assert lines == [f"GET {sent} HTTP/1.1\r\n".encode()]


def test_without_a_list_the_refusal_names_the_flag(unlisted, refusal):
    message = refusal(f"{unlisted.url}/0.png?{SECRET}", allowed_image_host=())
    assert message.startswith("images[0] is a URL: the server fetches no URL unless --allowed-image-host")


def test_one_unlisted_host_stops_all_fetching(host, unlisted, refusal):
    message = refusal(host.offer(answer(PICTURE)), f"{unlisted.url}/{SECRET}?{SECRET}")
    assert message == f"images[1] is a URL on '{unlisted.address}', which --allowed-image-host does not list"
    assert not host.connections


@pytest.mark.parametrize("redirected", [False, True])
@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ("http://{other}/0.png?{secret}", "does not list"),
        ("http://{other}/{listed}", "does not list"),
        ("http://{other}#@{listed}/", "does not list"),
        ("http://{other}?@{listed}/", "does not list"),
        ("http://localhost:{port}/0.png", "does not list"),
        ("http://{listed}@{other}/0.png", "user or password"),
        ("http://user:{secret}@{listed}/0.png", "user or password"),
        ("http://{other}\\@{listed}/0.png", "user or password|not valid"),
        ("http://{listed}\\@{other}/0.png", "user or password|not valid"),
        ("http://user:{secret}/@{listed}/0.png", "not valid"),
        ("http://[{listed}/{secret}", "not valid"),
        ("ftp://user:{secret}@{listed}/0.png", "http (nor|and) https"),
        ("ws://{listed}/0.png", "http (nor|and) https"),
    ],
)
def test_a_url_that_only_looks_listed_is_refused(host, unlisted, refusal, form, cause, redirected):
    url = form.format(listed=host.address, other=unlisted.address, port=host.server_port, secret=SECRET)
    message = refusal(host.offer(redirect(url)) if redirected else url)
    assert re.match(rf"images\[0\] is {'a redirect to ' * redirected}a URL .*({cause})", message)
    assert host.connections == redirected


@pytest.mark.parametrize(
    ("entry", "url", "is_allowed"),
    [
        ("cdn.example", "http://CDN.example./a", True),
        ("cdn.example", "https://cdn.example:443/a", True),
        ("cdn.example", "http://cdn.example:443/a", False),
        ("cdn.example", "https://cdn.example:8443/a", False),
        ("cdn.example", "https://a.cdn.example/a", False),
        ("cdn.example", "https://cdn.example.example/a", False),
        ("https://cdn.example", "https://cdn.example/a", True),
        ("https://cdn.example", "http://cdn.example/a", False),
        ("b\u00fccher.example", "https://B\u00dcCHER.example/a", True),
        ("::1", "http://[0::1]/a", True),
        ("[::1]:9000", "http://[::1]:9000/a", True),
        ("[::1]:9000", "http://[::1:9000]/a", False),
    ],
)
def test_what_an_entry_allows(entry, url, is_allowed):
    """Nothing is fetched here."""
    with nullcontext() if is_allowed else pytest.raises(InvalidArgument, match="does not list"):
        assert (
            image_fetcher._allowed(url, "it is", parse_settings({"allowed_image_host": entry})).path == "/a"
        )


def test_redirects_are_followed_between_listed_hosts_up_to_a_limit(host, fetch, refusal):
    with PictureHost() as second:
        listed = {"allowed_image_host": [host.address, second.address]}
        url = host.offer(redirect(second.offer(answer(PICTURE)).removeprefix("http:") + "?a=%2F"))
        for _ in range(4):
            url = host.offer(redirect(url.rpartition("/")[2]))
        assert fetch(url, **listed) == [PICTURE]
        assert second.requests[0][0] == "/0.png?a=%2F"
        assert "more than 5 redirects" in refusal(host.offer(redirect(url)), **listed)


def test_no_proxy_password_or_cookie_is_used(host, unlisted, fetch, monkeypatch, tmp_path):
    (netrc := tmp_path / "netrc").write_text(f"default login user password {SECRET}")
    for name in "no_proxy", "NO_PROXY":
        monkeypatch.delenv(name, raising=False)
    for name, value in {"http_proxy": unlisted.url, "NETRC": str(netrc)}.items():
        monkeypatch.setenv(name, value)
    url = host.offer(redirect(host.offer(answer(PICTURE)).removeprefix(host.url), set_cookie="a=b"))
    by_name = f"localhost:{host.server_port}"  # an address would get no cookie anyway
    assert fetch(url.replace(host.address, by_name), allowed_image_host=by_name) == [PICTURE]
    names = {name for _, headers in host.requests for name in headers}
    assert names == {"Host", "User-Agent", "Accept", "Accept-Encoding", "Connection"}


def test_tls_is_verified(fetch, refusal, monkeypatch, tmp_path):
    authority = Authority(tmp_path)
    with (
        PictureHost(authority.issue("right", "127.0.0.1")) as right,
        PictureHost(authority.issue("wrong", "other.example")) as wrong,
    ):
        listed = {"allowed_image_host": [right.address, wrong.address]}
        url = right.offer(answer(PICTURE))
        assert "certificate is not trusted" in refusal(url, **listed)
        monkeypatch.setenv("SSL_CERT_FILE", str(authority.file))
        assert fetch(url, **listed) == [PICTURE]
        assert "certificate is not trusted" in refusal(wrong.offer(answer(PICTURE)), **listed)
        assert not wrong.requests


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (answer(SECRET.encode(), 403), "could not be fetched: the status is 403"),
        (answer(PICTURE, 206), "the status is 206"),
        (answer(status=302), "the status is 302"),
        (answer(SECRET.encode()), "is the URL of something else: must be a PNG"),
        (answer(), "is the URL of something else"),
        (answer(f"<html>{SECRET}".encode()), "is the URL of an HTML page"),
        (answer(PICTURE)[:-1], "cut short"),
        (answer(SECRET.encode(), content_length=None, transfer_encoding="chunked"), "not HTTP"),
        (answer(SECRET.encode(), content_encoding="gzip"), "not HTTP"),
        (f"{SECRET}\r\n\r\n".encode(), "not HTTP"),
        (b"", "cut short"),
    ],
    ids=itertools.count(),
)
def test_a_bad_answer_is_named_but_not_repeated(host, refusal, given, cause):
    assert cause in refusal(f"{host.offer(given)}?{SECRET}")


def test_a_port_that_does_not_listen_and_a_long_url_are_refused(host, refusal):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert "the connection failed" in refusal(f"http://{address}/{SECRET}", allowed_image_host=address)
    assert "over 8192 characters" in refusal(f"{host.url}/{'a' * 8192}")


@pytest.mark.parametrize(
    "given",
    [
        answer(PICTURE),
        answer(PICTURE, content_length=None),
        answer(gzip.compress(PICTURE + bytes(100_000)), content_encoding="gzip"),
    ],
    ids=["declared", "undeclared", "compressed"],
)
def test_the_size_is_bounded_to_the_byte(host, fetch, refusal, given):
    (file,) = fetch(url := host.offer(given))
    assert file.rstrip(b"\0") == PICTURE
    assert fetch(url, max_image_bytes=len(file)) == [file]
    assert "max_image_bytes" in refusal(url, max_image_bytes=len(file) - 1)


@pytest.mark.parametrize("host", ["http", "https"], indirect=True)
def test_a_huge_answer_is_not_read_or_unpacked(host, refusal):
    assert "is 1000000000 bytes long" in refusal(host.offer(drip(answer(content_length=10**9))))
    endless = host.offer(lambda: itertools.chain([answer(content_length=None)], itertools.repeat(PICTURE)))
    packed = host.offer(answer(gzip.compress(bytes(100 << 20), 1), content_encoding="gzip"))
    tracemalloc.start()
    try:
        for url in endless, packed:
            assert "max_image_bytes" in refusal(url, max_image_bytes="1MB")
        assert tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()
    assert host.hung_up.wait(10)


@pytest.mark.parametrize(
    "start", [b"HTTP/1.1 200 OK\r\nA: ", answer(content_length=None)], ids=["head", "body"]
)
@pytest.mark.parametrize("host", ["http", "https"], indirect=True)
def test_a_host_that_drips_is_given_up_in_time(host, refusal, start):
    began = time.monotonic()
    assert "longer than read_timeout_s, 0.5" in refusal(host.offer(drip(start)), read_timeout_s=0.5)
    assert time.monotonic() - began < 5
    assert host.hung_up.wait(10)


def test_a_slow_lookup_of_a_name_is_not_waited_for(host, refusal, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: released.wait(30) and [])
    began, name = time.monotonic(), f"localhost:{host.server_port}"
    assert "read_timeout_s" in refusal(f"http://{name}/", allowed_image_host=name, read_timeout_s=0.1)
    assert time.monotonic() - began < 5
    released.set()


def test_one_failure_ends_the_other_fetches(host, refusal):
    began, slow = time.monotonic(), host.offer(drip(answer(content_length=None)))
    assert refusal(slow, f"{host.url}/missing").startswith("images[1] is")
    assert time.monotonic() - began < 10


def test_a_request_with_urls_equals_one_with_files_and_stops_fetching_when_it_ends(host, make_rig):
    rig, mask = make_rig(allowed_image_host=host.address), small.as_file(with_alpha(RGB))
    edit = {"text_input": "redder", "modality": "image", "seed": 1, "num_inference_steps": 2}
    url, mask_url = host.offer(answer(PICTURE)), host.offer(answer(mask))
    expected = rig.answer({**edit, "images": [PICTURE], "mask": base64.b64encode(mask).decode()})
    assert rig.answer({**edit, "images": [url.encode()], "mask": mask_url}) == expected
    assert len(host.requests) == 2

    slow = {**edit, "images": [host.offer(drip(answer(content_length=None))).encode()]}
    assert rig.start({**slow, "timeout_ms": 500}).error_text().startswith("timeout: fetching images[0]")
    assert host.hung_up.wait(10)
    host.hung_up.clear()
    started = rig.start(slow)
    wait_until(lambda: len(host.requests) == 4)
    rig.coordinator.abort(started.id)
    assert host.hung_up.wait(10)
    rig.assert_idle()
