"""Soak one `serve` with requests, outages and changes of an adapter: python -m tests.system.soak"""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.support import reference, small
from tests.system.soak.run import run
from triton_omni.bagel.loading.writer import write_random_checkpoint


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--share-weights", action="store_true", help="with KV on the device, as on one GPU")
    options = parser.parse_args()
    if options.requests < 10:
        parser.error("--requests must be at least 10")
    with tempfile.TemporaryDirectory() as folder:
        write_random_checkpoint(
            base := Path(folder, "base"), small.CONFIG, reference.CHECKPOINT / "tokenizer.json"
        )
        violations = run(base, Path(folder), options.requests, options.seed, options.share_weights)
    sys.exit("\n".join(f"VIOLATION: {line}" for line in violations) or None)


if __name__ == "__main__":
    main()
