"""Decides which tests run on the same pytest-xdist worker, and which of them start first."""

from collections import defaultdict
from pathlib import Path

import pytest

_TESTS = Path(__file__).parents[1]
_SHARED = "shared_servers"
_SHARED_FIXTURES = {"small_server", "tight_server"}
# The files of each of these folders share the servers that its conftest.py starts.
_SHARING_FOLDERS = {"system/openai", "system/openai/playground", "system/operations", "system/replicas"}
# Long groups start first, so that no core waits for one of them at the end.
_LONGEST_FIRST = [
    _SHARED,
    "system/installation/test_gpu_kit.py",
    "system/parallel/test_ranks.py",
    "system/openai",
    "system/faults",
    "system/engines/test_trtllm.py",
    "system/operations",
    "system/replicas",
    "system/parallel",
    "system/installation/test_readme.py",
    "system/tensorrt",
    "system/engines",
    "cluster/test_deployment.py",
    "integration",
]


def group_tests(items):
    """Give each test its `xdist_group`, and sort the groups. A file's tests stay together and in order."""
    fixtures = defaultdict(set)
    for item in items:
        fixtures[item.path].update(item.fixturenames)
    groups = {file: _group_of(file, used) for file, used in fixtures.items()}
    for item in items:
        item.add_marker(pytest.mark.xdist_group(groups[item.path]))
    items.sort(key=lambda item: (_rank(groups[item.path]), groups[item.path]))


def _group_of(file, fixtures):
    if fixtures & _SHARED_FIXTURES:
        return _SHARED
    if not file.is_relative_to(_TESTS):
        return file.name
    path = file.relative_to(_TESTS)
    return str(path.parent if str(path.parent) in _SHARING_FOLDERS else path)


def _rank(group):
    ranks = (rank for rank, start in enumerate(_LONGEST_FIRST) if group.startswith(start))
    return next(ranks, len(_LONGEST_FIRST))
