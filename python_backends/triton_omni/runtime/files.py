"""Where what is worked out once is kept between runs."""

import errno
import os
from pathlib import Path


def cache_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    try:
        return (base if base.is_absolute() else Path.home() / ".cache") / "triton-omni"
    except RuntimeError:  # a container's user may be in no passwd file
        raise FileNotFoundError(errno.ENOENT, "this user has no home folder") from None
