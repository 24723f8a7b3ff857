"""`triton-omni bench`."""

import secrets
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import click

from triton_omni.cli.connection import connect, connection_flags
from triton_omni.cli.options import read_settings
from triton_omni.client import Client
from triton_omni.demo import scoring


@click.command()
@click.option("--quality", is_flag=True, help="Score the demo model's four skills instead of timing.")
@click.option("--trials", type=click.IntRange(1), default=100, show_default=True, help="For each skill.")
@click.option("--seed", type=int, help="Chooses the trials. Default: fresh ones.")
@click.option(
    "--layers", type=click.IntRange(1, 28), default=2, show_default=True, help="Of the timed model."
)
@connection_flags
def bench(
    quality: bool,
    trials: int,
    seed: int | None,
    layers: int,
    url: str | None,
    config: Path | None,
    **values: object,
) -> None:
    """Measure speed on random weights at BAGEL-7B's width, or the demo model's quality, through a server."""
    if quality:
        with connect(url, config, values) as client:
            _print_quality(client, trials, secrets.randbits(32) if seed is None else seed)
    elif url or read_settings(config, values).model:
        raise click.UsageError("--url and --model go with --quality; speed is measured on random weights")
    else:
        _print_speed(layers, config, values)


def _print_quality(client: Client, trials: int, seed: int) -> None:
    click.echo(f"{trials} trials of each skill, from --seed {seed}")
    for skill in scoring.SKILLS:
        score = scoring.score(client.generate, trials, seed, [skill])[skill]
        click.echo(f"{skill:<6}{score.right:>5} of {score.trials}{score.share:>8.1%}")
        for fault in score.faults[:3]:
            click.echo(f"  wrong: {fault}")


def _print_speed(layers: int, config: Path | None, values: Mapping[str, object]) -> None:
    # These import torch, which the other commands do without.
    from triton_omni.bagel.loader import choose_device
    from triton_omni.bench.share import BAGEL_7B, ShareBenchmark

    settings, benchmark = read_settings(config, values), ShareBenchmark(replace(BAGEL_7B, layers=layers))
    device = choose_device(settings.dit_device or settings.device)
    click.echo(
        f"BAGEL-7B's width, {layers} layers, {settings.dtype}, {benchmark.side} pixels square, on {device}"
    )
    with tempfile.TemporaryDirectory() as folder:
        benchmark.write_model(Path(folder))
        with connect(None, config, {**values, "model": folder}) as client:
            # Where a CPU only emulates bfloat16, float32's rate is the honest limit.
            rates: dict[str, float] = {
                dtype: benchmark.linear_rate(device, dtype) for dtype in (settings.dtype, "float32")
            }
            for dtype, rate in rates.items():
                click.echo(f"linear in {dtype}: {rate / 1e9:.0f} GFLOPS")
            for measured in benchmark.measure(client, rates):
                shares = ", ".join(
                    f"{share:.0%} of {dtype}'s rate" for dtype, share in measured.shares.items()
                )
                click.echo(f"{measured.request}: {measured.seconds:.1f} s, {shares}")
