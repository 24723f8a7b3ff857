"""The small GPUs that the memory plan is checked for."""

# The memory that each card's driver reports, in GiB.
CARD_GIB = {"L4": 22.03, "RTX 4080": 15.67, "RTX 4090": 23.52}


def device_memory(card: str) -> str:
    """Return the card's size as a value for `--device-memory`."""
    return f"{CARD_GIB[card]}GiB"
