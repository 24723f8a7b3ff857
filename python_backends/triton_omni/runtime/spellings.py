"""Values as people type them. Each function gives what was meant, or a `ValueError` that says why not."""

import os
import re
from collections.abc import Callable
from decimal import Decimal

from pydantic import ByteSize

OFF = "off no false none null disabled"

_GROUPED = r"[+-]?[1-9]\d{0,2}(?P<mark>[,.'\u2019\s])\d{3}(?:(?P=mark)\d{3})*"
# After a size, and with no bearing on it.
_REMARK = r"\s*#.*|[,;]$|(?<=[a-z])\s*\(.*\)$|((?<=b)[\s./]|(?<=[kmgt])\s(?!\s*i?b))[^\d%]*$"


def whole_number(value: object) -> object:
    if not isinstance(value, str):
        return _not_a_switch(value)
    number = _number(value.strip(), is_whole=True)
    if number != int(number):
        raise ValueError("must be a whole number")
    return int(number)


def seconds(value: object) -> object:
    if not isinstance(value, str):
        return _not_a_switch(value)
    if clock := re.fullmatch(r"(?:(\d+):)?(\d+):([0-5]?\d(?:\.\d*)?)", value.strip()):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3])
    return float(_number(value.strip(), is_whole=False))


def byte_size(value: object) -> object:
    """pydantic alone would read the digits at the start, and drop what it does not understand."""
    if not isinstance(value, str | int | float) or isinstance(value, bool):
        return _not_a_switch(value)
    typed, unit = re.sub(_REMARK, "", str(value).strip().lower()), "b"
    if (size := re.fullmatch(r"(?!0x)(.*[\d.])\s*([a-z]+)", typed)) is not None:
        typed, unit = size[1], re.sub(r"bytes?$|(?<=^[kmgtpe]i)$", "b", size[2])  # Kubernetes writes Gi
    if unit not in ByteSize.byte_sizes:
        raise ValueError("must have a unit such as MB, MiB, GB or GiB, or none for bytes")
    number = _number(typed, is_whole=unit == "b")
    if number < 0:
        raise ValueError("must not be negative")
    if unit == "b" and number < 1000 and number % 1:  # a larger one was computed, as 0.9 * 2**30 is
        raise ValueError("must be bytes or have a unit, as in 1.5GiB, and cannot be a share")
    return int(number * Decimal(ByteSize.byte_sizes[unit]))


def text(value: object) -> object:
    """From Python, a path or a commit may come as another type."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return str(value) if type(value) is int else value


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


def _number(typed: str, is_whole: bool) -> Decimal:
    if "%" in typed:
        raise ValueError("must be an amount, not a percentage")
    if re.fullmatch(r"0x(_?[0-9a-f]){1,30}|0b(_?[01]){1,99}", typed, re.IGNORECASE):
        return Decimal(int(typed, 0))
    if one_mark := re.fullmatch(r"[+-]?[1-9](\d{0,2}[.,]|(?P<long>\d{3,},))\d{3}", typed):
        if one_mark["long"] or ("." if is_whole else ",") in typed:
            raise ValueError("the separator could mark thousands or decimals; write the number without it")
        typed = typed.replace(",", "")
    elif (grouped := re.fullmatch(_GROUPED + r"(?!(?P=mark))(?:[.,]\d+)?", typed)) is not None:
        typed = typed.replace(grouped["mark"], "")
    plain = typed.replace(",", ".").replace("_", "")
    if not re.fullmatch(r"[+-]?(\d{1,30}\.?\d{0,30}|\.\d{1,30})(e[+-]?\d{1,2})?", plain, re.IGNORECASE):
        raise ValueError("must be a number")
    return Decimal(plain)
