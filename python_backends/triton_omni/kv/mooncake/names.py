"""What a key stands for in Mooncake. Keys are secrets, and the master lists and logs names."""

import hashlib
import secrets

UNCONFIRMED = "?"  # starts a key that was handed out before the master had its mark


def new_key(segment: str) -> str:
    """The key tells a writer on any host where the entry belongs."""
    return f"{secrets.token_hex(16)}@{segment}"


def plain(key: str) -> str:
    return key.removeprefix(UNCONFIRMED)


def segment_of(key: str) -> str:
    return key.partition("@")[2]


def entry(key: str) -> str:
    return _name("entry", plain(key))


def mark(key: str) -> str:
    """Exists while the key is open."""
    return _name("mark", plain(key))


def owner_mark(segment: str) -> str:
    """Exists while the segment's owner has open keys and the master knows of them."""
    return _name("roll", segment)


def _name(kind: str, text: str) -> str:
    return f"triton-omni-{kind}-{hashlib.sha256(text.encode()).hexdigest()}"
