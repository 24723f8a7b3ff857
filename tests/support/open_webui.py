"""The docs' recipe for Open WebUI, as a shell reads it."""

import re
import subprocess

from tests.support.install import ROOT

_STAND_IN = 'open-webui() { export ARGUMENTS="$*"; }'


def recipe():
    """The variables that it exports, and as `ARGUMENTS` those of `open-webui`, which does not run."""
    page = (ROOT / "docs/clients.md").read_text()
    script = re.search(r"## Open WebUI\n.*?```sh\n(.*?)```", page, re.DOTALL)[1]
    command = ["bash", "--norc", "-euc", f"{_STAND_IN}\n{script}\nenv"]
    lines = subprocess.check_output(command, env={}, text=True, timeout=30).splitlines()
    return dict(line.split("=", 1) for line in lines)
