"""Writes a narrow random model with BAGEL's number of tokens, for `triton-omni bench --only schema`.

A mask's cost follows the vocabulary, and would vanish beside a wide model's slow steps on a CPU.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from triton_omni.bagel import demo
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.files.tokenizer import MARKER_NAMES
from triton_omni.bagel.loading.writer import write_random_checkpoint
from triton_omni.tools.bench.models import BAGEL_7B

_ROWS = BAGEL_7B.transformer.vocabulary


def byte_level(source: Tokenizer) -> Tokenizer:
    """Take the first words of a SentencePiece vocabulary. Without merges, a prompt is read byte by byte."""
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = (source.id_to_token(id).replace("▁", " ") for id in range(source.get_vocab_size()))
    tokens = [*sorted(spelling.alphabet()), *(spelling.pre_tokenize_str(word)[0][0] for word in words)]
    kept = [*dict.fromkeys(tokens)][: _ROWS - len(MARKER_NAMES)]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(kept)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = spelling, decoders.ByteLevel()
    tokenizer.add_special_tokens([*MARKER_NAMES])
    return tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", type=Path, help="a large SentencePiece tokenizer.json, such as XLM-R's")
    parser.add_argument("out", type=Path, help="the model's folder")
    arguments, toy = parser.parse_args(), Checkpoint(demo.CHECKPOINT).config
    config = replace(toy, transformer=replace(toy.transformer, vocabulary=_ROWS))
    with tempfile.NamedTemporaryFile() as file:
        byte_level(Tokenizer.from_file(str(arguments.words))).save(file.name)
        write_random_checkpoint(arguments.out, config, Path(file.name))


if __name__ == "__main__":
    main()
