"""The components of a checkpoint. Each one comes whole from either the model or its base model."""

import re
from collections.abc import Container

TEXT_EXPERT, IMAGE_EXPERT, VAE = "text expert", "image expert", "VAE"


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


def component_of(tensor: str) -> str | None:
    """Return the component that a tensor belongs to, or None if no module uses it."""
    return next((name for name, pattern in COMPONENTS.items() if pattern.fullmatch(tensor)), None)


def stored_name(name: str, weights: Container[str]) -> str | None:
    """Find `name` among `weights` by its ending, as trainers put different prefixes before BAGEL's names."""
    # The ViT's layers have the same names as the text expert's.
    in_vit = re.search(r"vit_model|vision|visual|encoder\.layers", name)
    roots = (
        ("", "vit_model.", "vit_model.vision_model.")
        if in_vit
        else ("", "language_model.", "language_model.model.")
    )
    words = name.split(".")
    candidates = (root + ".".join(words[start:]) for start in range(len(words)) for root in roots)
    return next((each for each in candidates if each in weights and component_of(each)), None)
