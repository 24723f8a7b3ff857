"""A script that compiles the grammar on its standard input, and prints llguidance's error if there is one.

llguidance's own limits miss some small schemas: a chain of `$ref`s overflows the stack, and thousands of
optional properties take minutes. So each grammar is first tried in a process that may die.
"""

import os
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

LIMITS = LLParserLimits(verbose_errors=False)

_CPU_S, _MEMORY_BYTES = 1, 1 << 29
_BYTES_TRIED = 32
_STACK_BYTES = 1 << 20  # less than any thread of the AR stage has


def _try(grammar: str) -> None:
    matcher = LLMatcher(LLTokenizer("byte", slices=[]), grammar, log_level=0, limits=LIMITS)
    for _ in range(_BYTES_TRIED):  # some limits are met only once an object has been opened
        allowed = int.from_bytes(matcher.compute_bitmask(), "little")
        if matcher.is_stopped():
            break
        matcher.consume_token((allowed & -allowed).bit_length() - 1)
    sys.stdout.buffer.write(matcher.get_error().encode())


if __name__ == "__main__":
    for kind, most in (
        (resource.RLIMIT_CPU, _CPU_S),
        (resource.RLIMIT_DATA, _MEMORY_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        resource.setrlimit(kind, (most, most))
    os.nice(10)
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor() as pool:
        pool.submit(_try, sys.stdin.read()).result()
