"""`triton-omni bench`, which measures a server's speed or the demo model's quality."""

import importlib.util
import logging
import secrets
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import click

from triton_omni.api.errors import SetupError
from triton_omni.api.version import __version__
from triton_omni.bagel.files.hub import open_checkpoint
from triton_omni.cli.connection import Remote, choose_server, connect, connection_flags
from triton_omni.cli.options import read_settings
from triton_omni.client import Client
from triton_omni.pipeline.memory.fitting import precheck
from triton_omni.settings import Settings, parse_settings
from triton_omni.tools.demo import scoring

# These repeat the keys of `MEASURES`, whose module imports torch.
_MEASURES = (
    "share",
    "decode",
    "schema",
    "overhead",
    "sharing",
    "span-cache",
    "step-cache",
    "interleaving",
    "parallel",
    "memory",
    "footprint",
    "weights",
    "swap",
)
_SLOW_MEASURES = ("overload", "rollouts")  # which are not defaults
_FOR_QUALITY = ("trials", "seed", "step_cache", "url")
_FOR_SPEED = ("layers", "only", "repeats", "tokens", "out")
_NOT_FOR_ENGINES = ("layers", "only", "quality", "trials", "step_cache", "url")


@click.command()
@click.argument("subject", type=click.Choice(["engines"]), required=False, metavar="[engines]")
@click.option(
    "--layers", type=click.IntRange(1, 28), default=2, show_default=True, help="The random model's layers."
)
@click.option(
    "--only",
    type=click.Choice([*_MEASURES, *_SLOW_MEASURES]),
    multiple=True,
    help="A measure to take. Repeats. Default: all but overload and rollouts.",
)
@click.option(
    "--repeats", type=click.IntRange(1), default=2, show_default=True, help="Best of so many tries."
)
@click.option(
    "--tokens", type=click.IntRange(1), default=128, show_default=True, help="Each answer's length."
)
@click.option("--out", type=Path, default="output", show_default=True, help="The folder for the report.")
@click.option("--quality", is_flag=True, help="Score the demo model's skills instead of timing.")
@click.option("--trials", type=click.IntRange(1), default=100, show_default=True, help="Trials per skill.")
@click.option("--seed", type=int, help="The seed of the trials or the engines' prompts. Default: random.")
@click.option("--step-cache", type=click.FloatRange(0, 1), default=0, help="The trials' step_cache.")
@connection_flags
def bench(
    subject: str | None,
    layers: int,
    only: tuple[str, ...],
    repeats: int,
    tokens: int,
    out: Path,
    quality: bool,
    trials: int,
    seed: int | None,
    step_cache: float,
    url: Remote | None,
    config: Path | None,
    **values: object,
) -> None:
    """Measure a server's speed or quality. Without --model, it times random weights at BAGEL-7B's width.

    `bench engines` times TensorRT-LLM and the PyTorch engine on the same prompts, and compares their answers.
    """
    seed = secrets.randbits(32) if seed is None else seed
    if subject:
        _refuse(_NOT_FOR_ENGINES, "bench engines")
    elif quality:
        _refuse(_FOR_SPEED, "--quality")
        with connect(choose_server(url, config, values)) as client:
            _print_quality(client, trials, seed, step_cache)
        return
    else:
        _refuse(_FOR_QUALITY, "timing, which starts its own servers; add --quality")
    settings = read_settings(config, values)
    if subject:
        _require_both_engines(settings)
    if settings.model:
        _refuse(["layers"], "--model")
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()  # fail now, and not after the last measure
    except OSError as error:
        raise SetupError(f"cannot write to {out}: {error.strerror}") from None
    measures = [subject] if subject else list(dict.fromkeys(only or _MEASURES))
    _print_speed(settings, layers, measures, repeats, tokens, out, seed)


def _require_both_engines(settings: Settings) -> None:
    """Fail before torch is imported or anything is downloaded."""
    if importlib.util.find_spec("tensorrt_llm") is None:
        raise SetupError("bench engines needs TensorRT-LLM, which is not installed; run it in the GPU image")
    if not settings.model:
        raise click.UsageError("bench engines needs --model, as random weights have no answers to compare")


def _refuse(names: Sequence[str], other: str) -> None:
    for name in names:
        if click.get_current_context().get_parameter_source(name) is not click.core.ParameterSource.DEFAULT:
            raise click.UsageError(f"--{name.replace('_', '-')} does not go with {other}")


def _print_quality(client: Client, trials: int, seed: int, step_cache: float) -> None:
    click.echo(f"{trials} trials of each skill, from --seed {seed}")
    for skill in scoring.SKILLS:
        faults = scoring.find_faults(partial(client.generate, step_cache=step_cache), skill, trials, seed)
        right = trials - len(faults)
        click.echo(f"{skill:<10}{right:>5} of {trials}{right / trials:>8.1%}")
        for fault in faults[:3]:
            click.echo(f"  wrong: {fault}")


def _print_speed(
    settings: Settings, layers: int, measures: Sequence[str], repeats: int, tokens: int, out: Path, seed: int
) -> None:
    import torch  # the other commands start without it

    from triton_omni.tools.bench import report
    from triton_omni.tools.bench.engines import engines
    from triton_omni.tools.bench.measures import MEASURES
    from triton_omni.tools.bench.models import write_wide_model
    from triton_omni.tools.bench.target import BenchTarget

    with tempfile.TemporaryDirectory() as folder:
        if not (model := settings.model):
            write_wide_model(Path(folder), layers)
            settings = settings.model_copy(update={"model": folder})
        config = open_checkpoint(settings, precheck(settings)).config
        target = BenchTarget(
            config, settings, lambda own: connect(parse_settings(dict(own))), repeats, tokens
        )
        device = target.device("dit")
        setup = {
            "version": __version__,
            "model": model or "random weights",
            "width": config.transformer.width,
            "layers": config.transformer.layers,
            "precision": settings.precision,
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            "threads": torch.get_num_threads(),
            "torch": torch.__version__,
        }
        if "engines" in measures:
            setup["seed"] = seed
        click.echo(", ".join(f"{name} {value}" for name, value in setup.items()) + f"\n\n{report.HEADING}")
        logging.getLogger("triton_omni").setLevel(logging.WARNING)  # its notices would break up the table
        results = []
        try:
            for name in measures:
                for result in engines(target, seed) if name == "engines" else MEASURES[name](target):
                    click.echo(result)
                    results.append(result)
        finally:  # a late failure keeps the earlier figures
            click.echo("".join(f"\nWrote {path}" for path in report.write_report(out, setup, results)))
