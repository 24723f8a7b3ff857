"""Serve BAGEL on NVIDIA Triton Inference Server. The names in `__all__` are the whole public API."""

from typing import TYPE_CHECKING

from triton_omni.api.errors import InvalidArgument, Overloaded, RequestError, SetupError, StageFailed, Timeout
from triton_omni.api.result import Result, Trajectory, Update
from triton_omni.api.version import __version__ as __version__
from triton_omni.client import Client

if TYPE_CHECKING:
    from triton_omni.pipeline import Pipeline

__all__ = [
    "Client",
    "InvalidArgument",
    "Overloaded",
    "Pipeline",
    "RequestError",
    "Result",
    "SetupError",
    "StageFailed",
    "Timeout",
    "Trajectory",
    "Update",
]


def __getattr__(name: str) -> "type[Pipeline]":
    if name != "Pipeline":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from triton_omni.pipeline import Pipeline  # a client does without the model's libraries

    return Pipeline
