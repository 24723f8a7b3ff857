"""Values as people type them. Each function gives what was meant, or a `ValueError` that says why not."""

import ipaddress
import os
import re
from collections.abc import Callable, Mapping
from decimal import Decimal

from pydantic import ByteSize

from triton_omni.api.errors import quote

OFF = "off no false none null disabled"

_AMOUNT = re.compile(
    r"(?P<number>0x[\da-f_]+|0b[01_]+|[+-]?[\d.,'\u2019_\s]*\d\.?(?:e[+-]?\d+)?)"
    r"\s*(?P<unit>%|[^\W\d_]*)\s*(?P<rest>.*?)"
    r"[,;]?\s*(?:#.*)?",  # YAML leaves a comma, or a comment that no space precedes, in the value
    re.IGNORECASE | re.DOTALL,
)
_GROUPED = r"[+-]?[1-9]\d{0,2}(?P<mark>[,.'\u2019\s])\d{3}(?:(?P=mark)\d{3})*"

_COUNTS = {"": 1, "k": 1000, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}
_MILLISECONDS = {
    **dict.fromkeys(["ms", "msec", "millisecond", "milliseconds"], 1),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1000),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60_000),
    **dict.fromkeys(["h", "hr", "hour", "hours"], 3_600_000),
}


def whole_number(value: object) -> object:
    if not isinstance(value, str):
        return _not_a_switch(value)
    number, unit = _split(value)
    # A small k is 1,000 in SI, Kubernetes and vLLM. They disagree on K, M and G.
    if (power := {"k": 1, "m": 2, "g": 3}.get(unit)) and "k" not in value.partition("#")[0]:
        decimal, binary = (int(_number(number, is_whole=False) * base**power) for base in (1000, 1024))
        raise ValueError(f"could mean {decimal} or {binary}; write the one that you mean")
    return _whole(_scaled(number, unit, _COUNTS, "k, Ki or Mi, or none"))


def seconds(value: object) -> object:
    if not isinstance(value, str):
        return _not_a_switch(value)
    if clock := re.fullmatch(r"(?:(\d+):)?(\d+):([0-5]?\d(?:\.\d*)?)", value.strip()):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3])
    number, unit = _split(value)
    return float(_scaled(number, unit or "s", _MILLISECONDS, "ms, s, min or h, or none for seconds") / 1000)


def milliseconds(value: object) -> object:
    if not isinstance(value, str):
        return _not_a_switch(value)
    number, unit = _split(value)
    if unit == "m":
        raise ValueError("could mean minutes or millions; write min, or the digits")
    return _whole(_scaled(number, unit or "ms", _MILLISECONDS, "ms, s, min or h, or none for milliseconds"))


def byte_size(value: object) -> object:
    """pydantic alone would read the digits at the start, and drop what it does not understand."""
    if not isinstance(value, str | int | float) or isinstance(value, bool):
        return _not_a_switch(value)
    number, unit = _split(str(value))
    unit = re.sub(r"bytes?$|(?<=^[kmgtpe]i)$", "b", unit or "b")  # Kubernetes writes Gi
    size = _scaled(number, unit, ByteSize.byte_sizes, "MB, MiB, GB or GiB, or none for bytes")
    if size < 0:
        raise ValueError("must not be negative")
    if unit == "b" and size < 1000 and size % 1:  # a larger one was computed, as 0.9 * 2**30 is
        raise ValueError("must be bytes or have a unit, as in 1.5GiB, and cannot be a share")
    return int(size)


def text(value: object) -> object:
    """From Python, a path or a commit may come as another type."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return str(value) if type(value) is int else value


def host(typed: str) -> str:
    """A URL has an IPv6 address in brackets, and a socket takes it without. Any other host stays as it is."""
    bracketed = re.fullmatch(r"\[(.*)\]", typed)
    try:
        return str(ipaddress.IPv6Address(bracketed[1] if bracketed else typed))
    except ValueError:
        if bracketed:
            raise ValueError("only an IPv6 address goes in brackets") from None
        return typed


def device(value: object) -> str:
    match = re.fullmatch(r"(cpu)|(?:cuda|gpu)|(?:cuda:|gpu:)?(\d{1,2})", _word(value), re.ASCII)
    if not match:
        raise ValueError("must be cpu, cuda or cuda:N")
    return match[1] or (f"cuda:{int(match[2])}" if match[2] else "cuda")


def aliases(meanings: dict[object, str]) -> Callable[[object], object]:
    """Each meaning has its other names, with spaces between them. Letter case counts for nothing."""
    table = {name: meaning for meaning, names in meanings.items() for name in names.split()}
    table |= {meaning: meaning for meaning in meanings if isinstance(meaning, str)}
    return lambda value: None if value is None else table.get(_word(value), value)


def _word(value: object) -> str:
    return str(value).strip().lower().replace("-", "_").removeprefix("torch.")


def _not_a_switch(value: object) -> object:
    if isinstance(value, bool):  # it would pass for 1
        raise ValueError("must be a number")
    return value


def _split(typed: str) -> tuple[str, str]:
    """A number and its unit, which may be empty. Whatever follows them could change their meaning."""
    if not (amount := _AMOUNT.fullmatch(typed.strip())):
        raise ValueError("must be a number")
    if amount["unit"] == "%":
        raise ValueError("must be an amount, not a percentage")
    if amount["rest"]:
        raise ValueError(f"must be one amount and nothing else, but {quote(amount['rest'])} follows it")
    return amount["number"], amount["unit"].lower()


def _scaled(number: str, unit: str, units: Mapping[str, float], examples: str) -> Decimal:
    if unit not in units:
        raise ValueError(f"must have a unit such as {examples}")
    return _number(number, is_whole=units[unit] == 1) * Decimal(units[unit])


def _whole(number: Decimal) -> int:
    if number != int(number):
        raise ValueError("must be a whole number")
    return int(number)


def _number(typed: str, is_whole: bool) -> Decimal:
    if re.fullmatch(r"0x(_?[0-9a-f]){1,30}|0b(_?[01]){1,99}", typed, re.IGNORECASE):
        return Decimal(int(typed, 0))
    if one_mark := re.fullmatch(r"[+-]?[1-9](\d{0,2}[.,]|(?P<long>\d{3,},))\d{3}", typed):
        if one_mark["long"] or ("." if is_whole else ",") in typed:
            raise ValueError("the separator could mark thousands or decimals; write the number without it")
        typed = typed.replace(",", "")
    elif (grouped := re.fullmatch(_GROUPED + r"(?!(?P=mark))(?:[.,]\d+)?", typed)) is not None:
        typed = typed.replace(grouped["mark"], "")
    plain = re.sub(r"(?<=\d)_(?=\d)", "", typed.replace(",", "."))
    if not re.fullmatch(r"[+-]?(\d{1,30}\.?\d{0,30}|\.\d{1,30})(e[+-]?\d{1,2})?", plain, re.IGNORECASE):
        raise ValueError("must be a number")
    return Decimal(plain)
