"""Limits of containers and batch jobs, in folders that are laid out as the kernel's."""

from types import SimpleNamespace

import pytest

from triton_omni.pipeline.memory import devices

GB = 10**9


def version_2(limit, usage=0):
    statistics = f"anon 7\nfile {5 * GB}\nshmem {2 * GB}\nactive_file {GB}\ninactive_file {2 * GB}\n"
    return {"memory.max": limit, "memory.current": usage, "memory.stat": statistics}


def version_1(limit, usage=0):
    statistics = f"active_file 1\ntotal_active_file {GB}\ntotal_inactive_file {2 * GB}\n"
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": usage, "memory.stat": statistics}


@pytest.mark.parametrize(
    ("own", "groups", "free_gb"),
    [
        ("0::/", {"": version_2(16 * GB, 9 * GB)}, 10),
        ("0::/", {"": version_2("max", 9 * GB)}, 64),
        (
            "0::/slurm/job:1/step",
            {"slurm/job:1": version_2(GB * 20, GB * 5), "slurm/job:1/step": version_2("max")},
            18,
        ),
        ("5:cpu:/a\n4:memory:/docker/abc\n0::/", {"memory": version_1(16 * GB, 9 * GB)}, 10),
        ("4:memory:/job", {"memory": version_1(2**63 - 4096), "memory/job": version_1(8 * GB, 4 * GB)}, 7),
        ("4:memory:/job", {"memory/other": version_1(GB)}, 64),
    ],
    ids=["container", "no limit", "job", "version 1 container", "version 1 job", "another's"],
)
def test_the_tightest_limit_counts_less_what_cannot_be_reclaimed(own, groups, free_gb, tmp_path, monkeypatch):
    for group, files in groups.items():
        (tmp_path / group).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (tmp_path / group / name).write_text(f"{content}".rstrip() + "\n")
    (tmp_path / "own").write_text(own + "\n")
    monkeypatch.setattr(devices, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(devices, "_CGROUPS", tmp_path)
    monkeypatch.setattr(devices.psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GB))
    assert devices.free_on_host() == free_gb * GB
