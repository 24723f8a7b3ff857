"""Computes a checkpoint's fingerprint, whose format `api/fingerprint.py` describes."""

import codecs
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import xxhash

from triton_omni.bagel.files.adapter_files import StoredAdapter
from triton_omni.bagel.files.tensor_hashes import hash_tensors
from triton_omni.bagel.files.weight_files import StoredTensor
from triton_omni.bagel.spec.config import BagelConfig

_SAMPLES, _SAMPLE_BYTES = 16, 4096
# Stored exports and plans carry a hash of this very text.
_SIZES = (
    "BagelConfig(transformer=TransformerConfig(layers={t.layers}, width={t.width}, mlp_width={t.mlp_width}, "
    "heads={t.heads}, kv_heads={t.kv_heads}, head_size={t.head_size}, vocabulary={t.vocabulary}, "
    "context={t.context}, rope_theta={t.rope_theta}, norm_eps={t.norm_eps}), vit=VitConfig("
    "layers={v.layers}, width={v.width}, mlp_width={v.mlp_width}, heads={v.heads}, patch={v.patch}, "
    "grid={v.grid}), vae=VaeConfig(widths={c.vae.widths}, blocks={c.vae.blocks}, "
    "channels={c.vae.channels}), latent_grid={c.latent_grid})"
)


def fingerprint(
    config: BagelConfig, tensors: Mapping[str, StoredTensor], merged: Sequence[StoredAdapter], tokenizer: Path
) -> str:
    sample = _hash_samples(config, tensors, merged)
    digest = xxhash.xxh3_64(sample.encode())
    for _, tensor_hash in sorted(hash_tensors(tensors).items()):
        digest.update(tensor_hash.encode())
    with suppress(OSError):  # `Tokenizer` says what is wrong
        digest.update(tokenizer.read_bytes().removeprefix(codecs.BOM_UTF8).replace(b"\r", b""))
    return sample + digest.hexdigest()


def _hash_samples(
    config: BagelConfig, tensors: Mapping[str, StoredTensor], merged: Sequence[StoredAdapter]
) -> str:
    """The whole fingerprint of format 1, so it must never change."""
    digest = xxhash.xxh3_64(_SIZES.format(c=config, t=config.transformer, v=config.vit).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        with tensor.stamp.held_by(tensor.file), tensor.file.open("rb", buffering=0) as file:
            for offset in tensor.offsets[:: max(_SAMPLE_BYTES, len(tensor.offsets) // _SAMPLES)]:
                size = min(_SAMPLE_BYTES, tensor.offsets.stop - offset)
                digest.update(os.pread(file.fileno(), size, offset))
    for adapter in merged:
        digest.update(adapter.digest.encode())
    return digest.hexdigest()
