"""Serve BAGEL on NVIDIA Triton Inference Server. The names in `__all__` are the whole public API."""

__version__ = "0.1.0"

from triton_omni.client import Client
from triton_omni.errors import InvalidArgument, Overloaded, RequestError, SetupError, StageFailed, Timeout
from triton_omni.pipeline import Pipeline
from triton_omni.result import Result, Update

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
    "Update",
]
