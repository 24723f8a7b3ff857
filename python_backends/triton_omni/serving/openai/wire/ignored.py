"""Collects the names for `info.ignored`: the fields that a request has, and that nothing reads."""

import re
from collections.abc import Mapping

from triton_omni.api.conversation import THOUGHT_TYPES

_MOST_NAMES = 64
_PLAIN_KEY = re.compile(r"\w{1,40}", re.ASCII)

# The keys of an object that are read, each with its own keys. A value that is read whole has none.
Keys = Mapping[str, "Keys"]


def keys(*whole: str, **objects: Keys) -> Keys:
    return {name: {} for name in whole} | objects


class Ignored:
    def __init__(self) -> None:
        self.names: set[str] = set()

    def add(self, field: str) -> None:
        if field not in self.names:
            self.names.add(re.sub(r"\[\d+\]", "[]", field))

    def add_unread(self, field: str, given: object, read: Keys) -> None:
        """Add the keys in an object, or in a list of objects, that have a value and are not among `read`."""
        if isinstance(given, list):
            field += "[]"
        for item in given if isinstance(given, list) else [given]:
            if not isinstance(item, dict):
                continue
            if item.get("type") in THOUGHT_TYPES:
                self.add(f"{field}.{item['type']}")
                continue
            for key, value in item.items():
                if read.get(key):
                    self.add_unread(f"{field}.{key}", value, read[key])
                elif key not in read and value not in (None, "", [], {}):
                    self._add_key(field, key)

    def _add_key(self, field: str, key: str) -> None:
        """The client chose the key, and every result repeats the list."""
        if f"{field}.{key}" not in self.names:
            fits = len(self.names) < _MOST_NAMES and _PLAIN_KEY.fullmatch(key)
            self.add(f"{field}.{key if fits else '*'}")
