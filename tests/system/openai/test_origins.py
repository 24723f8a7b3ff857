"""Which sites may call: with `--allowed-origin`, with a key, and behind a proxy."""

import contextlib
import functools
import http.client
import http.server
import json
import threading

import pytest

from tests.system.openai.support import ORIGIN, QUICK, routes_alone
from triton_omni.api.errors import SetupError

ALLOW = "Access-Control-Allow-Origin"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
FETCH = """async ([url, key, body]) => {
    const headers = {Authorization: `Bearer ${key}`, "Content-Type": "application/json", "X-Sdk": "x"};
    const response = await fetch(url, {method: body ? "POST" : "GET", headers, body}).catch(() => null);
    return response && [response.status, response.headers.get("Retry-After"), await response.json()];
}"""


def ask(port, method, **headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(method, "/v1/models", headers=headers)
        response = connection.getresponse()
        return response.status, response.getheader(ALLOW), response.read()


def test_a_browser_lets_only_the_allowed_page_read_answers_and_errors(browser, tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with contextlib.ExitStack() as running:
        sites = []
        for _ in range(2):
            site = running.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
            threading.Thread(target=site.serve_forever, daemon=True).start()
            running.callback(site.shutdown)
            sites.append(f"http://127.0.0.1:{site.server_port}/")
        port, ready = running.enter_context(routes_alone(allowed_origin=sites[0], api_key="k"))
        page = running.enter_context(browser.new_context()).new_page()

        def fetch(path, key="k", body=None):
            return page.evaluate(FETCH, [f"http://127.0.0.1:{port}/v1/{path}", key, body])

        page.goto(sites[1])
        assert fetch("models") is None
        page.goto(sites[0])
        assert fetch("models")[2]["data"][0]["id"] == "bagel"
        assert fetch("models", key="wrong")[2]["error"]["code"] == "invalid_api_key"
        assert fetch("chat/completions", body="{}")[2]["error"]["param"] == "messages"
        ready.clear()
        assert fetch("models")[:2] == [503, "2"]


def test_an_allowed_page_may_stream(keyless_server):
    body = {
        "model": "bagel-image",
        "messages": [{"role": "user", "content": "a cat"}],
        "stream": True,
        "size": "32x32",
        **QUICK,
    }
    response, events = keyless_server.call("/v1/chat/completions", body, Origin=ORIGIN)
    assert (response.status, response.getheader(ALLOW), response.getheader("Vary")) == (200, ORIGIN, "Origin")
    assert b"![image](data:" in events


@pytest.mark.parametrize("origin", [f"{ORIGIN}.example", f"{ORIGIN}:8443", "http://chat.example", "null"])
@pytest.mark.parametrize(("method", "headers"), [("GET", {}), ("OPTIONS", PREFLIGHT)])
def test_a_similar_origin_is_refused(keyless_server, origin, method, headers):
    status, allowed, body = ask(keyless_server.openai_port, method, Origin=origin, **headers)
    assert (status, allowed, json.loads(body)["error"]["code"]) == (403, None, "forbidden_origin")


def test_an_allowed_origin_does_not_lift_the_guard_on_the_host(keyless_server):
    status, _, body = ask(keyless_server.openai_port, "GET", Origin=ORIGIN, Host="rebound.example")
    assert (status, json.loads(body)["error"]["code"]) == (403, "forbidden_host")


def test_behind_a_proxy_the_key_alone_decides():
    with routes_alone(api_key="k", allowed_origin=ORIGIN) as (port, _):
        # What nginx sends with `proxy_set_header Host $host`, and what it sends by default.
        for host in "box.example", f"127.0.0.1:{port}":
            proxied = {"Host": host, "Origin": "http://box.example:8443"}
            assert ask(port, "GET", **proxied, Authorization="Bearer k")[:2] == (200, None)
            assert ask(port, "GET", **proxied, Authorization="Bearer wrong")[:2] == (401, None)
            assert ask(port, "GET", **proxied)[:2] == (401, None)
            assert ask(port, "OPTIONS", **proxied, **PREFLIGHT)[:2] == (401, None)


def test_behind_a_proxy_a_server_without_a_key_asks_for_one():
    with routes_alone() as (port, _):
        for host, code in ("box.example", "forbidden_origin"), ("box.example:8443", "forbidden_host"):
            status, _, body = ask(port, "GET", Host=host, Origin="http://box.example:8443")
            error = json.loads(body)["error"]
            assert (status, error["code"]) == (403, code)
            assert "proxy" in error["message"]
            assert "set --api-key" in error["message"]


def test_origins_may_be_typed_as_people_copy_them():
    typed = {
        "HTTPS://Chat.Example:443/": ORIGIN,
        "http://[::1]:3000": "http://[::1]:3000",
        "chrome-extension://abcdef": "chrome-extension://abcdef",
    }
    with routes_alone(allowed_origin=list(typed)) as (port, _):
        for origin in typed.values():
            assert ask(port, "OPTIONS", Origin=origin, **PREFLIGHT)[:2] == (200, origin)


@pytest.mark.parametrize("typed", ["*", "null", "localhost:3000", "https://*.example", f"{ORIGIN}/chat"])
def test_what_is_no_origin_stops_the_start(typed):
    with (
        pytest.raises(SetupError, match=r"allowed_origin is .*SCHEME://HOST"),
        routes_alone(allowed_origin=typed),
    ):
        pass
