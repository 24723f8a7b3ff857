"""Reads the YAML of `--config` into values that `parse_settings` then checks."""

import json
import re
from itertools import product
from pathlib import Path

import yaml

from triton_omni.api.errors import SetupError, quote

# YAML would take `[::1]` and `[::1]:8001` for lists, and the end of `::` for that of a key.
_IPV6 = re.compile(r"\[([\da-f]*:){2,}[\da-f.]*(%[\w.-]+)?\](:\d+)?|[\da-f:]*::(?=[\s\0])", re.IGNORECASE)


class _TextLoader(yaml.SafeLoader):
    """Leaves numbers and dates as text, like flags. YAML 1.1 reads 07000 as 3584, and 10:00 as 600."""

    def fetch_flow_sequence_start(self) -> None:
        if not self._fetch_ipv6():
            super().fetch_flow_sequence_start()

    def fetch_plain(self) -> None:
        if not self._fetch_ipv6():
            super().fetch_plain()

    def _fetch_ipv6(self) -> bool:
        if address := _IPV6.match(self.prefix(80)):
            start = self.get_mark()
            self.forward(address.end())
            self.tokens.append(yaml.ScalarToken(address[0], True, start, self.get_mark()))
        return bool(address)


_TextLoader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":bool", ":merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def read_config_file(path: Path) -> dict[str, object]:
    """Read YAML whose keys are the flags' names, with dashes or underscores."""
    try:
        content = path.read_bytes()  # from bytes, PyYAML copes with a BOM and UTF-16
        document, values = yaml.compose(content, _TextLoader), yaml.load(content, _TextLoader)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError) as error:
        _refuse_pasted_marks(path, content)
        if _may_hold_a_key(content):  # the parser's message quotes the file
            mark = getattr(error, "problem_mark", None)
            place = f" near line {mark.line + 1}" if mark else ""
            raise SetupError(f"{path} is not valid YAML{place}") from None
        raise SetupError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if document is None or values is None:
        return {}
    if not isinstance(values, dict):
        _refuse_pasted_marks(path, content)
        found = "" if _may_hold_a_key(content) else f", not {quote(values)}"
        raise SetupError(f"{path} must hold lines of `key: value`{found}")

    names = [_setting_name(key.value) for key, _ in document.value]
    if repeated := [name for name in names if names.count(name) > 1]:  # YAML would keep the last, silently
        raise SetupError(f"{path} sets {quote(repeated[0])} more than once")
    return {_setting_name(key): value for key, value in values.items()}


def _refuse_pasted_marks(path: Path, content: bytes) -> None:
    """For a file that did not parse. These are hard to see, and PyYAML would blame another line."""
    marks = {
        r"\s*```": "a Markdown fence; remove it",
        r" *([\w-]+:|-)? *[\xa0\u202f\u3000]": "a non-breaking or wide space; type a plain one",
        r" *([\w-]+:|-)? *\t": "a tab; type spaces",
    }
    lines = content.decode(json.detect_encoding(content), "replace").splitlines()
    for (number, line), (mark, cause) in product(enumerate(lines, 1), marks.items()):
        if re.match(mark, line):
            raise SetupError(f"{path} is not valid YAML: line {number} has {cause}")


def _may_hold_a_key(content: bytes) -> bool:
    return re.search(rb"(?i)(api|cluster).?key", content.replace(b"\0", b"")) is not None  # UTF-16 too


def _setting_name(key: object) -> str:
    return str(key).strip().lstrip("-").lower().replace("-", "_")
