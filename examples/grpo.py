"""Flow-GRPO on the demo model: a server draws the rollouts, and this script trains an adapter on them.

The prompts leave the colour open, and the reward asks for blue. Each iteration uploads the adapter and draws
a group of pictures for each prompt. It then makes the noisy updates behind the better pictures more likely.

    python examples/grpo.py
"""

import argparse
import random
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from importlib.resources import files
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from safetensors.torch import load, save
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional

from triton_omni import Client, Result

CHECKPOINT = files("triton_omni") / "bagel/demo/checkpoint"
LAYERS, HEAD_SIZE, ROPE_THETA, NORM_EPS = 4, 64, 1e6, 1e-6  # as in its llm_config.json

PROMPTS = ["a circle", "a square", "a triangle"]
POINTS, SHIFT, TEXT_SCALE = 6, 3.0, 4.0
NOISE_LEVEL, NOISY_UPDATES = 0.7, 3  # the first updates, in which the model chooses the colour
GROUP_SIZE, RANK, CLIP = 16, 4, 1e-3
ADAPTER = "grpo"


def reward(result: Result) -> float:
    """The share of the shape's pixels that are blue. A blank picture earns nothing."""
    pixels = np.asarray(result.image, dtype=int)
    shape = pixels.min(-1) < 128
    blue = pixels[..., 2] > pixels[..., :2].max(-1) + 64
    return float((shape & blue).sum() / max(shape.sum(), 1))


class Policy:
    """The demo model's velocity, as a differentiable function of an adapter on the image expert."""

    def __init__(self) -> None:
        self.tokenizer = Tokenizer.from_str((CHECKPOINT / "tokenizer.json").read_text("utf-8"))
        stored = load((CHECKPOINT / "ema.safetensors").read_bytes())
        self.weights = {name: stored[name].float() for name in sorted(stored)}  # `load` varies their order
        self.adapter: dict[str, Tensor] = {}
        for name, weight in self.weights.items():
            if "_moe_gen" in name and weight.ndim == 2:
                module, (rows, columns) = name.removesuffix(".weight"), weight.shape
                a, b = torch.randn(RANK, columns) / columns**0.5, torch.zeros(rows, RANK)
                self.adapter[f"{module}.lora_A.weight"] = a.requires_grad_()
                self.adapter[f"{module}.lora_B.weight"] = b.requires_grad_()

    def guided_velocity(self, prompt: str, latents: Tensor, times: Tensor) -> Tensor:
        """`latents` are `[batch, patches, 64]`, and `times` are `[batch, 1, 1]`."""
        plain = self.velocity(f"<|im_start|>{prompt}<|im_end|>", latents, times)
        unprompted = self.velocity("", latents, times)
        guided = unprompted + TEXT_SCALE * (plain - unprompted)
        ratio: Tensor = plain.norm(dim=(1, 2), keepdim=True) / (guided.norm(dim=(1, 2), keepdim=True) + 1e-8)
        return guided * ratio.clamp(max=1)

    def velocity(self, context: str, latents: Tensor, times: Tensor) -> Tensor:
        # The text expert takes the context and the picture's two markers. The image expert takes the patches.
        ids = self.tokenizer.encode(f"{context}<|vision_start|><|vision_end|>").ids
        text = self.weights["language_model.model.embed_tokens.weight"][ids].expand(len(latents), -1, -1)
        angles = times * 10_000 ** -(torch.arange(128) / 128)
        timing = self.linear(torch.cat([angles.cos(), angles.sin()], -1), "time_embedder.mlp.0")
        timing = self.linear(functional.silu(timing), "time_embedder.mlp.2")
        patches = self.linear(latents, "vae2llm") + timing + self.weights["latent_pos_embed.pos_embed"]
        x = torch.cat([text, patches], 1)

        # The markers and the patches share one position, so they all see each other.
        positions = torch.arange(x.shape[1]).clamp(max=len(ids) - 2)
        for layer in range(LAYERS):
            x = self.layer(x, f"language_model.model.layers.{layer}", positions, len(ids))
        return self.linear(self.norm(x[:, len(ids) :], "language_model.model.norm_moe_gen"), "llm2vae")

    def layer(self, x: Tensor, layer: str, positions: Tensor, texts: int) -> Tensor:
        def routed(apply: Callable[[Tensor, str], Tensor], x: Tensor, name: str) -> Tensor:
            text, image = f"{layer}.{name}", f"{layer}.{name}_moe_gen"
            return torch.cat([apply(x[:, :texts], text), apply(x[:, texts:], image)], 1)

        def rotated(x: Tensor) -> Tensor:
            angles = positions[:, None, None] * ROPE_THETA ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
            a, b = x.chunk(2, -1)
            return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)

        normed = routed(self.norm, x, "input_layernorm")
        q, k, v = (
            routed(self.linear, normed, f"self_attn.{part}_proj").unflatten(-1, (-1, HEAD_SIZE))
            for part in "qkv"
        )
        q = rotated(routed(self.norm, q, "self_attn.q_norm"))
        k = rotated(routed(self.norm, k, "self_attn.k_norm"))
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        visible = positions[:, None] >= positions
        attended = functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
        x = x + routed(self.linear, attended.transpose(1, 2).flatten(2), "self_attn.o_proj")
        return x + routed(self.mlp, routed(self.norm, x, "post_attention_layernorm"), "mlp")

    def mlp(self, x: Tensor, name: str) -> Tensor:
        gate, up = self.linear(x, f"{name}.gate_proj"), self.linear(x, f"{name}.up_proj")
        return self.linear(functional.silu(gate) * up, f"{name}.down_proj")

    def norm(self, x: Tensor, name: str) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], NORM_EPS)

    def linear(self, x: Tensor, name: str) -> Tensor:
        y = functional.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))
        if f"{name}.lora_A.weight" in self.adapter:
            y = y + x @ self.adapter[f"{name}.lora_A.weight"].T @ self.adapter[f"{name}.lora_B.weight"].T
        return y


class Group(NamedTuple):
    prompt: str
    rewards: Tensor  # [samples]
    latents: Tensor  # [samples, updates + 1, patches, 64]
    log_probs: Tensor  # [samples, updates], as the server computed them


def draw(client: Client, prompt: str, seed: int, **inputs: Any) -> list[Result]:
    inputs |= {"num_inference_steps": POINTS, "timestep_shift": SHIFT}
    inputs |= {"cfg_text_scale": TEXT_SCALE, "cfg_interval": (0, 1), "cfg_renorm_type": "global"}
    return client.generate_many(prompt, n=GROUP_SIZE, seed=seed, **inputs)


def upload(client: Client, policy: Policy) -> str:
    return client.load_adapter(ADAPTER, save(policy.adapter), config={"lora_alpha": RANK})  # a scale of 1


def roll_out(client: Client, prompt: str, seed: int, digest: str) -> Group:
    results = draw(client, prompt, seed, lora=ADAPTER, noise_level=NOISE_LEVEL, sde_window=(0, NOISY_UPDATES))
    if any(result.info["lora"]["digest"] != digest for result in results):
        raise RuntimeError(f"another client has replaced the adapter {ADAPTER!r}")
    trajectories = [result.trajectory for result in results if result.trajectory]
    latents = torch.tensor(np.stack([each.latents for each in trajectories]))
    log_probs = torch.tensor(np.stack([each.log_probs for each in trajectories]))
    return Group(prompt, torch.tensor([reward(result) for result in results]), latents, log_probs)


def log_probs(policy: Policy, group: Group) -> Tensor:
    """How likely the policy is to make the group's noisy updates, without the Gaussian's constant terms."""
    even = torch.linspace(1, 0, POINTS)
    schedule = SHIFT * even / (1 + (SHIFT - 1) * even)
    t = schedule[:NOISY_UPDATES].repeat(GROUP_SIZE)[:, None, None]
    dt = schedule.diff()[:NOISY_UPDATES].repeat(GROUP_SIZE)[:, None, None]
    before, after = group.latents[:, :-1].flatten(0, 1), group.latents[:, 1:].flatten(0, 1)
    velocity = policy.guided_velocity(group.prompt, before, t)
    variance = NOISE_LEVEL**2 * t / (1 - t.clamp(max=schedule[1]))  # at time 1 it would be infinite
    mean = before + dt * (velocity + variance / (2 * t) * (before + (1 - t) * velocity))
    return -((after - mean).square() / (2 * variance * -dt)).mean((1, 2)).view(GROUP_SIZE, -1)


def loss(policy: Policy, group: Group) -> Tensor:
    advantages = ((group.rewards - group.rewards.mean()) / (group.rewards.std() + 1e-4))[:, None]
    ratios = (log_probs(policy, group) - group.log_probs).exp()
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()


def evaluate(client: Client, **inputs: Any) -> float:
    """The mean reward without noisy updates, on seeds that training never uses."""
    groups = [draw(client, prompt, at * GROUP_SIZE, **inputs) for at, prompt in enumerate(PROMPTS)]
    return float(np.mean([reward(result) for group in groups for result in group]))


def train(client: Client, seed: int, iterations: int, learning_rate: float) -> list[float]:
    """Return each iteration's mean reward."""
    torch.manual_seed(seed)
    policy, seeds, curve = Policy(), random.Random(seed), []
    optimizer = torch.optim.Adam(policy.adapter.values(), learning_rate)
    for iteration in range(1, iterations + 1):
        digest = upload(client, policy)
        groups = [roll_out(client, prompt, seeds.randrange(1000, 2**31), digest) for prompt in PROMPTS]
        with torch.no_grad():  # the trainer and the server now have the same weights, so they must agree
            distance = max(float((log_probs(policy, each) - each.log_probs).abs().max()) for each in groups)
        curve.append(float(torch.cat([group.rewards for group in groups]).mean()))
        print(f"seed {seed} iteration {iteration}: reward {curve[-1]:.3f}, log-prob distance {distance:.1e}")
        for group in groups:  # after the first step the policy has moved, and the clip starts to matter
            optimizer.zero_grad()
            loss(policy, group).backward()
            optimizer.step()
    upload(client, policy)
    before, after = evaluate(client), evaluate(client, lora=ADAPTER)
    print(f"seed {seed} held-out reward: {before:.3f} before, {after:.3f} after")
    client.unload_adapter(ADAPTER)
    return curve


def plot(curves: dict[int, list[float]], path: Path) -> None:
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for seed, curve in curves.items():
        axes.plot(range(1, len(curve) + 1), curve, marker=".", label=f"seed {seed}")
    axes.set(title="Flow-GRPO on the demo model", xlabel="Iteration", ylim=(0, 1.02))
    axes.set_ylabel("Mean reward (share of blue)")
    axes.locator_params("x", integer=True)
    axes.legend(loc="lower right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


@contextmanager
def own_server() -> Iterator[Client]:
    with ExitStack() as held:
        free = [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(3)]
    command = [sys.executable, "-m", "triton_omni", "serve", "--dtype=float32", "--max-adapter-bytes=16MB"]
    command += [f"--http-port={free[0]}", f"--grpc-port={free[1]}", f"--metrics-port={free[2]}"]
    with NamedTemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            while "triton-omni: ready on" not in Path(log.name).read_text(errors="replace"):
                if server.poll() is not None:
                    sys.exit(f"{Path(log.name).read_text(errors='replace')}the server did not start")
                time.sleep(0.2)
            yield Client(f"grpc://127.0.0.1:{free[1]}")
        finally:
            server.terminate()
            server.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description="Teach the demo model to prefer blue, with Flow-GRPO.")
    parser.add_argument("--url", help="a server of the demo model with --dtype float32 --max-adapter-bytes")
    parser.add_argument("--seed", type=int, nargs="+", default=[0], help="one run and one curve for each")
    parser.add_argument("--iterations", type=int, default=20)
    parser.add_argument("--learning-rate", type=float, default=2e-3)
    parser.add_argument("--plot", type=Path, default=Path("output/grpo.png"))
    flags = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that this too stops the server
    with nullcontext(Client(flags.url)) if flags.url else own_server() as client:
        curves = {seed: train(client, seed, flags.iterations, flags.learning_rate) for seed in flags.seed}
    plot(curves, flags.plot)
    print(f"wrote {flags.plot}")


if __name__ == "__main__":
    main()
