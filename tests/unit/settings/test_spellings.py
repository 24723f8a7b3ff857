"""Settings as people type them, in a config file, as a flag and as a keyword."""

from pathlib import Path

import pytest
import torch

from triton_omni import SetupError
from triton_omni.api.errors import InvalidArgument
from triton_omni.api.request import parse_request
from triton_omni.cli.generate import generate
from triton_omni.cli.options import read_settings
from triton_omni.settings import Settings, parse_settings


@pytest.fixture(params=["file", "flag"])
def typed(request, tmp_path):
    def typed(name, text):
        if request.param == "flag":
            return getattr(read_settings(None, {name: text}), name)
        (path := tmp_path / "serve.yaml").write_text(f"{name}: {text}\n", "utf-8")
        return getattr(read_settings(path, {}), name)

    return typed


HOSTS = {
    **dict.fromkeys(["::1", "[::1]", "[0:0:0:0:0:0:0:1]"], "::1"),
    **dict.fromkeys(["::", "[::]", "::0"], "::"),
    "[2001:DB8::7]": "2001:db8::7",
    "[fe80::1%eth0]": "fe80::1%eth0",
    "0.0.0.0": "0.0.0.0",
    "cafe": "cafe",
}
MEANT = {
    "kv_store_bytes": {
        **dict.fromkeys(["1,5GiB", "1,5 GiB", "1.5 gib", "1.500GiB", "1536Mi"], 3 << 29),
        **dict.fromkeys(["33,554,432", "33 554 432", "33\u202f554\u202f432"], 2**25),
        **dict.fromkeys(["33_554_432", "33,554,432 bytes", "33554432B"], 2**25),
        **dict.fromkeys(["8G", "8g", "8Gb", "8e9", "8.0e+9", "8000M", "64Gbit"], 8 * 10**9),
        **dict.fromkeys(["8Gi", "8\xa0GiB", "8589934592.4"], 8 << 30),
        "4,096": 4096,
        "0100": 100,
        "auto": None,
    },
    "device_memory": {"24GB": 24 * 10**9, "24Gi": 24 << 30, "24 GiB": 24 << 30, "23,5 GB": 23_500_000_000},
    "span_cache_bytes": {"0": 0, "0B": 0, "off": 0, "1Gi": 1 << 30},
    "http_port": {"07000": 7000, "08000": 8000, "+9000": 9000},
    "openai_port": {"off": None},
    "max_image_pixels": {"64,000,000": 64_000_000, "64e6": 64_000_000},
    "kv_cache_tokens": {"32k": 32_000, "32Ki": 32_768, "1.5 ki": 1536, "1Mi": 1_048_576, "32e3": 32_000},
    "timeout_ms": dict.fromkeys(["600,000", "600000.0", "600,000 ms", "600s", "10 Min"], 600_000),
    "read_timeout_s": {"30s": 30, "1,500ms": 1.5, "1.500s": 1.5, "2min": 120, "1,5 min": 90, "1H": 3600},
    "drain_timeout_s": {
        "1,5": 1.5,
        "0,125": 0.125,
        "1.500": 1.5,
        ".5": 0.5,
        "010": 10,
        "1:30": 90,
        "1:00:00": 3600,
    },
    "quantize": {"off": None, "None": None, "false": None, "INT8": "int8", "float8_e4m3fn": "fp8"},
    "dtype": {"bf16": "bfloat16", "BFloat16": "bfloat16", "FP32": "float32", "torch.float32": "float32"},
    "device": {"CPU": "cpu", "GPU": "cuda", "CUDA:1": "cuda:1", "0": "cuda:0", "auto": None},
    "dit_device": {"CUDA:0, gpu:1": ("cuda:0", "cuda:1")},
    "ar_engine": {"TensorRT-LLM": "trtllm", "PyTorch": "pytorch"},
    "kernels": {"Fused": "fused"},
    "kv_store": {"SHM": ("shm",)},
    "stages": {"Coordinator,AR,DiT": ("coordinator", "ar", "dit")},
    "mooncake_protocol": {"TCP": "tcp"},
    "self_check": {"off": False, "No": False, "ON": True, "0": False},
    "offload": {"auto": None, "off": False, "yes": True},
    "revision": {text: text for text in ["1234567", "0123456", "12345e6", "1.10", "2025-05-20"]},
    "served_model_name": {"4.0": ("4.0",)},
    **dict.fromkeys(["host", "triton_host"], HOSTS),
    "allowed_image_host": {
        **dict.fromkeys(
            ["CDN.Example", "cdn.example/", "cdn.example.", "cdn.example, CDN.example"], ("cdn.example",)
        ),
        **dict.fromkeys(
            ["HTTPS://cdn.example/", "cdn.example:443", "http://cdn.example:443"], ("cdn.example:443",)
        ),
        **dict.fromkeys(["::1", "[::1]", "[0:0:0:0:0:0:0:1]"], ("[::1]",)),
        "http://cdn.example": ("cdn.example:80",),
        "[::1]:9000": ("[::1]:9000",),
        "my_store:9000,10.0.0.7": ("my_store:9000", "10.0.0.7"),
        "B\u00fccher.example": ("xn--bcher-kva.example",),
    },
}


@pytest.mark.parametrize("name", MEANT)
def test_a_value_is_what_was_meant(typed, name):
    assert {text: typed(name, text) for text in MEANT[name]} == MEANT[name]


def test_the_addresses_of_a_cluster_need_no_quotes_in_a_file(tmp_path):
    (path := tmp_path / "serve.yaml").write_text(
        "mooncake_host: [::1]\nmooncake_master: [::1]:50051 # here\nar_url: [::1]:9001\n"
        "dit_url:\n  - [::1]:9002\n  - dead:9003\nstages: [coordinator]"
    )
    settings = read_settings(path, {})
    assert (settings.mooncake_host, settings.mooncake_master) == ("::1", "[::1]:50051")
    assert (settings.ar_url, settings.dit_url) == ("[::1]:9001", ("[::1]:9002", "dead:9003"))


def test_a_list_of_one_address_is_not_taken_for_ipv6(tmp_path):
    (path := tmp_path / "serve.yaml").write_text("dit_url: [dead:9003]\nmooncake_master: master:1")
    assert read_settings(path, {}).dit_url == ("dead:9003",)


def test_brackets_around_any_other_host_are_refused():
    with pytest.raises(SetupError, match=r"^host is '\[localhost\]': only an IPv6 address goes in brackets"):
        parse_settings({"host": "[localhost]"})


@pytest.mark.parametrize("key", ["123456", "007", "1_000", "12:30"])
def test_a_key_of_digits_keeps_them(typed, key):
    assert typed("api_key", key).get_secret_value() == typed("cluster_key", key).get_secret_value() == key


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("kv_store_bytes", "50%", "'%' is not a unit"),
        ("device_memory", "90 %", "'%' is not a unit"),
        ("max_requests", "50%", "'%' is not a unit"),
        ("device_memory", "0.9", "cannot be a share"),
        ("kv_store_bytes", "1,024MiB", "could mark thousands or decimals"),
        ("timeout_ms", "600.000", "could mark thousands or decimals"),
        ("drain_timeout_s", "1,500", "could mark thousands or decimals"),
        ("drain_timeout_s", "1.500ms", "could mark thousands or decimals"),
        ("timeout_ms", "1200,000", "',000' is not a unit"),
        ("kv_store_bytes", "33554,432", "',432' is not a unit"),
        ("kv_store_bytes", "33.554.432", "'.432' is not a unit"),
        ("kv_store_bytes", "1,536.0 MiB", "'.0 mib' is not a unit"),
        ("kv_store_bytes", "1,23,456", "',456' is not a unit"),
        ("kv_store_bytes", "1,234 567", "'567' is not a unit"),
        ("kv_store_bytes", "8 gigs", "'gigs' is not a unit; give one number with MB, MiB"),
        ("kv_store_bytes", "10Gbps", "'gbps' is not a unit"),
        ("kv_store_bytes", "10Gb/s", "'gb/s' is not a unit"),
        ("device_memory", "24 GB minus the desktop", "'gb minus the desktop' is not a unit"),
        ("max_image_bytes", "8 M bit", "'m bit' is not a unit"),
        ("kv_store_bytes", "8GiB 512MiB", "'gib 512mib' is not a unit"),
        ("kv_store_bytes", "8 G iB", "'g ib' is not a unit"),
        ("kv_store_bytes", "2*1024", "'.1024' is not a unit"),
        ("kv_store_bytes", "0x1B", "'x1b' is not a unit"),
        ("kv_store_bytes", "about 8GB", "must be a number"),
        ("kv_store_bytes", "-1GiB", "must not be negative"),
        ("kv_store_bytes", "1e999999999", "is not a unit"),
        ("kv_store_bytes", "9" * 31, "must be a number"),
        ("kv_cache_tokens", "32K", "could mean 1,000 or 1,024"),
        ("max_image_pixels", "1.5M", "'m' is not a unit"),
        ("kv_cache_tokens", "2GB", "'gb' is not a unit; give one number with k, Ki"),
        ("max_requests", "1_e3", "'_e3' is not a unit"),
        ("timeout_ms", "5m", "'m' is not a unit; give one number with ms, s, min"),
        ("timeout_ms", "0.5ms", "must be a whole number"),
        ("timeout_ms", "10:00", "':00' is not a unit"),
        ("drain_timeout_s", "1m30s", "'m30s' is not a unit"),
        ("drain_timeout_s", "500\xb5s", "is not a unit"),
        ("max_requests", "1,5", "must be a whole number"),
        ("max_requests", "on", "must be a number"),
        ("dtype", "fp16", "must be 'bfloat16' or 'float32'"),
        ("quantize", "on", "must be 'int8' or 'fp8'"),
        ("device", "mps", "must be cpu, cuda or cuda:N"),
    ],
)
def test_a_refusal_names_the_setting_and_the_cause(typed, name, text, cause):
    with pytest.raises(SetupError, match=f"^{name} .*{cause}"):
        typed(name, text)


@pytest.mark.parametrize(
    ("name", "value", "meant"),
    [
        ("dtype", torch.float32, "float32"),
        ("device", torch.device("cuda", 1), "cuda:1"),
        ("quantize", False, None),
        ("revision", 1234567, "1234567"),
        ("kv_store_bytes", 1.5 * 2**30, 3 << 29),
        ("base_model", Path("/a"), "/a"),
        ("merge_lora", [Path("/a")], ("/a",)),
        ("lora", {"ink": Path("/a")}, ("ink=/a",)),
    ],
)
def test_pythons_own_types(name, value, meant):
    assert getattr(parse_settings({name: value}), name) == meant


def test_the_flag_of_an_input_is_spelled_as_a_settings_is():
    def typed(name, text):
        values = generate.make_context("generate", [f"--{name.replace('_', '-')}={text}"]).params
        return getattr(parse_request({"text_input": "a cat", name: values[name]}), name)

    for name, text in ("timeout_ms", "600.000"), ("max_tokens", "1.024"), ("width", "1.024"):
        with pytest.raises(InvalidArgument, match=f"{name} is '{text}': .*thousands or decimals"):
            typed(name, text)
    assert (typed("timeout_ms", "90s"), typed("max_tokens", "1,024")) == (90_000, 1024)
    assert (typed("seed", 2**63 - 1), typed("seed", -1)) == (2**63 - 1, None)


@pytest.mark.parametrize("name", ["max_requests", "kv_store_bytes", "drain_timeout_s"])
def test_true_is_no_number(name):
    with pytest.raises(SetupError, match="is True: must be a number"):
        parse_settings({name: True})


def test_a_bare_off_is_no_key_but_a_quoted_one_is(tmp_path):
    (path := tmp_path / "serve.yaml").write_text("api_key: off")
    with pytest.raises(SetupError, match="to go without one, leave it out"):
        read_settings(path, {})
    path.write_text("api_key: 'off'")
    assert read_settings(path, {}).api_key.get_secret_value() == "off"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("```yaml\napi_key: hunter2\n```", "line 1: found character '`'"),
        ("http_port:\xa07000\napi_key: hunter2", "non-breaking spaces"),
        ("api_key:\xa0hunter2", "a plain space after the colon"),
        ("api_key: hunter2\nstages:\n\t- ar", r"line 3: found character '\\t'"),
    ],
)
def test_what_pasting_leaves_in_a_file_is_named(tmp_path, encoding, content, cause):
    (path := tmp_path / "serve.yaml").write_text(content, encoding)
    with pytest.raises(SetupError, match=cause) as refusal:
        read_settings(path, {})
    assert "hunter2" not in str(refusal.value)


def test_a_file_in_another_encoding_is_refused(tmp_path):
    (path := tmp_path / "serve.yaml").write_text("model: café", "cp1252")
    with pytest.raises(SetupError, match="save it as UTF-8"):
        read_settings(path, {})


def test_the_defaults_survive_being_written_and_read():
    assert Settings(**Settings().model_dump()) == Settings()


def test_keys_in_any_case_or_as_flags_and_an_off_that_overrides_the_file(tmp_path):
    (path := tmp_path / "serve.yaml").write_text("HTTP_PORT: 1\n--grpc-port: 2\nquantize: int8\nmodel: ~\n")
    settings = read_settings(path, {"quantize": "off"})
    assert (settings.http_port, settings.grpc_port, settings.quantize, settings.model) == (1, 2, None, None)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *((text, "no wildcards") for text in ("'*.example'", ".example")),
        *((text, "without a path") for text in ("https://cdn.example/pictures", "10.0.0.0/8")),
        *((text, "must be HOST or HOST:PORT") for text in ("a b", "s3://bucket", "a:70000", "9000")),
        *((text, "without a user, password or query") for text in ("me:sesame@a", "a?key=sesame")),
    ],
)
def test_an_image_host_is_only_a_host(typed, text, cause):
    with pytest.raises(SetupError, match=f"^allowed_image_host.*{cause}") as caught:
        typed("allowed_image_host", text)
    assert "sesame" not in str(caught.value)
