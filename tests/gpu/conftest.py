"""These tests use a GPU if there is one. Otherwise the fused kernels run in Triton's interpreter."""

from unittest import mock

import pytest
from triton.runtime import interpreter

from triton_omni.bagel.loading.loader import choose_device


@pytest.fixture(scope="session")
def device():
    return choose_device(None)


@pytest.fixture(scope="package", autouse=True)
def quicker_interpreter():
    """The interpreter patches its language again at each call within a kernel. Once a launch is enough."""
    patch_language, run, patched = interpreter._patch_lang, interpreter.InterpretedFunction.run, set()

    def launch(*arguments, **options):
        patched.clear()
        return run(*arguments, **options)

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch_language(function)

    with (
        mock.patch.object(interpreter, "_patch_lang", patch_once),
        mock.patch.object(interpreter.InterpretedFunction, "run", launch),
    ):
        yield
