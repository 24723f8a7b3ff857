import pytest

from tests.support.certificates import GRPC_RESTRICTION, Authority, grpc_flags
from tests.support.collector import Collector
from tests.system.openai.support import FLAGS, KEY, OpenAIServer


@pytest.fixture(scope="package")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="package")
def server(small_checkpoint, collector):
    """It traces, and has a key."""
    flags = ("--model", small_checkpoint, *FLAGS, "--span-cache-bytes=0", "--api-key", KEY)
    with OpenAIServer(*flags, "--", *collector.triton_flags(), key=KEY) as server:
        yield server
        assert server.log.count("ready on 127") == 1, "the server had to be restarted"


@pytest.fixture(scope="package")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="package")
def tls_server(small_checkpoint, authority):
    """Its gRPC and OpenAI ports have TLS, and the former asks for a header."""
    chain, key = authority.issue("server", "127.0.0.1")
    flags = ("--model", small_checkpoint, *FLAGS, "--ssl-certfile", chain, "--ssl-keyfile", key)
    triton_flags = (*grpc_flags(chain, key), GRPC_RESTRICTION)
    with OpenAIServer(*flags, "--", *triton_flags, tls=authority.client_context()) as server:
        yield server
