"""The fingerprint of a model's weights, as stored files record it.

It has 32 hexadecimal digits. The first 16 hash a sample of each tensor, and the rest hash every byte.
Files of format 1 hold only the first 16.
"""


def sample_of(fingerprint: str) -> str:
    return fingerprint[:16]


def same_weights(stored: str, current: str) -> bool:
    """Whether a stored file was made with the `current` weights, judged by the digits that it has."""
    return stored in (current, sample_of(current))
