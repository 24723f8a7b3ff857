"""Build TensorRT plans of the VAE and the ViT from the graphs that `triton-omni export` wrote."""

from pathlib import Path

import click

from triton_omni.bagel.loading.loader import choose_device
from triton_omni.cli import run
from triton_omni.export.tensorrt.building import build_plans
from triton_omni.export.tensorrt.plan_files import read_profiles
from triton_omni.settings import parse_settings

_PROFILES = Path(__file__).resolve().parents[1] / "engines" / "tensorrt-profiles.yaml"


@click.command(help=__doc__)
@click.argument("exported", type=Path, metavar="EXPORT_DIR")
@click.option("--out", type=Path, metavar="DIR", help="Default: under engines/plans, where serve looks.")
@click.option("--profiles", type=Path, default=_PROFILES, metavar="FILE", help="The sizes to build for.")
@click.option("--device", default="cuda", help="The GPU, of the kind that will run the DiT stage.")
def main(exported: Path, out: Path | None, profiles: Path, device: str) -> None:
    checked = parse_settings({"device": device}).device
    build_plans(exported, read_profiles(profiles), choose_device(checked), out)


if __name__ == "__main__":
    run(main)
