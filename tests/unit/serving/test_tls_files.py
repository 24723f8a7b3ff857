import pytest
from cryptography.hazmat.primitives import serialization

from tests.support.certificates import Authority, grpc_flags
from triton_omni.api.errors import SetupError
from triton_omni.serving.launcher.tls_files import check_tls_files
from triton_omni.settings import parse_settings
from triton_omni.settings.triton_args import read_triton_args


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    authority = Authority(folder)
    chain, key = authority.issue("a", "localhost")
    authority.issue("b", "localhost")
    locked = serialization.load_pem_private_key(key.read_bytes(), None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"secret"),
    )
    (folder / "locked.key").write_bytes(locked)
    (folder / "both.pem").write_bytes((key.read_bytes() + chain.read_bytes()).replace(b"\n", b"\r\n"))
    (folder / "utf16.pem").write_text(chain.read_text(), "utf-16")
    return folder


@pytest.mark.parametrize(
    ("chain", "key", "cause"),
    [
        ("none.pem", "a.key", "cannot read .*none.pem: No such file"),
        ("a.pem", ".", "cannot read .*: Is a directory"),
        ("a.key", "a.pem", "a.key holds no certificate in PEM"),
        ("utf16.pem", "a.key", "utf16.pem holds no certificate in PEM"),
        ("a.pem", "b.pem", "b.pem holds no private key in PEM"),
        ("a.pem", "b.key", "b.key is not that of the first certificate"),
        ("a.pem", "locked.key", "locked.key is encrypted"),
    ],
)
def test_a_bad_file_is_named_for_either_port(files, chain, key, cause):
    chain, key = str(files / chain), str(files / key)
    with pytest.raises(SetupError, match=f"^--ssl-.*{cause}"):
        check_tls_files(parse_settings({"openai_port": 1, "ssl_certfile": chain, "ssl_keyfile": key}), ())
    with pytest.raises(SetupError, match=f"^--grpc-server-.*{cause}"):
        check_tls_files(parse_settings({}), grpc_flags(chain, key))


def test_a_missing_flag_is_named(files):
    both = str(files / "both.pem")
    check_tls_files(parse_settings({"openai_port": 1, "ssl_certfile": both}), grpc_flags(both, both))
    for settings, flags, cause in [
        ({"ssl_certfile": both}, [], "--openai-port, which is not set"),
        ({"openai_port": 1, "ssl_keyfile": both}, [], "TLS needs --ssl-certfile"),
        ({}, ["--grpc-use-ssl=1"], "TLS needs --grpc-server-cert"),
        ({}, [*grpc_flags(both, both), "--grpc-use-ssl-mutual=on"], "TLS needs --grpc-root-cert"),
        ({}, ["--grpc-use-ssl"], "--grpc-use-ssl: expected one argument"),
    ]:
        with pytest.raises(SetupError, match=cause):
            check_tls_files(parse_settings(settings), flags)


@pytest.mark.parametrize(
    ("flags", "tls", "mutual"),
    [
        ("--log-verbose 1 --grpc-use-ssl TRUE", True, False),
        ("--grpc-use-ssl=1 --grpc-use-ssl=off", False, False),
        ("--grpc-use-ssl-mutual=1", True, True),
        ("--grpc-use-ssl-mutual=0", True, False),
    ],
)
def test_the_switches_are_read_as_triton_reads_them(flags, tls, mutual):
    args = read_triton_args(flags.split())
    assert (args.grpc_use_ssl, args.grpc_use_ssl_mutual) == (tls, mutual)
