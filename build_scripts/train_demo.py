"""Train the bundled miniature BAGEL. The defaults are the recipe of the committed weights.

Run `python -m build_scripts.train_demo` in the repository's root. Run it again to resume.
"""

import logging
from pathlib import Path
from random import Random

import click
import torch
from tokenizers import Tokenizer
from torch import Tensor

from build_scripts.demo_training.autoencoder import train_vae
from build_scripts.demo_training.examples import Examples
from build_scripts.demo_training.interleaving import InterleavedExamples
from build_scripts.demo_training.latent_pool import LatentPool
from build_scripts.demo_training.loop import Phase, train
from build_scripts.demo_training.network import Network
from build_scripts.demo_training.vocabulary import markers_of, train_tokenizer
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.loading.writer import write_checkpoint
from triton_omni.bagel.spec.config import BagelConfig, TransformerConfig, VaeConfig, VitConfig

CONFIG = BagelConfig(
    transformer=TransformerConfig(
        layers=4,
        width=128,
        mlp_width=384,
        heads=2,
        kv_heads=1,
        head_size=64,
        vocabulary=896,
        context=4096,
        rope_theta=1e6,
        norm_eps=1e-6,
    ),
    vit=VitConfig(layers=2, width=64, mlp_width=128, heads=2, patch=14, grid=4),
    vae=VaeConfig(widths=(32, 32, 32, 64), blocks=1, channels=16),
    latent_grid=4,
)
_LEARNING_RATE, _FINE_TUNING_RATE = 3e-3, 1e-3

_ROOT = Path(__file__).parents[1]
_FOLDER = click.Path(file_okay=False, path_type=Path)
_COUNT = click.IntRange(min=1)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--out", type=_FOLDER, default=_ROOT / "python_backends/triton_omni/bagel/demo/checkpoint")
@click.option("--state", type=_FOLDER, default=_ROOT / "build/demo", help="Where progress is saved.")
@click.option("--seed", default=0)
@click.option("--vae-steps", type=_COUNT, default=3000)
@click.option("--steps", type=_COUNT, default=5500, help="Of the transformer.")
@click.option("--interleaving-steps", type=_COUNT, default=2000, help="Of the last phase.")
@click.option("--sources", type=_COUNT, default=1500, help="Figures encoded for the edits.")
@click.option("--save-every", type=_COUNT, default=100)
@click.option("--threads", type=_COUNT, default=1, help="Another number rounds differently.")
def main(
    out: Path,
    state: Path,
    seed: int,
    vae_steps: int,
    steps: int,
    interleaving_steps: int,
    sources: int,
    save_every: int,
    threads: int,
) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)

    vae = train_vae(CONFIG.vae, Phase("vae", vae_steps, _LEARNING_RATE, seed, state, save_every))
    pool = LatentPool(vae, sources, seed)
    tokenizer = train_tokenizer(CONFIG.transformer.vocabulary, seed)
    torch.manual_seed(seed)
    network = Network(CONFIG, markers_of(tokenizer))

    # A phase may resume only after the same earlier phases, so their settings name its folder.
    folder = state / f"vae{vae_steps}-sources{sources}"
    phase = Phase("transformer", steps, _LEARNING_RATE, seed, folder, save_every)
    _train_on(Examples, network, tokenizer, pool, phase)
    network.image.vae = vae
    base = folder / f"base-seed{seed}-{steps}steps"
    _write(base, network, tokenizer)
    phase = Phase("interleaving", interleaving_steps, _FINE_TUNING_RATE, seed, base, save_every)
    _fine_tune(Checkpoint(base), sources, phase, out)


def _fine_tune(base: Checkpoint, sources: int, phase: Phase, out: Path) -> None:
    """Start from a written checkpoint, so that this phase needs nothing else of the earlier ones."""
    tokenizer = Tokenizer.from_file(str(base.file("tokenizer.json")))
    network = Network(CONFIG, markers_of(tokenizer))
    network.read(base)
    pool = LatentPool(network.image.vae.requires_grad_(False), sources, phase.seed)
    _train_on(InterleavedExamples, network, tokenizer, pool, phase)
    _write(out, network, tokenizer)


def _train_on(
    kind: type[Examples], network: Network, tokenizer: Tokenizer, pool: LatentPool, phase: Phase
) -> None:
    def losses(progress: float, random: Random) -> dict[str, Tensor]:
        return network.losses(list(kind(CONFIG, tokenizer, pool, random).leaves()))

    train(network, losses, phase)


def _write(folder: Path, network: Network, tokenizer: Tokenizer) -> None:
    write_checkpoint(folder, network.text, network.image, torch.bfloat16)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)


if __name__ == "__main__":
    main()
