"""TLS on Triton's gRPC port and on the OpenAI port."""

import datetime
import socket
from contextlib import ExitStack
from http.client import HTTPSConnection

import openai
import pytest
import tritonclient.grpc

from tests.support.certificates import grpc_flags
from tests.support.server import START_S, wait_until
from tests.system.openai.support import FLAGS, QUICK, OpenAIServer, files_in, routes_alone
from triton_omni.api.errors import Overloaded
from triton_omni.jobs.messages import Failure
from triton_omni.rpc.control import Instruction, instruct


def draw(server):
    return files_in(server.sdk.images.generate(prompt="a cat", extra_body=QUICK))


def test_the_routes_answer_over_https_from_a_triton_with_tls(tls_server, server):
    assert draw(tls_server) == draw(server)
    assert [chunk for chunk in tls_server.chat("hello", stream=True, max_tokens=3) if chunk.choices]
    assert tls_server.call("/health")[0].status == 200
    assert f"the playground is at {tls_server.url}/" in tls_server.log


def test_leaving_over_https_stops_the_work(tls_server):
    with tls_server.busy_drawing():
        pass
    tls_server.wait_until_idle()


def test_plain_and_silent_clients_get_nothing_and_hinder_nobody(tls_server):
    with socket.create_connection(("127.0.0.1", tls_server.openai_port)):
        with pytest.raises(openai.APIConnectionError):
            tls_server.sdk.with_options(base_url=tls_server.url.replace("https", "http")).models.list()
        assert tls_server.sdk.models.list().data
    assert "Traceback" not in tls_server.log


def test_an_idle_https_client_does_not_hold_up_the_exit(authority, caplog):
    chain, key = map(str, authority.issue("idle", "127.0.0.1"))
    with ExitStack() as outlasting, routes_alone(ssl_certfile=chain, ssl_keyfile=key) as (port, _):
        connection = HTTPSConnection("127.0.0.1", port, timeout=30, context=authority.client_context())
        outlasting.callback(connection.close)
        connection.request("GET", "/v1/models")
        assert b"bagel" in connection.getresponse().read()
    assert "graceful shutdown exceeded" not in caplog.text


def test_mutual_tls_under_any_name_and_a_certificate_renewed_before_a_restart(small_checkpoint, authority):
    def is_live(**files):
        options = {"ssl": True, "root_certificates": authority.file, **files}
        with tritonclient.grpc.InferenceServerClient(server.grpc, **options) as client:
            return client.is_server_live(client_timeout=10)

    flags = grpc_flags(*authority.issue("renewed", "*.bagel.example"))
    mutual = ("--grpc-use-ssl-mutual=1", f"--grpc-root-cert={authority.file}")
    with OpenAIServer("--model", small_checkpoint, *FLAGS, "--", *flags, *mutual) as server:
        authority.issue("renewed", "127.0.0.1")
        picture = draw(server)
        server.stub("bagel_dit").kill()
        wait_until(lambda: server.log.count("routes are ready") == 2, START_S, "the restart")
        assert draw(server) == picture

        chain, key = authority.issue("client", "client.example")
        assert is_live(certificate_chain=chain, private_key=key)
        with pytest.raises(tritonclient.grpc.InferenceServerException):
            is_live()

        # The launcher still takes the server for ready, so this 503 is the coordinator's.
        coordinator = server.run_folder / "control-coordinator"
        instruct(coordinator, Instruction(refuse_new=Failure.of(Overloaded("closed for the test"))))
        assert (server.call("/v1/models")[0].status, server.call("/health")[0].status) == (200, 503)
        line = "/health fails: overloaded: closed for the test"
        wait_until(lambda: line in server.log, what="the cause in the log")  # which another thread writes


def test_routes_that_cannot_call_triton_end_the_start(small_checkpoint, authority):
    past = {"not_before": datetime.datetime(2020, 1, 1), "not_after": datetime.datetime(2021, 1, 1)}
    flags = grpc_flags(*authority.issue("expired", "127.0.0.1", **past))
    server = OpenAIServer("--model", small_checkpoint, "--no-self-check", "--", *flags)
    try:
        assert server.process.wait(START_S) == 1
    finally:
        server.stop()
    last = server.log.splitlines()[-1]
    assert "error: the OpenAI routes cannot call Triton's gRPC port" in last
    assert "expired" in last
    assert "are ready" not in server.log
