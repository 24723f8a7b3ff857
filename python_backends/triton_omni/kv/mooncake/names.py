"""What a slot's key stands for in Mooncake. Keys are secrets, and the master lists and logs names."""

import hashlib
import secrets

_UNCONFIRMED = "?"


def new_key(segment: str) -> str:
    """The key tells a writer on any host where the entry belongs."""
    return f"{secrets.token_hex(16)}@{segment}"


def unconfirmed(key: str) -> str:
    """The same slot, handed out before the master had its mark."""
    return _UNCONFIRMED + key


def is_unconfirmed(key: str) -> bool:
    return key.startswith(_UNCONFIRMED)


def plain(key: str) -> str:
    return key.removeprefix(_UNCONFIRMED)


def segment_of(key: str) -> str:
    return key.partition("@")[2]


def entry(key: str) -> str:
    return _name("entry", plain(key))


def mark(key: str) -> str:
    """Exists while the slot is open."""
    return _name("mark", plain(key))


def roll(segment: str) -> str:
    """Exists while the segment's owner has open slots and the master knows of them."""
    return _name("roll", segment)


def _name(kind: str, text: str) -> str:
    return f"triton-omni-{kind}-{hashlib.sha256(text.encode()).hexdigest()}"
