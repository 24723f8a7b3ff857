"""Reads settings as people type them. A function that cannot read one raises a `ValueError` that says why."""

import ipaddress
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal

from pydantic import BeforeValidator, ByteSize

from triton_omni.api.errors import SetupError, quote

OFF = "off no false none null disabled"

_AMOUNT = re.compile(
    r"""
    (?P<number> [+-]? (?:
        [1-9]\d{0,2} (?P<separator>[,\ ]) \d{3} (?:(?P=separator)\d{3}){0,8}      # 33,554,432
        | 0 , \d{1,30} | \d{1,30} , \d{1,2}                                       # 0,125, 1,5
        | (?: \d(?:_?\d){0,29} (?:\.\d{1,30})? | \.\d{1,30} ) (?:e[+-]?\d{1,2})?  # 33_554_432, 1.5, 64e6
    ) ) (?!\d) \ ? (?P<unit> .* )
    """,
    re.VERBOSE | re.ASCII,
)
_COUNT_UNITS = {"": 1, "k": 1000, "ki": 1 << 10, "mi": 1 << 20}
_TIME_UNITS = {"ms": 1, "s": 1000, "min": 60_000, "h": 3_600_000}
# Kubernetes writes Gi for GiB.
_SIZE_UNITS = {"": 1, "bytes": 1, **ByteSize.byte_sizes} | {
    unit.removesuffix("b"): size for unit, size in ByteSize.byte_sizes.items() if unit.endswith("ib")
}


def whole_number(value: object) -> int:
    number = _amount(value, _COUNT_UNITS, "k, Ki, Mi or no unit")
    if str(value).rstrip().endswith("K"):  # vLLM reads k as 1,000, and K as Ki
        raise ValueError("K could mean 1,000 or 1,024; write k or Ki")
    return _whole(number)


def seconds(value: object) -> float:
    if clock := re.fullmatch(r"(?:(\d{1,9}):)?(\d{1,9}):([0-5]?\d(?:\.\d*)?)", str(value).strip()):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3])
    return float(_amount(value, {"": 1000, **_TIME_UNITS}, "ms, s, min, h or no unit for seconds") / 1000)


def milliseconds(value: object) -> int:
    return _whole(_amount(value, {"": 1, **_TIME_UNITS}, "ms, s, min, h or no unit for milliseconds"))


def byte_size(value: object) -> int:
    """pydantic alone would read the digits at the start, and drop what it does not understand."""
    size = _amount(value, _SIZE_UNITS, "MB, MiB, GB, GiB or no unit for bytes")
    if size < 0:
        raise ValueError("must not be negative")
    if size < 1000 and size % 1:  # a larger one may have been computed, as 0.9 * 2**30 is
        raise ValueError("must be bytes or have a unit, as in 1.5GiB, and cannot be a share")
    return int(size)


def text(value: object) -> object:
    """Python callers may give a path as a `Path`, and a commit as an `int`."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return str(value) if type(value) is int else value


def host(typed: str) -> str:
    """Remove the brackets that a URL puts around an IPv6 address, because a socket does not take them."""
    bracketed = re.fullmatch(r"\[(.*)\]", typed)
    try:
        return str(ipaddress.IPv6Address(bracketed[1] if bracketed else typed))
    except ValueError:
        if bracketed:
            raise ValueError("only an IPv6 address goes in brackets") from None
        return typed


def image_host(typed: str) -> str:
    """Return HOST or HOST:PORT as the fetcher's parser spells it. A scheme stands for its port."""
    from yarl import URL  # here, as few servers need it

    typed = typed.strip()
    with suppress(ValueError):
        typed = f"[{ipaddress.IPv6Address(typed)}]"
    if "@" in typed or "?" in typed:  # the message for a ValueError would show the secret
        raise SetupError("allowed_image_host must be HOST or HOST:PORT, without a user, password or query")
    if "*" in typed or typed.startswith("."):
        raise ValueError("there are no wildcards; list each host")
    form = r"(?i)(https?://)?((?:[\w-]+\.)*[\w-]+\.?|\[[\da-f:.]+\])(?::(\d{1,5}))?/?"
    if not (match := re.fullmatch(form, typed)) or match[2].isdigit() or not 0 < int(match[3] or 1) < 65536:
        raise ValueError("must be HOST or HOST:PORT, without a path")
    url = URL(typed if match[1] else f"//{typed}")
    name = url.host_subcomponent or ""
    return name.removesuffix(".") + (f":{url.port}" if url.port else "")


def device(value: object) -> str:
    match = re.fullmatch(r"(cpu)|(?:cuda|gpu)|(?:cuda:|gpu:)?(\d{1,2})", _word(value), re.ASCII)
    if not match:
        raise ValueError("must be cpu, cuda or cuda:N")
    return match[1] or (f"cuda:{int(match[2])}" if match[2] else "cuda")


def aliases(meanings: dict[object, str]) -> BeforeValidator:
    """Make a reader that ignores letter case. `meanings` gives each value's aliases, separated by spaces."""
    table = {name: meaning for meaning, names in meanings.items() for name in names.split()}
    table |= {meaning: meaning for meaning in meanings if isinstance(meaning, str)}
    return BeforeValidator(lambda value: None if value is None else table.get(_word(value), value))


def _word(value: object) -> str:
    return str(value).strip().lower().replace("-", "_").removeprefix("torch.")


def _amount(value: object, units: Mapping[str, float], allowed: str) -> Decimal:
    """Read one number and multiply it by its unit. Other words are refused: they could change the meaning."""
    if not (amount := _AMOUNT.fullmatch(" ".join(str(value).lower().split()))):
        raise ValueError("must be a number")
    number, unit = amount["number"], amount["unit"]
    if unit not in units:
        raise ValueError(f"{quote(unit)} is not a unit; give one number with {allowed}")
    # In the smallest unit, 1,500 can only be thousands, but 1.500 may be too. In a larger one, the reverse.
    if re.fullmatch(r"[+-]?[1-9]\d{0,2}" + (r"\." if units[unit] == 1 else ",") + r"\d{3}", number):
        raise ValueError("the separator could mark thousands or decimals; write the number without it")
    plain = number.replace(amount["separator"], "") if amount["separator"] else number.replace(",", ".")
    return Decimal(plain) * Decimal(units[unit])


def _whole(number: Decimal) -> int:
    if number != int(number):
        raise ValueError("must be a whole number")
    return int(number)
