"""Finds a `tritonserver`, and prepares it to run our models."""

import importlib.util
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from triton_omni.api.errors import SetupError
from triton_omni.runtime import address_space
from triton_omni.runtime.files import memory_file, path_of
from triton_omni.serving.common.numpy_check import check_numpy

_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
# Paths are bytes, as Triton's Python takes file names to be ASCII.
_PREAMBLE = """import os, site, sys
for _folder in {sites!r}:
    site.addsitedir(os.fsdecode(_folder))
sys.path[:] = dict.fromkeys([*map(os.fsdecode, {folders!r}), *sys.path])
"""
_STACK_BYTES = 8 << 20
_FORM = b"application/x-www-form-urlencoded\0"
_NO_TYPE = b"\n" + _FORM[1:]  # no header's value has a line break


@dataclass(frozen=True)
class Installation:
    command: list[str]
    environment: dict[str, str]
    preamble: str = ""  # code that each model's script must run first
    substitute: Path | None = None  # a program that runs in place of `command[0]`

    @property
    def program(self) -> Path:
        return self.substitute or Path(self.command[0])

    def has_flag(self, flag: str) -> bool:
        return flag.encode() in self._usage

    def flags_without_pools(self, gpus: int) -> list[str]:
        """Our models' tensors stay on the CPU, and by default Triton takes memory on every GPU for them."""
        flags = [f"--cuda-memory-pool-byte-size={index}:0" for index in range(gpus)]
        flags += ["--pinned-memory-pool-byte-size=0", "--enable-peer-access=false"]
        return [flag for flag in flags if self.has_flag(flag.partition("=")[0])]

    @cached_property
    def _usage(self) -> bytes:
        usage = subprocess.run(
            [self.program, "--help"], env=self.environment, capture_output=True, timeout=60, check=False
        )
        return usage.stdout + usage.stderr


def find_tritonserver(scratch: Path) -> Installation:
    """Prefer an installed server to the one in nvidia-pytriton, which needs links in `scratch`."""
    # The Python backend finds its packages through the first `python3` on PATH.
    search_path = os.environ.get("PATH", os.defpath)
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{search_path}"}
    environment.pop("AIP_MODE", None)  # if it is set, Triton opens Vertex AI's port on every address
    installed = shutil.which("tritonserver", path=f"{search_path}:/opt/tritonserver/bin")
    if installed and not (Path(installed).resolve().parents[1] / "python_backend_stubs").is_dir():
        return Installation([installed], environment)

    root = Path(installed).resolve().parents[1] if installed else pytriton_folder() / "tritonserver"
    stub = root / "python_backend_stubs" / _VERSION / "triton_python_backend_stub"
    if not stub.is_file():
        raise SetupError(f"nvidia-pytriton has no Python backend for Python {_VERSION}")
    check_numpy(stub)
    backend = root / "backends" / "python"
    _link(scratch / "backends/python", stub, backend / "libtriton_python.so")
    _link(scratch / "backends/python", backend / "triton_python_backend_utils.py")
    _link(scratch / "lib", _libpython())
    libraries = f"{scratch}/lib", os.environ.get("LD_LIBRARY_PATH")
    environment["LD_LIBRARY_PATH"] = ":".join(filter(None, libraries))
    # This server embeds DCGM 3, which loads the host's NVSwitch module, and that can crash Triton.
    flags = f"--backend-directory={scratch}/backends", "--allow-gpu-metrics=false"
    return Installation([f"{root}/bin/tritonserver", *flags], environment, _our_search_path())


def pytriton_folder() -> Path:
    package = importlib.util.find_spec("pytriton")
    if package is None or package.origin is None:
        raise SetupError("there is no tritonserver on PATH; install Triton, or `pip install nvidia-pytriton`")
    return Path(package.origin).parent


def _libpython() -> Path:
    """Find this interpreter's library. Another build's breaks extension modules; with none, Triton hangs."""
    name = f"libpython{_VERSION}.so.1.0"
    folders = [Path(sysconfig.get_config_var("LIBDIR") or "/usr/lib"), Path(sys.base_prefix) / "lib"]
    for folder in folders:
        for library in (folder / name, folder / (sysconfig.get_config_var("MULTIARCH") or "") / name):
            if library.is_file():
                return library
    raise SetupError(
        f"{name} is not in {folders[0]}, and Triton needs it: install libpython{_VERSION}, "
        "or use a Python that was built with --enable-shared"
    )


def _our_search_path() -> str:
    """The bundled server's Python ignores PYTHONPATH and the user's site-packages, so each model is told."""
    # Python puts the script's folder or the working folder first, and neither is for the models.
    folders = sys.path if getattr(sys.flags, "safe_path", False) else sys.path[1:]
    sites = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return _PREAMBLE.format(sites=list(map(os.fsencode, sites)), folders=list(map(os.fsencode, folders)))


def _link(folder: Path, *targets: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for target in targets:
        (folder / target.name).symlink_to(target)


@contextmanager
def safe_from_forms(
    found: Installation, scratch: Path, body_bytes: int
) -> Iterator[tuple[Installation, int]]:
    """Yield a server that a large body from `curl -d` cannot crash, and the stack size to start it with.

    curl labels that body as a form. Triton's HTTP library copies a form twice onto a thread's stack to parse
    it, and Triton then ignores the result. No flag turns this off, and all 240 threads get the same stack.

    So this patches a copy in memory to recognise no form; start it within the block. If the copy cannot run,
    as with a wrapper script, it yields the original with stacks that hold `body_bytes` twice.
    """
    original, link = found.program, scratch / "tritonserver"
    with ExitStack() as files:
        try:
            code = original.read_bytes()
            copy = files.enter_context(memory_file(link.name))  # /dev/shm and /tmp often forbid programs
            path_of(copy).write_bytes(code.replace(_FORM, _NO_TYPE))
            link.symlink_to(path_of(copy))  # a process is named after the path that started it
            environment = _with_libraries(found.environment, code, original.resolve().parent)
            patched = replace(found, environment=environment, substitute=link)
            works = _FORM in code and patched.has_flag("--model-repository")
        except (OSError, subprocess.TimeoutExpired):
            works = False
        large = _STACK_BYTES + 2 * body_bytes
        if works:  # nested JSON takes stack too, so stacks are small only under `ulimit -v`
            yield patched, _STACK_BYTES if address_space.limit() else large
        else:
            yield found, large


def _with_libraries(environment: dict[str, str], code: bytes, origin: Path) -> dict[str, str]:
    """Name the libraries' folders. The original finds them relative to its own, but the copy has none."""
    tails = re.findall(rb"\$\{?ORIGIN\}?([^:\0]*)", code)
    folders = [os.path.normpath(f"{origin}{os.fsdecode(tail)}") for tail in tails]
    folders.append(environment.get("LD_LIBRARY_PATH", ""))
    return {**environment, "LD_LIBRARY_PATH": ":".join(filter(None, folders))}
