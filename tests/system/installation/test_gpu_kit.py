"""`make gpu-kit` here, then `make gpu-check` on a stand-in for a GPU host: no network, and numpy 2."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.foreign_python import foreign_python
from tests.support.install import ROOT, shell

OFFLINE = "unshare --map-root-user --net"


def packages_of_the_host():
    page = (ROOT / "docs/gpu-check.md").read_text()
    return re.findall(r"`([\w-]+)`", re.search(r"^\| The host \|(.*)$", page, re.MULTILINE)[1])


def copy_of_the_checkout(folder):
    for name in shell("git ls-files --cached --others --exclude-standard", ROOT, None).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    shell("git init --quiet", folder, None)
    return folder


@pytest.mark.timeout(1800)
def test_gpu_check_serves_from_the_kit(tmp_path):
    if subprocess.run(f"{OFFLINE} ip link set lo up", shell=True, capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("it needs `ip` and a network namespace")
    checkout, version = copy_of_the_checkout(tmp_path / "checkout"), "{}.{}".format(*sys.version_info)
    shell(f"make gpu-kit PYTHON={sys.executable} GPU_KIT_PYTHON={version}", checkout, None)

    python = foreign_python(tmp_path / "host", packages_of_the_host())
    host = {"PATH": f"{python.parent}:/usr/bin:/bin:/usr/sbin:/sbin", "HOME": str(tmp_path)}
    host["OMP_NUM_THREADS"] = "1"  # other tests run beside this one
    assert shell("python3 -c 'import numpy; print(numpy.__version__)'", checkout, host).startswith("2.")
    check = 'make gpu-check GPU_CHECK_FLAGS="--only served"'
    shell(f"{OFFLINE} sh -c 'ip link set lo up && {check}'", checkout, host)

    report = json.loads((checkout / "output/gpu-check/report.json").read_text())
    rows = {row["name"]: row["value"] for row in report["served"]}
    for server in "Two processes", "Shared weights":
        for request in "a picture", "an edit with think", "an answer":
            assert rows[f"{server} and Pipeline: {request}"] == "same bytes"
        assert f"{server} over Pipeline, in time: Edit 64², 3 steps" in rows
    assert rows['Two processes: kv_transfer_bytes_total{direction="load"}'] > 0
    assert rows['Shared weights: kv_transfer_bytes_total{direction="load"}'] == 0
    log = (checkout / "output/gpu-check/served.log").read_text()
    assert log.count("triton-omni: ready on") == 2
