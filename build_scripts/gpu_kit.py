"""`make gpu-kit`: packs the Triton server, and the packages that a GPU host lacks, into one archive."""

import argparse
import lzma
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from build_scripts.gpu_check.kit import KIT, ROOT, archive_name

LIMIT_BYTES = 64 << 20  # This covers the kit and the checkout, so that one transfer carries both.

_WITH_REQUIREMENTS = (
    "numpy==1.26.4",  # the server's Python backend needs numpy 1
    "ml-dtypes==0.5.4",  # onnx imports it, and later releases need numpy 2
    "tritonclient==2.51.0",  # later releases demand the newest grpcio and protobuf
    "msgspec",
    "pydantic<3",
)
_ALONE = ("nvidia-pytriton==0.7.0", "pillow-heif", "llguidance<2")
_PLATFORMS = (
    "manylinux_2_35_x86_64",
    "manylinux_2_31_x86_64",
    "manylinux_2_28_x86_64",
    "manylinux2014_x86_64",
)
_UNUSED = ("bin", "numpy/**/tests", "nvidia_pytriton.libs/libpython3*", "pytriton")
_WITH_DEBUG_SYMBOLS = ("ml_dtypes/*.so", "rapidjson*.so")
_FILTERS = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 6}]


def _install(site: Path, python: str) -> None:
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"]
    command += [f"--target={site}", f"--python-version={python}", "--only-binary=:all:"]
    command += [f"--platform={platform}" for platform in _PLATFORMS]
    subprocess.run([*command, *_WITH_REQUIREMENTS], check=True)
    subprocess.run([*command, "--no-deps", *_ALONE], check=True)


def _trim(site: Path, python: str) -> None:
    """Delete unused files. pytriton's server stays at its path, from which it finds its libraries."""
    server = site / "pytriton/tritonserver"
    kept = [server / part for part in ("bin", "backends/python", f"python_backend_stubs/{python}")]
    for path in [path for pattern in _UNUSED for path in site.glob(pattern)]:
        for file in [path, *path.rglob("*")]:
            if file.is_file() and file.parent not in kept:
                file.unlink()
    (site / "pytriton/__init__.py").touch()
    extensions = [path for pattern in _WITH_DEBUG_SYMBOLS for path in site.glob(pattern)]
    subprocess.run(["strip", "--strip-debug", *extensions], check=True)
    # These 29 MB of locales serve only the XML parser of a model repository in the cloud, so a stub will do.
    (locales,) = site.glob("nvidia_pytriton.libs/libicudata-*")
    command = ["cc", "-shared", f"-Wl,-soname,{locales.name}", "-o", str(locales), "-x", "c", "-"]
    subprocess.run(command, input=b"const char icudt70_dat[64];", check=True)


def _pack(site: Path, archive: Path) -> None:
    with lzma.open(archive, "wb", filters=_FILTERS) as packed, tarfile.open(fileobj=packed, mode="w") as tar:
        for file in sorted(filter(Path.is_file, site.rglob("*"))):
            tar.add(file, file.relative_to(site))


def checkout_bytes(root: Path) -> int:
    """Return the size of the files that git tracks or does not ignore."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(command, cwd=root, stdout=subprocess.PIPE, text=True, check=True).stdout
    return sum(path.stat().st_size for name in names.split("\0") if (path := root / name).is_file())


def check_size(kit_bytes: int, tree_bytes: int) -> str:
    """Return the sizes in words, or exit with them if they are over the limit."""
    sizes = f"the kit has {kit_bytes / 2**20:.1f} MiB and the checkout {tree_bytes / 2**20:.1f} MiB"
    if (excess := kit_bytes + tree_bytes - LIMIT_BYTES) > 0:
        sys.exit(f"gpu-kit: {sizes}, which is {excess} bytes over the limit of {LIMIT_BYTES >> 20} MiB")
    return f"{sizes}, of {LIMIT_BYTES >> 20} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(prog="gpu-kit", description="Pack what an offline GPU host lacks.")
    parser.add_argument("python", choices=("3.10", "3.11", "3.12"), help="the host's version of Python")
    python = parser.parse_args().python
    tree_bytes = checkout_bytes(ROOT)
    with tempfile.TemporaryDirectory() as scratch:
        site, archive = Path(scratch, "site"), Path(scratch, archive_name(python))
        _install(site, python)
        _trim(site, python)
        _pack(site, archive)
        shutil.rmtree(KIT, ignore_errors=True)
        KIT.mkdir()
        kit = Path(shutil.move(archive, KIT))
    print(f"Wrote {kit}: {check_size(kit.stat().st_size, tree_bytes)}")


if __name__ == "__main__":
    main()
