"""`batch` and `generate` in this process, with any object's `generate` in place of a server's."""

import json
from contextlib import nullcontext
from importlib import import_module
from unittest.mock import patch

from click.testing import CliRunner

from tests.support.install import ROOT

STORED = ROOT / "tests/stored/batch_1"
URL = "--url=127.0.0.1:1"  # never called


def run(name, open_client, *arguments, **options):
    """`open_client()` gives a context manager, and is called only if the command needs a server."""
    module = import_module(f"triton_omni.cli.{'batch.command' if name == 'batch' else name}")
    with patch.object(module, "connect", lambda *_: open_client()):
        return CliRunner().invoke(getattr(module, name), list(map(str, arguments)), **options)


def run_with(client, name, *arguments, **options):
    return run(name, lambda: nullcontext(client), URL, *arguments, **options)


def made(done):
    """How many outputs a batch made, which must have succeeded."""
    assert done.exit_code == 0, repr(done.exception)
    return int(done.stderr.splitlines()[-1].split()[0])


def results(folder):
    return [json.loads(row) for row in (folder / "results.jsonl").read_bytes().splitlines()]


def outputs(folder):
    """Every file but the records, by its path in the folder."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "results.jsonl")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
