"""Writes pip's lists for adding triton-omni to an image without disturbing what the image holds."""

import os
import re
import shutil
import sys
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

# Built against each other, so no other version will do.
_FROZEN = re.compile(r"(torch|tensorrt|nvidia|cuda|flashinfer).*|triton|tritonserver|numpy")
_COME_WITH_A_SERVER = ("nvidia-pytriton", "numpy")  # its Python backend decides which numpy works
_FOR_TENSORRT_LLM = "openai>=2,<3"  # it imports PartReasoningText, which the base's openai 1.107 lacks
# TensorRT-LLM pins 0.7 for its own guided decoding, which we never switch on. It can import ours too.
_REPLACED = "llguidance"


def requirements(declared: Iterable[str], installed: Mapping[str, str], has_server: bool) -> list[str]:
    """torch is left out, or pip would try to complete a vendor's build with packages from the index."""
    wanted = [_FOR_TENSORRT_LLM] if "tensorrt-llm" in installed else []
    for requirement in map(Requirement, declared):
        if requirement.name == "torch":
            if not _is_met(requirement, installed):
                sys.exit(f"the base image must have {requirement}; it has {installed.get('torch', 'none')}")
        elif not (has_server and requirement.name in _COME_WITH_A_SERVER):
            wanted.append(str(requirement))
    return wanted


def constraints(installed: Mapping[str, str], needs: Iterable[str]) -> list[str]:
    """Hold the GPU stack at its versions, and keep true every need of the image's packages that is true."""
    lines = {f"{name}=={version}" for name, version in installed.items() if _FROZEN.fullmatch(name)}
    for need in needs:
        try:
            requirement = Requirement(need)
        except InvalidRequirement:
            continue
        applies = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
        if (
            applies
            and requirement.name != _REPLACED
            and requirement.specifier
            and _is_met(requirement, installed)
        ):
            lines.add(f"{canonicalize_name(requirement.name)}{requirement.specifier}")
    return sorted(lines)


def _is_met(requirement: Requirement, installed: Mapping[str, str]) -> bool:
    version = installed.get(canonicalize_name(requirement.name))
    return version is not None and requirement.specifier.contains(version, prereleases=True)


def main(project: Path, folder: Path) -> None:
    import tomllib  # both images have it, but the tests also run on Python 3.10

    # Of two copies, the one earlier on the path is the one in use.
    found = {canonicalize_name(package.name): package for package in reversed([*metadata.distributions()])}
    installed = {str(name): package.version for name, package in found.items()}
    needs = [need for package in found.values() for need in package.requires or ()]
    server = shutil.which("tritonserver", path=f"{os.environ['PATH']}:/opt/tritonserver/bin")
    described = tomllib.loads(project.read_text())["project"]
    declared = [*described["dependencies"], *described["optional-dependencies"]["mooncake"]]
    (folder / "requirements.txt").write_text("\n".join(requirements(declared, installed, bool(server))))
    (folder / "constraints.txt").write_text("\n".join(constraints(installed, needs)))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
