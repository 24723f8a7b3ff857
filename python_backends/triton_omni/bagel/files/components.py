"""The components of a checkpoint. Each one comes whole from either the model or its base model."""

import re
from collections.abc import Container, Iterable

TEXT_EXPERT, IMAGE_EXPERT, VAE = "text expert", "image expert", "VAE"
EMBEDDINGS = "language_model.model.embed_tokens.weight"


def _expert(gen: str) -> str:
    attention = rf"self_attn\.([qkv]_proj{gen}\.bias|([qkvo]_proj|[qk]_norm){gen}\.weight)"
    rest = rf"(mlp{gen}\.(gate|up|down)_proj|(input|post_attention)_layernorm{gen})\.weight"
    return rf"language_model\.model\.(norm{gen}\.weight|layers\.\d+\.({attention}|{rest}))"


_VIT_LAYER = r"encoder\.layers\.\d+\.(layer_norm[12]|mlp\.fc[12]|self_attn\.([qkv]|out)_proj)"
_VIT = rf"vit_model\.vision_model\.(embeddings\.(patch|position)_embedding|post_layernorm|{_VIT_LAYER})"
_VAE_BLOCK = r"(mid\.block_[12]|(down|up)\.\d+\.block\.\d+)\.(conv[12]|norm[12]|nin_shortcut)"
_VAE_REST = r"conv_(in|out)|norm_out|mid\.attn_1\.([qkv]|norm|proj_out)|(down|up)\.\d+\.(down|up)sample\.conv"
_OWN = r"\.(weight|bias)"

COMPONENTS = {
    TEXT_EXPERT: re.compile(rf"{_expert('')}|language_model\.(lm_head|model\.embed_tokens)\.weight"),
    IMAGE_EXPERT: re.compile(_expert("_moe_gen")),
    "latent projections": re.compile(
        rf"(vae2llm|llm2vae|time_embedder\.mlp\.[02]){_OWN}|latent_pos_embed\.pos_embed"
    ),
    "ViT": re.compile(rf"({_VIT}|connector\.fc[12]){_OWN}|vit_pos_embed\.pos_embed"),
    VAE: re.compile(rf"(en|de)coder\.({_VAE_BLOCK}|{_VAE_REST}){_OWN}"),
}


# What torch.compile, activation checkpointing, FSDP, Lightning and DDP call the module that they wrap.
WRAPPERS = (
    "_orig_mod",
    "_checkpoint_wrapped_module",
    "_fsdp_wrapped_module",
    "_fpw_module",
    "_forward_module",
    "_original_module",
    "module",
)
_WRAPPER = re.compile(rf"(?<![^.])({'|'.join(WRAPPERS)}|base_model\.model)\.")
# A trainer's state, and buffers that follow from the configs.
_NO_WEIGHT = re.compile(
    r"(.*\.)?((optim|optimi[sz]er|(lr_)?scheduler)(_state(_dict)?|s)?\..*|(max_)?exp_avg(_sq)?|momentum_buffer"
    r"|(global_)?step|epoch|n_averaged|(\w+_)?rng_state\w*|rotary_emb\.inv_freq|position_ids)"
)


def is_no_weight(tensor: str) -> bool:
    return bool(_NO_WEIGHT.fullmatch(tensor))


def unwrapped(name: str) -> str:
    return _WRAPPER.sub("", name)


def component_of(tensor: str) -> str | None:
    """Return the component that a tensor belongs to, or None if no module uses it."""
    return next((name for name, pattern in COMPONENTS.items() if pattern.fullmatch(tensor)), None)


def lacking_components(tensors: Iterable[str]) -> list[str]:
    """Return the components that have no tensor at all. The loader refuses those that are incomplete."""
    present = set(map(component_of, tensors))
    return [name for name in COMPONENTS if name not in present]


def stored_name(name: str, weights: Container[str] | None = None) -> str | None:
    """Return BAGEL's name for a trainer's, if it is among `weights`. Prefixes vary, so the ending decides."""
    if is_no_weight(name):
        return None
    # The ViT's layers have the same names as the text expert's.
    in_vit = re.search(r"vit_model|vision|visual|encoder\.layers", name)
    roots = (
        ("", "vit_model.", "vit_model.vision_model.")
        if in_vit
        else ("", "language_model.", "language_model.model.")
    )
    words = unwrapped(name).split(".")
    candidates = (root + ".".join(words[start:]) for start in range(len(words)) for root in roots)
    return next(
        (each for each in candidates if (weights is None or each in weights) and component_of(each)), None
    )
