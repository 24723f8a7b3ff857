"""Put NVIDIA's perf_analyzer, with the libraries that it needs, in the folder given.

It is taken from the tritonclient 2.51.0 wheel: later builds need glibc 2.38, and installing that wheel
would downgrade protobuf.
"""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from triton_omni.serving.launcher.installation import pytriton_folder

_LIBRARIES = {"libb64.so.0d": "libb64-*", "libcudart.so.12": "libcudart-*"}


def fetch(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, pattern in _LIBRARIES.items():
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(next((pytriton_folder().parent / "nvidia_pytriton.libs").glob(pattern)))
    with tempfile.TemporaryDirectory() as downloads:
        download = ["download", "--quiet", "--no-deps", "--dest", downloads, "tritonclient==2.51.0"]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        with zipfile.ZipFile(next(Path(downloads).glob("*.whl"))) as wheel:
            binary = wheel.read("tritonclient-2.51.0.data/data/bin/perf_analyzer")
    (folder / "perf_analyzer").write_bytes(binary)
    (folder / "perf_analyzer").chmod(0o755)


if __name__ == "__main__":
    fetch(Path(sys.argv[1]))
