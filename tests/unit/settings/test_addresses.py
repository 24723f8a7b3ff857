"""Where the OpenAI routes find their Triton."""

import pytest

from triton_omni.settings import parse_settings
from triton_omni.settings.addresses import grpc_target


@pytest.mark.parametrize(
    ("values", "flags", "target"),
    [
        ({"host": "192.0.2.7"}, "", "192.0.2.7:8001"),
        ({"host": "192.0.2.7", "api_key": "k", "grpc_port": 9001}, "", "127.0.0.1:9001"),
        ({"triton_host": "0.0.0.0"}, "", "127.0.0.1:8001"),
        ({"triton_host": "::"}, "", "[::1]:8001"),
        ({}, "--grpc-address=192.0.2.7 --grpc-port 9001", "192.0.2.7:9001"),
    ],
)
def test_the_routes_call_the_address_that_triton_was_given(values, flags, target):
    assert grpc_target(parse_settings(values), flags.split()) == target
