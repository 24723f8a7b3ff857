"""How long to wait after each failed restart."""

from collections.abc import Iterator

_FIRST_S, _LONGEST_S = 1, 30


def delays() -> Iterator[int]:
    delay_s = _FIRST_S
    while True:
        yield delay_s
        delay_s = min(2 * delay_s, _LONGEST_S)


def describe(error: Exception) -> str:
    """On one line, whatever its kind."""
    return " ".join(str(error).splitlines()) or type(error).__name__
