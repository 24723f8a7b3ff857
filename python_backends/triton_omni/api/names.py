"""The names of Triton's models: a deployment's name for its ensemble, and NAME_PART for the others."""

import re

from triton_omni.api.errors import SetupError, quote

DEFAULT_NAME = "bagel"
PARTS = ("preprocess", "coordinator", "postprocess", "stream", "ar", "dit", "adapters")


def checked_name(name: str) -> str:
    """Refuse a name that is unsafe in a path, a URL or one of Triton's unquoted shell commands."""
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9][\w.-]{0,63}", name, re.ASCII)):
        rule = "up to 64 ASCII letters, digits and any of _.-, and start with a letter or a digit"
        raise SetupError(f"name is {quote(name)}: must be {rule}")
    prefix, _, ending = name.rpartition("_")
    # Few servers have the model `adapters`, and `render` refuses a collision with it.
    if prefix and ending in PARTS and ending != "adapters":
        raise SetupError(f"name is {quote(name)}, which is one of {prefix}'s models; leave out _{ending}")
    return name
