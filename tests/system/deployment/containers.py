"""Builds and runs the CPU image: with Docker where an engine answers, and otherwise with buildah."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.install import ROOT

IMAGE = "localhost/triton-omni-image-test"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "triton-omni" / "image-test"
_BUILD = ("--file", ROOT / "docker" / "Dockerfile.cpu", "--tag", IMAGE)


def run(*command, timeout=1800):
    """Return the output. Errors go to pytest's report."""
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, timeout=timeout)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout[-4000:]}"
    return done.stdout.strip()


def choose_engine():
    if shutil.which("docker") and subprocess.run(["docker", "info"], capture_output=True).returncode == 0:
        return Docker()
    return Buildah()


def pip_setting(name):
    """As this machine's pip has it, from the environment or from a file."""
    settings = dict(re.findall(r"^(\S+)='(.*)'$", run(sys.executable, "-m", "pip", "config", "list"), re.M))
    return settings.get(f":env:.{name}") or settings.get(f"global.{name}") or ""


def build_arguments(**values):
    values = {"PIP_INDEX_URL": pip_setting("index-url") or None, **values}
    values["TORCH_INDEX"] = os.environ.get("TORCH_INDEX", values.get("TORCH_INDEX"))
    return [f"--build-arg={name}={value}" for name, value in values.items() if value is not None]


class Docker:
    """Containers share the host's network, as buildah's must, so that one set of tests serves both."""

    def __init__(self):
        self._name = f"triton-omni-image-test-{secrets.token_hex(4)}"

    def build(self):
        run("docker", "build", *_BUILD, *build_arguments(), ROOT)

    def config(self):
        return json.loads(run("docker", "image", "inspect", IMAGE))[0]["Config"]

    def size(self):
        return int(run("docker", "image", "inspect", "--format={{.Size}}", IMAGE))

    def command(self, arguments, options=()):
        """Runs the entry point in the foreground."""
        return ["docker", "run", "--rm", "--network=host", "--shm-size=1g", *options, IMAGE, *arguments]

    def server_command(self, options):
        return self.command([], [f"--name={self._name}", *options])

    def beside_server(self, arguments, options=()):
        return ["docker", "exec", *options, self._name, *arguments]

    def send_sigterm(self, process):
        subprocess.run(["docker", "kill", "--signal=TERM", self._name], capture_output=True, timeout=60)

    def close(self):
        subprocess.run(["docker", "rm", "--force", self._name], capture_output=True, timeout=60)


class Buildah:
    """Needs no daemon, no registry and no overlay file system, but needs root."""

    def __init__(self):
        if os.geteuid() != 0:
            pytest.fail("no Docker engine answers, and the fallback, buildah with debootstrap, needs root")
        if missing := [tool for tool in ("buildah", "debootstrap") if not shutil.which(tool)]:
            run("apt-get", "update")
            run("apt-get", "install", "--yes", "--no-install-recommends", *missing)
        storage = ["--root", str(CACHE / "storage"), "--runroot", str(CACHE / "run")]
        self._buildah = ["buildah", "--storage-driver=vfs", *storage]
        self._container = None

    def build(self):
        values, mounts = {"BASE": self._base()}, []
        if (certificates := Path(pip_setting("cert"))).is_file():
            values["PIP_CERT"] = "/run/pip-certificates"
            mounts.append(f"--volume={certificates}:/run/pip-certificates:ro")
        if (links := pip_setting("find-links")) and Path(links).is_dir():
            values["PIP_FIND_LINKS"] = "/run/wheels"
            mounts.append(f"--volume={links}:/run/wheels:ro")
            if any(Path(links).glob("torch-*+cpu-*.whl")):
                values["TORCH_INDEX"] = ""
        options = ("--isolation=chroot", "--pull-never", "--format=docker")  # OCI has no health checks
        run(*self._buildah, "build", *options, *_BUILD, *build_arguments(**values), *mounts, ROOT)
        run(*self._buildah, "rmi", "--prune")

    def _base(self):
        """A minimal Debian, made once."""
        name = "localhost/triton-omni-base:bookworm"
        if name in run(*self._buildah, "images", "--format={{.Name}}:{{.Tag}}").split():
            return name
        tree = CACHE / "base"
        if not tree.is_dir():
            draft = CACHE / "base.partial"
            shutil.rmtree(draft, ignore_errors=True)
            mirror = os.environ.get("DEBIAN_MIRROR", "").split()
            run("debootstrap", "--variant=minbase", "bookworm", draft, *mirror)
            draft.rename(tree)
        for archive in tree.glob("var/cache/apt/archives/*.deb"):
            archive.unlink()
        reach = re.findall(r"^Acquire::(?:Check-|\w+::Proxy).*\n", run("apt-config", "dump") + "\n", re.M)
        no_caches = 'Dir::Cache::pkgcache "";\nDir::Cache::srcpkgcache "";\n'
        (tree / "etc/apt/apt.conf.d/90image-test").write_text("".join(reach) + no_caches)
        container = run(*self._buildah, "from", "scratch")
        run(*self._buildah, "add", container, tree, "/")
        run(*self._buildah, "commit", "--rm", "--format=docker", container, name)
        return name

    def config(self):
        return json.loads(run(*self._buildah, "inspect", "--type=image", IMAGE))["Docker"]["config"]

    def size(self):
        return int(run("du", "--summarize", "--bytes", run(*self._buildah, "mount", self._made())).split()[0])

    def command(self, arguments, options=()):
        return self.beside_server([*self.config()["Entrypoint"], *arguments], options)

    def server_command(self, options):
        return self.command([], options)

    def beside_server(self, arguments, options=()):
        return [*self._buildah, "run", "--isolation=chroot", *options, self._made(), "--", *arguments]

    def send_sigterm(self, process):
        """To the entry point, as an engine would."""
        for child in psutil.Process(process.pid).children(recursive=True):
            if child.name() == self.config()["Entrypoint"][0]:
                child.terminate()
                return

    def close(self):
        if self._container:
            run(*self._buildah, "rm", self._container)

    def _made(self):
        self._container = self._container or run(*self._buildah, "from", "--pull-never", IMAGE)
        return self._container
