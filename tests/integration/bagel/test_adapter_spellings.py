"""One adapter as other trainers save it: PEFT's numbers and scale, or a refusal that names the cause."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.adapters import Trained
from tests.support.workload import EDIT
from triton_omni import SetupError
from triton_omni.bagel.files.checkpoint import Checkpoint

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
KOHYA_MODULE = "lora_unet_language_model_model_layers_0_self_attn_q_proj_moe_gen"


@pytest.fixture(scope="module")
def peft(small_checkpoint, tmp_path_factory):
    """Its rank is 4, and its alpha 8."""
    return Trained(small_checkpoint).save(tmp_path_factory.mktemp("lora"))


@pytest.fixture
def digest(small_checkpoint):
    return lambda path: Checkpoint(small_checkpoint, merged=[path]).merged[0].digest


def spelled(module="{}", a="lora_A.weight", b="lora_B.weight", alpha=None, header=None, extra=None):
    """Return a writer of a PEFT folder's numbers. A `module` that has no dot gets underscores for all."""

    def write(peft, file):
        tensors = dict(extra or {})
        for key, tensor in load_file(peft / WEIGHTS).items():
            name, side = re.fullmatch(r"base_model\.model\.(.+)\.lora_(.)\.weight", key).groups()
            name = module(name) if callable(module) else module.format(name)
            tensors[name + (a if side == "A" else b)] = tensor
            if alpha is not None:
                tensors.setdefault(f"{name}.alpha", torch.as_tensor(alpha).clone())
        texts = {
            key: each if isinstance(each, str) else json.dumps(each) for key, each in (header or {}).items()
        }
        save_file(tensors, file, texts)
        return file

    a, b = (each if each.startswith("_") else f".{each}" for each in (a, b))
    return write


def kohya(alpha=8.0, prefix="lora_unet_", wrapper="", **options):
    def flatten(name):
        return prefix + re.sub(r"layers\.\d", rf"\g<0>{wrapper}", name).replace(".", "_")

    return spelled(flatten, "lora_down.weight", "lora_up.weight", alpha, **options)


EIGHT = {"lora_alpha": "8"}
SPELLINGS = {
    "kohya": kohya(header={"ss_network_alpha": "8.0", "ss_network_dim": "4"}),
    **{
        f"alpha in {dtype}": kohya(torch.tensor([8], dtype=dtype))
        for dtype in (torch.int64, torch.float64, torch.float16, torch.bfloat16)
    },
    "kohya, resized": kohya(header={"ss_network_alpha": "Dynamic", "ss_network_dim": "Dynamic"}),
    "kohya, with alphas by block": kohya(header={"ss_network_alpha": "1", "ss_network_dim": "16"}),
    "kohya, with only a header": kohya(None, header={"ss_network_alpha": "8.0", "ss_network_args": "None"}),
    "kohya, wrapped": kohya(wrapper="._checkpoint_wrapped_module"),
    "LyCORIS, rank-stabilised": kohya(
        prefix="lycoris_", header={"ss_network_alpha": "4", "ss_network_args": {"rs_lora": "True"}}
    ),
    "ComfyUI": spelled("diffusion_model.{}", "lora_down.weight", "lora_up.weight", 8.0),
    "old diffusers": spelled("unet.{}", "lora.down.weight", "lora.up.weight", 8.0),
    "attention processors": spelled("{}", "_lora.down.weight", "_lora.up.weight", 8.0),
    "linear layers": spelled("{}", "lora_linear_layer.down.weight", "lora_linear_layer.up.weight", 8.0),
    "bare parameters": spelled(
        "{}", "lora_A", "lora_B", header={"alpha": "8", "rank": "4", "scaling": "2.0"}
    ),
    "alpha in the header": spelled(header=EIGHT),
    "rsLoRA in the header": spelled(header={"lora_alpha": "4", "use_rslora": "True"}),
    "diffusers' model": spelled(header={"lora_adapter_metadata": {"r": 4, "lora_alpha": 8, "bias": "none"}}),
    "diffusers' pipeline": spelled(
        "transformer.{}",
        header={
            "lora_adapter_metadata": {
                "transformer.lora_alpha": 1,
                "transformer.alpha_pattern": {"^language_model.*": 8},
                "text_encoder.lora_alpha": 2,
            }
        },
    ),
    "a trainer's arguments": spelled(header={"args": {"lora_alpha": 8, "lora_rank": 4, "rank": 0}}),
    "a config with short names": spelled(header={"lora_config": {"rank": 4, "alpha": 8}}),
    "a config as Python prints it": spelled(header={"lora_config": "{'r': 4, 'lora_alpha': 8}"}),
    "a config inside another": spelled(header={"config": {"alpha": 1, "lora": {"r": 4, "lora_alpha": 8}}}),
    "a flattened config": spelled(header={"model.lora_alpha": "8", "model.lora_bias": "none"}),
    "kohya's name among arguments": spelled(header={"args": {"network_alpha": 8}}),
    "text inside JSON": spelled(header={"args": {"peft": '{"lora_alpha": 8}'}}),
    "a list of configs": spelled(header={"adapters": [{"lora_alpha": 8}]}),
    "kohya, with captions": kohya(header={"ss_tag_frequency": {"10_lora": {"strength": 3, "r": 2}}}),
    "FSDP": spelled(
        lambda name: "module." + re.sub(r"layers\.\d", r"\g<0>._checkpoint_wrapped_module", name),
        "lora_A.default._fsdp_wrapped_module.weight",
        "lora_B.default._fsdp_wrapped_module.weight",
        header=EIGHT,
        extra={"optimizer.state.0.exp_avg": torch.ones(3)},
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_has_pefts_digest_alone_and_beside_another_adapter(name, peft, digest, tmp_path):
    file = SPELLINGS[name](peft, tmp_path / "ink.safetensors")
    assert digest(file) == digest(tmp_path) == digest(peft)
    (tmp_path / CONFIG).write_text('{"lora_alpha": 8}')
    assert digest(file) == digest(peft)
    shutil.copy(peft / WEIGHTS, tmp_path)
    (tmp_path / CONFIG).write_text('{"lora_alpha": 64, "r": 2, "use_dora": true}')
    assert digest(file) == digest(peft)


def test_kohyas_keys_give_pefts_picture(peft, make_rig, tmp_path):
    rig = make_rig(lora=[f"peft={peft}", f"kohya={kohya()(peft, tmp_path / 'ink.safetensors')}"])
    assert rig.answer(EDIT | {"lora": "kohya"}) == rig.answer(EDIT | {"lora": "peft"}) != rig.answer(EDIT)


@pytest.mark.parametrize(
    "options",
    [{"fused": True}, {"targets": r".*(_proj|_proj_moe_gen|lm_head|fc1|llm2vae)"}],
    ids=["fused", "all"],
)
def test_kohyas_keys_reach_every_projection(options, small_checkpoint, digest, tmp_path):
    peft = Trained(small_checkpoint, **options).save(tmp_path / "peft")
    assert digest(kohya()(peft, tmp_path / "ink.safetensors")) == digest(peft)


def test_each_module_has_its_own_alpha(small_checkpoint, digest, tmp_path):
    patterns = {r"layers\.0\.self_attn\.q_proj_moe_gen": 3}
    peft = Trained(small_checkpoint, alpha_pattern=patterns).save(tmp_path / "peft")
    write = kohya(extra={f"{KOHYA_MODULE}.alpha": torch.tensor(3.0)})
    assert digest(write(peft, tmp_path / "ink.safetensors")) == digest(peft)


def test_ai_toolkits_alpha_is_the_rank(small_checkpoint, digest, tmp_path):
    peft = Trained(small_checkpoint, lora_alpha=4).save(tmp_path / "peft")
    write = spelled("diffusion_model.{}", header={"software": {"name": "ai-toolkit"}})
    assert digest(write(peft, tmp_path / "ink.safetensors")) == digest(peft)


def test_a_header_need_not_repeat_all_of_pefts_own_config(peft, digest, tmp_path):
    spelled(header={"lora_alpha": "4"})(peft, tmp_path / WEIGHTS)
    (tmp_path / CONFIG).write_text('{"lora_alpha": 4, "use_rslora": true}')
    assert digest(tmp_path) == digest(peft)


def with_tensor(suffix, value=1.0):
    return kohya(extra={f"{KOHYA_MODULE}.{suffix}": torch.as_tensor(value)})


REFUSALS = [
    (kohya(), {"lora_alpha": 64}, rf"{CONFIG} gives \S+ the scale 16, but \S+alpha in \S+ gives it 2"),
    (kohya(), {"use_rslora": True}, "the scale 4, but .* gives it 2"),
    (spelled(header=EIGHT), {"lora_alpha": 64}, rf"{CONFIG} gives .* but the header of \S+ink"),
    (spelled(header=EIGHT), {"lora_alpha": 8, "use_rslora": True}, "the scale 4, but the header"),
    (kohya(header={"lora_alpha": "4"}), None, r"the header .* the scale 1, but \S+alpha in"),
    # Some of kohya's forks stabilise such a file, while kohya itself ignores the argument.
    (
        kohya(header={"ss_network_alpha": "8", "ss_network_args": {"use_rslora": "True"}}),
        None,
        "ss_network_a",
    ),
    (spelled("diffusion_model.{}", header={"ss_network_alpha": "8"}), None, "does not say how strong"),
    (spelled(), {"lora_alpha": 8, "target_modules": ["k_proj"]}, "is another adapter's, as its target_mod"),
    (spelled(header=EIGHT | {"lora_config": {"use_rslora": True}}), None, "but 'lora_config' in the header"),
    (spelled(), {"lora_alpha": 8, "target_modules": ["mlp.q_proj_moe_gen"]}, "as its target_modules lack"),
    (spelled(header={"args": {"use_rslora": True}}), {"lora_alpha": 8}, "but 'args' in the header"),
    (spelled(header={"args": "LoraConfig(lora_alpha=32)"}), {"lora_alpha": 8}, "a form that cannot be read"),
    (spelled(), {"lora_alpha": 0}, "lora_alpha is 0, which would change nothing"),
    (spelled(), {"lora_alpha": 8, "alpha_pattern": {"a{99999999999999}": 1}}, "must map patterns to"),
    (kohya(None, header={"ss_network_args": "{1: 2}"}), None, "does not say how strong it is"),
    (kohya(None), None, "If the trainer has no alpha, write the rank, 4"),
    (kohya(None, header={"ss_network_alpha": "8", "ss_network_dim": "2"}), None, "rank 2, but its tensors"),
    (spelled(header=EIGHT | {"alpha": "4"}), None, "gives lora_alpha and alpha different values"),
    (spelled(header=EIGHT | {"lora_scale": "0.5"}), None, "lora_scale is 0.5, but alpha and rank give 2"),
    (spelled(header={"lora_alpha": "NaN"}), None, "lora_alpha must be a number, got nan"),
    (spelled(header={"lora_alpha": "8,0"}), None, "lora_alpha must be a number, got '8,0'"),
    (spelled(header={"lora_adapter_metadata": "{"}), {"lora_alpha": 8}, "must be a JSON object"),
    (spelled(header=EIGHT | {"init_lora_weights": "pissa"}), None, "'pissa', which is not plain LoRA"),
    (with_tensor("alpha", 0.0), None, "one finite number other than 0"),
    (with_tensor("alpha", [8.0, 8.0]), None, "alpha must be one finite number"),
    (with_tensor("lora_alpha", 8.0), None, "are one tensor"),
    (kohya(extra={"lora_unet_other.alpha": torch.ones(())}), None, "other.alpha binds to nothing"),
    (kohya(prefix="lora_unet_", wrapper=".extra"), None, "the model has no such projection"),
    (with_tensor("dora_scale"), None, "dora_scale binds to nothing, as it belongs to DoRA"),
    (with_tensor("lora_mid.weight"), None, "lora_mid.weight .* Tucker"),
    (with_tensor("diff_b"), None, "diff_b .* difference"),
    (with_tensor("hada_w1_a"), None, "hada_w1_a .* LoHa"),
    (with_tensor("lokr_w1"), None, "lokr_w1 .* LoKr"),
    (with_tensor("lora_up.bias"), None, "lora_up.bias binds to nothing"),
]


@pytest.mark.parametrize(("write", "config", "message"), REFUSALS, ids=[each[2] for each in REFUSALS])
def test_a_refusal_names_the_cause(write, config, message, peft, digest, tmp_path):
    if config:
        (tmp_path / CONFIG).write_text(json.dumps(config))
    with pytest.raises(SetupError, match=message):
        digest(write(peft, tmp_path / "ink.safetensors"))


@pytest.mark.parametrize("name", ["non_lora_trainables.bin", "ink_emb.safetensors"])
def test_weights_that_were_trained_beside_an_adapter_are_not_dropped(name, peft, digest, tmp_path):
    (shutil.copytree(peft, tmp_path / "ink") / "non_lora_baseline.png").touch()
    assert digest(tmp_path / "ink") == digest(peft)
    (tmp_path / "ink" / name).touch()
    with pytest.raises(SetupError, match=f"{name} would not be read. If it was trained along with {WEIGHTS}"):
        digest(tmp_path / "ink")


def test_a_file_without_an_alpha_does_not_take_another_adapters(peft, digest, tmp_path):
    file = spelled()(peft, shutil.copytree(peft, tmp_path / "other") / "ink.safetensors")
    with pytest.raises(SetupError, match=f"ink.safetensors does not say .*{CONFIG} is another adapter's"):
        digest(file)
    (file.parent / WEIGHTS).rename(file.parent / "step_100.safetensors")  # one run's steps share a config
    assert digest(file) == digest(peft)
