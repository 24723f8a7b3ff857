"""The order of the parts, and the time that each may take."""

# The seconds that each is expected to take on an H100. Those that have never run on a GPU come first.
PARTS = {
    "served": 360,
    "graphs": 70,
    "neighbours": 150,
    "preemption": 40,
    "previews": 40,
    "adapter": 60,
    "training": 90,
    "interleaved": 110,
    "offloading": 80,
    "memory": 120,
    "parallel": 200,
    "kernels": 40,
    "tests": 200,
    "reference": 70,
    "fused": 70,
    "fp8": 60,
    "int8": 70,
    "plain": 90,
}
COMMAND_S = 530  # Of nine minutes, this leaves ten seconds to stop a part and report.

_LEAST_LIMIT_S = 200


def own_limit(name: str) -> int:
    """A part that takes longer counts as hung, so that it cannot use up the time of all the others."""
    return max(2 * PARTS[name], _LEAST_LIMIT_S)
