"""Reads the YAML of `--config` into values that `parse_settings` then checks."""

import json
import re
from pathlib import Path

import yaml

from triton_omni.api.errors import SetupError, quote

# Without quotes, YAML would take `[::1]` and `[::1]:8001` for lists, and `::` for a key.
_IPV6_VALUE = re.compile(
    r"(?i)(?<![^\r\n])([\w-]+: +| *- +)(\[(?:[\da-f]*:){2}[\w:.%-]*\](?::\d+)?|[\da-f:]*::)(?!\S)"
)


class _TextLoader(yaml.SafeLoader):
    """Leaves numbers and dates as text, like flags. YAML 1.1 reads 07000 as 3584, and 10:00 as 600."""


_TextLoader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":bool", ":merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def read_config_file(path: Path) -> dict[str, object]:
    """Read YAML whose keys are the flags' names, with dashes or underscores."""
    try:
        content = path.read_bytes()
        text = _IPV6_VALUE.sub(r"\1'\2'", content.decode(json.detect_encoding(content)))
        document, values = yaml.compose(text, _TextLoader), yaml.load(text, _TextLoader)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise SetupError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    except (yaml.YAMLError, ValueError) as error:
        raise SetupError(f"{path} is not valid YAML{_cause(error, text)}") from None
    if document is None or values is None:
        return {}
    if not isinstance(values, dict):
        raise SetupError(f"{path} must hold lines of `key: value`, with a plain space after the colon")

    names = [_setting_name(key.value) for key, _ in document.value]
    if repeated := [name for name in names if names.count(name) > 1]:  # YAML would keep the last, silently
        raise SetupError(f"{path} sets {quote(repeated[0])} more than once")
    return {_setting_name(key): value for key, value in values.items()}


def _cause(error: Exception, text: str) -> str:
    """PyYAML's own message quotes the file, which may hold a key. Its scanner names one character at most."""
    if "\xa0" in text:  # it is invisible, and PyYAML would blame another line
        return ": replace its non-breaking spaces with plain ones"
    mark = getattr(error, "problem_mark", None)
    problem = error.problem if isinstance(error, yaml.scanner.ScannerError) else "check indents and quotes"
    return (f" near line {mark.line + 1}" if mark else "") + f": {problem}"


def _setting_name(key: object) -> str:
    return str(key).strip().lstrip("-").lower().replace("-", "_")
