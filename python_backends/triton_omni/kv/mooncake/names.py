"""The names of a key's objects in Mooncake. They are hashes, as keys are secret and the master logs names."""

import hashlib
import secrets

UNCONFIRMED = "?"  # the prefix of a key that was handed out before its mark reached the master


def new_key(segment: str) -> str:
    """Make a key. It includes the segment, so that a writer on any host knows where the entry belongs."""
    return f"{secrets.token_hex(16)}@{segment}"


def plain(key: str) -> str:
    return key.removeprefix(UNCONFIRMED)


def segment_of(key: str) -> str:
    return key.partition("@")[2]


def entry(key: str) -> str:
    return _name("entry", plain(key))


def mark(key: str) -> str:
    """Name the object that exists while the key is open."""
    return _name("mark", plain(key))


def owner_mark(segment: str) -> str:
    """Name the object that exists while the segment's owner has open keys that the master knows of."""
    return _name("roll", segment)


def _name(kind: str, text: str) -> str:
    return f"triton-omni-{kind}-{hashlib.sha256(text.encode()).hexdigest()}"
