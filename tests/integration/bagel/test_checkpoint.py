"""Checkpoints as they come: any layout loads to the same weights, and a broken one is named."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import reference
from triton_omni import Pipeline, SetupError
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.loading import loader
from triton_omni.bagel.model.models import ImageModel, TextModel

CASE = "text_to_image"
LAYER = "language_model.model.layers.1"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(reference.CHECKPOINT, tmp_path / "my fine-tune")


def rewrite(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)


def edit_json(path, **changes):
    values = json.loads(path.read_bytes()) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if value is not None}))


def shard(folder, with_index=True):
    tensors, weight_map = load_file(folder / "ema.safetensors"), {}
    for part in range(3):
        names, file = list(tensors)[part::3], f"model-{part + 1:05}-of-00003.safetensors"
        save_file({name: tensors[name].float() for name in names}, folder / file)
        weight_map |= dict.fromkeys(names, file)
    (folder / "ema.safetensors").unlink()
    if with_index:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def as_on_windows(folder):
    for path in folder.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))


def renamed_with_a_stale_index(folder):
    (folder / "ema.safetensors").rename(folder / "ema_bf16.safetensors")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"x": "ema.safetensors"}}')


LAYOUTS = {
    "float32 shards": shard,
    "shards without an index": lambda folder: shard(folder, with_index=False),
    "BOM and CRLF": as_on_windows,
    "renamed": renamed_with_a_stale_index,
    "config.json that is not JSON": lambda folder: (folder / "config.json").write_text(
        "{'name': ['BAGEL'],}"
    ),
    "rope as transformers 5 writes it": lambda folder: edit_json(
        folder / "llm_config.json",
        rope_theta=None,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_the_reference_picture(folder, layout):
    LAYOUTS[layout](folder)
    with Pipeline(folder, dtype="float32") as pipeline:
        reference.assert_matches(CASE, pipeline.generate(**reference.request(CASE)), "float32")


def change_weights(change, file="ema.safetensors"):
    return lambda folder: rewrite(folder / file, change)


def without(prefix, file="ema.safetensors"):
    return change_weights(
        lambda tensors: [tensors.pop(n) for n in list(tensors) if n.startswith(prefix)], file
    )


def lose_a_shard(folder):
    shard(folder)
    (folder / "model-00002-of-00003.safetensors").unlink()


def lose_the_tokenizer(folder):
    for name in "tokenizer.json", "merges.txt":
        (folder / name).unlink()


def cut_short(folder):
    (folder / "ema.safetensors").write_bytes((folder / "ema.safetensors").read_bytes()[:-100])


FAULTS = [
    (without(f"{LAYER}.self_attn.k_proj_moe_gen.bias"), rf"{LAYER}.self_attn.k_proj_moe_gen.bias is missing"),
    (without("language_model.lm_head"), "lm_head.weight is missing"),
    (without("vit_model."), r"vit_model\..* is missing; and \d+ more"),
    (without("latent_pos_embed"), "missing the tensor latent_pos_embed.pos_embed"),
    (
        without("decoder.up.2.block.1.conv2.bias", "ae.safetensors"),
        "decoder.up.2.block.1.conv2.bias is missing",
    ),
    (
        change_weights(lambda tensors: tensors.update({"llm2vae.weight": torch.zeros(256, 64)})),
        r"llm2vae.weight has shape \[256, 64\], not \[64, 256\]",
    ),
    (
        change_weights(lambda tensors: tensors.update({"llm2vae.bias": torch.zeros(64, dtype=torch.int8)})),
        "llm2vae.bias is I8",
    ),
    (lose_a_shard, "missing: model-00002-of-00003.safetensors"),
    (cut_short, "cannot read .*ema.safetensors.*partly downloaded"),
    (lambda folder: (folder / "ae.safetensors").unlink(), "has no ae.safetensors"),
    (lose_the_tokenizer, "cannot read .*tokenizer.json"),
    (lambda folder: (folder / "vit_config.json").write_text("{"), "vit_config.json is not valid JSON"),
    (lambda folder: edit_json(folder / "llm_config.json", num_hidden_layers=2), "the weights have 3"),
    (lambda folder: edit_json(folder / "llm_config.json", rope_theta=None), "rope_theta must be a positive"),
    (lambda folder: edit_json(folder / "llm_config.json", rope_scaling={"type": "yarn"}), "not supported"),
]


@pytest.mark.parametrize(("damage", "message"), FAULTS, ids=[message for _, message in FAULTS])
def test_a_fault_is_named(folder, damage, message):
    damage(folder)
    with pytest.raises(SetupError, match=message):
        Pipeline(folder)


def test_the_fingerprint_follows_the_weights_and_not_the_folder(folder):
    original = Checkpoint(reference.CHECKPOINT).fingerprint
    assert Checkpoint(folder).fingerprint == original
    rewrite(folder / "ema.safetensors", lambda tensors: tensors[f"{LAYER}.mlp.up_proj.weight"].mul_(2))
    assert Checkpoint(folder).fingerprint != original


def test_the_ar_stage_needs_no_image_weights(folder):
    change_weights(lambda t: [t.pop(n) for n in list(t) if "moe_gen" in n or n.startswith("vit_model")])(
        folder
    )
    model = loader.load(TextModel, Checkpoint(folder), torch.device("cpu"), torch.float32)
    assert not any(parameter.is_meta for parameter in model.parameters())


def real_shapes():
    """BAGEL-7B-MoT's tensors, written out from its published sizes and not from our modules."""
    shapes = {}

    def add(name, *shape, bias=True):
        shapes[f"{name}.weight"] = shape
        if bias:
            shapes[f"{name}.bias"] = shape[:1]

    for expert in ("", "_moe_gen"):
        add(f"language_model.model.norm{expert}", 3584, bias=False)
        for layer in (f"language_model.model.layers.{index}" for index in range(28)):
            for name, rows in {"q": 3584, "k": 512, "v": 512, "o": 3584}.items():
                add(f"{layer}.self_attn.{name}_proj{expert}", rows, 3584, bias=name != "o")
            for name, shape in {"gate": (18944, 3584), "up": (18944, 3584), "down": (3584, 18944)}.items():
                add(f"{layer}.mlp{expert}.{name}_proj", *shape, bias=False)
            norms = {"self_attn.q_norm": 128, "self_attn.k_norm": 128, "input_layernorm": 3584}
            for name, size in (norms | {"post_attention_layernorm": 3584}).items():
                add(f"{layer}.{name}{expert}", size, bias=False)
    for name in ("language_model.lm_head", "language_model.model.embed_tokens"):
        add(name, 152064, 3584, bias=False)
    linears = {"connector.fc1": 1152, "connector.fc2": 3584, "time_embedder.mlp.0": 256, "vae2llm": 64}
    for name, inputs in (linears | {"time_embedder.mlp.2": 3584}).items():
        add(name, 3584, inputs)
    add("llm2vae", 64, 3584)
    shapes |= {"latent_pos_embed.pos_embed": (4096, 3584), "vit_pos_embed.pos_embed": (4900, 3584)}

    vit = "vit_model.vision_model"
    add(f"{vit}.embeddings.patch_embedding", 1152, 588)
    add(f"{vit}.embeddings.position_embedding", 4900, 1152, bias=False)
    add(f"{vit}.post_layernorm", 1152)
    for layer in (f"{vit}.encoder.layers.{index}" for index in range(26)):
        for name in ("q", "k", "v", "out"):
            add(f"{layer}.self_attn.{name}_proj", 1152, 1152)
        for number, shape in ((1, (4304, 1152)), (2, (1152, 4304))):
            add(f"{layer}.layer_norm{number}", 1152)
            add(f"{layer}.mlp.fc{number}", *shape)

    def block(name, inputs, width):
        for number, size in ((1, inputs), (2, width)):
            add(f"{name}.norm{number}", size)
            add(f"{name}.conv{number}", width, size, 3, 3)
        if inputs != width:
            add(f"{name}.nin_shortcut", width, inputs, 1, 1)

    for level, (down_from, width, up_from) in enumerate(
        [(128, 128, 256), (128, 256, 512), (256, 512, 512), (512,) * 3]
    ):
        for index in range(3):
            block(f"decoder.up.{level}.block.{index}", width if index else up_from, width)
            if index < 2:
                block(f"encoder.down.{level}.block.{index}", width if index else down_from, width)
        if level < 3:
            add(f"encoder.down.{level}.downsample.conv", width, width, 3, 3)
        if level > 0:
            add(f"decoder.up.{level}.upsample.conv", width, width, 3, 3)
    for half, first, last in (("encoder", (128, 3), (32, 512)), ("decoder", (512, 16), (3, 128))):
        add(f"{half}.conv_in", *first, 3, 3)
        add(f"{half}.conv_out", *last, 3, 3)
        add(f"{half}.norm_out", last[1])
        add(f"{half}.mid.attn_1.norm", 512)
        for name in ("q", "k", "v", "proj_out"):
            add(f"{half}.mid.attn_1.{name}", 512, 512, 1, 1)
        for number in (1, 2):
            block(f"{half}.mid.block_{number}", 512, 512)
    return shapes


def write_hollow(path, shapes):
    """A safetensors file with a real header, and a hole where its bfloat16 numbers would be."""
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {
            "dtype": "BF16",
            "shape": shape,
            "data_offsets": [end, end := end + 2 * math.prod(shape)],
        }
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def test_the_real_models_sizes_load_on_the_meta_device(folder, monkeypatch):
    shapes = real_shapes()
    in_vae = {name: shape for name, shape in shapes.items() if name.startswith(("encoder", "decoder"))}
    write_hollow(folder / "ae.safetensors", in_vae)
    write_hollow(folder / "ema.safetensors", {name: shapes[name] for name in shapes.keys() - in_vae.keys()})
    # The authors' modules have these names, and their trainer finds no unexpected keys in the release.
    assert round((folder / "ema.safetensors").stat().st_size / 1e9, 1) == 29.2
    sizes = {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "vocab_size": 152064}
    edit_json(folder / "llm_config.json", num_hidden_layers=28, num_key_value_heads=4, **sizes)
    sizes = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}
    edit_json(folder / "vit_config.json", num_hidden_layers=27, **sizes)

    checkpoint, read = Checkpoint(folder), set()

    def read_only_the_shape(name):
        read.add(name)
        return torch.empty(checkpoint.tensors[name].shape, device="meta")

    monkeypatch.setattr(checkpoint, "read", read_only_the_shape)
    models = [
        loader.load(kind, checkpoint, torch.device("meta"), torch.bfloat16)
        for kind in (TextModel, ImageModel)
    ]
    assert read == shapes.keys()
    assert 2 * math.prod(checkpoint.config.transformer.kv_shape(1)) == 57_344
    assert [round(sum(p.nbytes for p in model.parameters()) / 1e9, 1) for model in models] == [15.2, 27.2]
