"""Which addresses the settings give Triton. Nothing here listens; `tests/cluster` looks at real sockets."""

import socket
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from triton_omni.cli.server import repository, serve
from triton_omni.serving.launcher.ports import announce_ports, on_loopback
from triton_omni.serving.launcher.repository import triton_flags
from triton_omni.settings import API_KEY_VARIABLE, CLUSTER_KEY_VARIABLE, parse_settings

NAMES = {"localhost": ["127.0.0.1", "::1"], "gpu-host": ["192.0.2.7"], "both": ["127.0.1.1", "192.0.2.7"]}
STAGE = "--stages=dit --mooncake-master=master:1"
NO_MODEL = "'/no/such' is neither a folder"  # the first check after the ports'


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    real = socket.getaddrinfo

    def resolve(host, port, **options):
        numbers = NAMES.get(host, [host])
        return [found for each in numbers for found in real(each, port, flags=socket.AI_NUMERICHOST)]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    unbound = SimpleNamespace(getsockname=lambda: ("127.0.0.1", 1))
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: nullcontext(unbound))
    for variable in API_KEY_VARIABLE, CLUSTER_KEY_VARIABLE:
        monkeypatch.delenv(variable, raising=False)


def addresses(flags):
    values = dict(flag.strip("'").partition("=")[::2] for flag in flags)
    return [values[f"--{port}-address"] for port in ("http", "grpc", "metrics")]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--host=0.0.0.0", ["0.0.0.0"] * 3),
        ("--host=::", ["ipv6:::", "[::]", "ipv6:::"]),
        ("--host=:: --api-key=k", ["127.0.0.1"] * 3),
        ("--host=gpu-host --api-key=k", ["127.0.0.1"] * 3),
        ("--host=both --api-key=k", ["127.0.0.1"] * 3),
        ("--host=127.0.0.2 --api-key=k", ["127.0.0.2"] * 3),
        ("--host=::1 --api-key=k", ["ipv6:::1", "[::1]", "ipv6:::1"]),
        ("--host=[::1] --api-key=k", ["ipv6:::1", "[::1]", "ipv6:::1"]),
        ("--host=0.0.0.0 --api-key=k --triton-host=gpu-host", ["gpu-host"] * 3),
        ("--host=0.0.0.0 --triton-host=127.0.0.1", ["127.0.0.1"] * 3),
    ],
)
def test_tritons_addresses(tmp_path, flags, expected):
    run = CliRunner().invoke(repository, f"--out={tmp_path} --openai-port=8080 {flags}")
    assert run.exit_code == 0, run.output
    assert addresses(run.stdout.split()) == expected


@pytest.mark.parametrize("source", ["flag", "variable", "file"])
def test_a_key_from_anywhere_keeps_triton_on_loopback(tmp_path, source):
    (config := tmp_path / "serve.yaml").write_text("host: 0.0.0.0\n" + "api_key: k" * (source == "file"))
    flags = f"--out={tmp_path}/models --config={config}" + " --api-key=k" * (source == "flag")
    run = CliRunner().invoke(repository, flags, env={API_KEY_VARIABLE: "k" if source == "variable" else None})
    assert addresses(run.stdout.split()) == ["127.0.0.1"] * 3
    assert "only --triton-host opens" in run.stderr


def refusal(flags, **environment):
    return str(CliRunner().invoke(serve, f"--model=/no/such {flags}", env=environment).exception)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--host=0.0.0.0", "api_key protects only --openai-port"),
        ("", NO_MODEL),
        ("--host=0.0.0.0 --triton-host=0.0.0.0", NO_MODEL),
        (f"--host=0.0.0.0 {STAGE} --cluster-key=k", NO_MODEL),
    ],
)
def test_the_variable_is_not_ignored_where_it_would_seem_to_protect_tritons_ports(flags, cause):
    assert cause in refusal(flags, **{API_KEY_VARIABLE: "k"})


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--host=0.0.0.0", "gRPC port is on 0.0.0.0"),
        ("--host=::", "gRPC port is on ::;"),
        ("--host=gpu-host", "gRPC port is on gpu-host"),
        ("--host=both", "gRPC port is on both"),
        ("--triton-host=192.0.2.7", "gRPC port is on 192.0.2.7"),
        ("-- --grpc-address [::]", "gRPC port is on ::;"),
        ("-- --http-addr=ipv4:0.0.0.0", "HTTP port is on 0.0.0.0"),
        ("-- --allow-sagemaker=ON", "SageMaker port is on 0.0.0.0"),
    ],
)
def test_a_stage_server_leaves_loopback_only_with_the_clusters_key(flags, cause):
    message = refusal(f"{STAGE} {flags}")
    assert cause in message
    assert CLUSTER_KEY_VARIABLE in message
    assert NO_MODEL in refusal(f"{STAGE} {flags}", **{CLUSTER_KEY_VARIABLE: "k"})


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--host=localhost",
        "--host=::1",
        "--host=0.0.0.0 --triton-host=127.0.0.2",
        "--host=0.0.0.0 -- --grpc-address=unix:/run/dit --allow-http=0 --allow-metrics=false",
    ],
)
def test_a_stage_server_on_loopback_needs_no_key(flags):
    assert NO_MODEL in refusal(f"{STAGE} {flags}")


def test_a_private_server_stays_on_loopback_whatever_its_config_file_says(tmp_path):
    settings = on_loopback(parse_settings({"host": "0.0.0.0", "triton_host": "0.0.0.0"}))
    assert addresses(triton_flags(settings, tmp_path)) == ["127.0.0.1"] * 3


@pytest.mark.parametrize(("host", "message"), [("0.0.0.0", "is empty; give a key"), ("localhost", NO_MODEL)])
def test_a_key_that_is_left_blank_in_the_file_opens_nothing_to_other_hosts(tmp_path, host, message):
    (config := tmp_path / "config.yaml").write_text("model: /no/such\nopenai_port: 8080\napi_key:")
    assert message in str(CliRunner().invoke(serve, [f"--config={config}", f"--host={host}"]).exception)


def test_the_log_names_a_port_that_tritons_own_flags_move(caplog):
    with caplog.at_level("INFO", "triton_omni"):
        announce_ports(parse_settings({}), ["--metrics-address=0.0.0.0"])
    moved = [line for line in caplog.messages if "after --" in line]
    assert moved == ["the flags after -- put Triton's metrics port on 0.0.0.0"]
