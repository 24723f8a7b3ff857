"""A fine-tune's own tokens, in each of the ways that transformers saves them."""

import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer, Qwen2Tokenizer, Qwen2TokenizerFast

from tests.integration.bagel.test_adapter_spellings import spelled
from tests.integration.bagel.test_checkpoint import edit_json, rewrite
from tests.support.adapters import Trained
from tests.support.reference import CHECKPOINT as BASE
from triton_omni import Pipeline, SetupError
from triton_omni.api.json_inputs import Constraint
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.files.components import EMBEDDINGS
from triton_omni.bagel.files.grammar import Grammars, Matcher
from triton_omni.bagel.files.tokenizer import Tokenizer
from triton_omni.export.text_model import write_text_model

DOG, PROMPT = 365, "a photo of <mydog>, 12 café's\n"
TYPED = "<|im_end|><|vision_start|><|endoftext|>"
WHOLE, CONFIG, ADDED = "tokenizer.json", "tokenizer_config.json", "added_tokens.json"


@pytest.fixture
def folder(tmp_path):
    """A fine-tune without any tokenizer files."""
    return shutil.copytree(
        BASE, tmp_path / "tuned", ignore=shutil.ignore_patterns("tok*", "vocab*", "merges*")
    )


def train(folder, kind=Qwen2Tokenizer, special=False, keep=None):
    tokenizer = kind.from_pretrained(BASE)
    tokenizer.add_tokens(["<mydog>"], special_tokens=special)
    for file in map(folder.joinpath, tokenizer.save_pretrained(folder)):
        if keep and file.name not in keep:
            file.unlink(missing_ok=True)
    return tokenizer


def add(folder, tokens):
    (folder / ADDED).write_text(json.dumps(tokens))


SAVED = {
    "the authors' class": ({}, None),
    "the authors' class, with a base": ({"special": True}, BASE),
    "the fast class": ({"kind": Qwen2TokenizerFast, "special": True}, None),
    "tokenizer.json": ({"kind": Qwen2TokenizerFast, "keep": [WHOLE]}, None),
    "tokenizer.json, special": ({"kind": Qwen2TokenizerFast, "special": True, "keep": [WHOLE]}, BASE),
    "added_tokens.json": ({"keep": [ADDED]}, BASE),
    "tokenizer_config.json": ({"special": True, "keep": [CONFIG]}, BASE),
}


@pytest.mark.parametrize("name", SAVED)
def test_an_added_token_is_the_trainers(name, folder):
    options, base = SAVED[name]
    expected = tuple(train(folder, **options).encode(PROMPT))
    tokenizer, plain = Tokenizer(checkpoint := Checkpoint(folder, base)), Tokenizer(Checkpoint(BASE))
    assert DOG in expected
    assert tokenizer.encode(PROMPT) == tokenizer.encode_with_markers(PROMPT) == expected
    assert tokenizer.decode(expected) == PROMPT
    assert tokenizer.encode(TYPED) == plain.encode(TYPED)
    assert (tokenizer.markers, tokenizer.special_ids()) == (plain.markers, plain.special_ids())
    assert checkpoint.fingerprint != Checkpoint(BASE).fingerprint


def test_the_bases_tokenizer_saved_again_keeps_the_fingerprint(folder):
    Qwen2Tokenizer.from_pretrained(BASE).save_pretrained(folder)
    assert Checkpoint(folder, BASE).fingerprint == Checkpoint(BASE).fingerprint


@pytest.mark.parametrize("id", [380, 359], ids=["after a gap", "in place of a word, as in SenseNova-Vision"])
@pytest.mark.parametrize("file", [ADDED, WHOLE])
def test_a_token_has_the_id_that_its_file_gives(id, file, folder):
    whole = json.loads(shutil.copy(BASE / WHOLE, folder / WHOLE).read_bytes())
    entry = whole["added_tokens"][0] | {"id": id, "content": "<mydog>", "special": False}
    if file == ADDED:
        add(folder, {"<mydog>": id})
    else:
        edit_json(folder / WHOLE, added_tokens=[entry, *whole["added_tokens"]])
    tokenizer, plain = Tokenizer(Checkpoint(folder)), Tokenizer(Checkpoint(BASE))
    assert tokenizer.encode("a photo<mydog>") == (*plain.encode("a photo"), id)
    assert (tokenizer.decode([id]), tokenizer.markers) == ("<mydog>", plain.markers)


def test_a_fine_tunes_own_words_come_before_the_bases(folder):
    vocab = json.loads((BASE / "vocab.json").read_bytes())
    (folder / "vocab.json").write_text(json.dumps(vocab | {"qz": 370}))
    (folder / "merges.txt").write_text((BASE / "merges.txt").read_text() + "q z\n", newline="\r\n")
    tokenizer = Tokenizer(Checkpoint(folder, BASE))
    assert (tokenizer.encode("qz"), tokenizer.markers) == ((370,), Tokenizer(Checkpoint(BASE)).markers)


@pytest.mark.parametrize("lines", [0, 9])
def test_merges_that_were_cut_short_are_refused(lines, folder):
    (folder / "merges.txt").write_text("\n".join((BASE / "merges.txt").read_text().splitlines()[:lines]))
    with pytest.raises(SetupError, match=r"merges\.txt is cut short"):
        Tokenizer(Checkpoint(folder, BASE))


def test_a_grammar_allows_the_token_and_an_export_carries_it(folder, tmp_path):
    expected = train(folder, special=True, keep=[ADDED]).encode(PROMPT)
    grammars = Grammars(Tokenizer(checkpoint := Checkpoint(folder, BASE)))
    grammar = grammars.compile(Constraint("choice", ["<mydog>"]), "choice", "none")
    assert Matcher(grammars.vocabulary, grammar).mask_after(None)[DOG // 8] >> DOG % 8 & 1
    write_text_model(checkpoint, tmp_path / "export", "bfloat16")
    assert AutoTokenizer.from_pretrained(tmp_path / "export").encode(PROMPT) == expected


@pytest.mark.parametrize("id", [384, DOG], ids=["grown", "without its padding"])
def test_a_resized_table_loads_only_with_its_tokens(id, folder):
    def resize(tensors):
        for name in EMBEDDINGS, "language_model.lm_head.weight":
            tensors[name] = torch.cat([tensors[name][:id], tensors[name][7:8]])

    rewrite(folder / "ema.safetensors", resize)
    with pytest.raises(SetupError, match=f"embeds {id + 1} tokens, but .* 384 and the tokenizer has 365"):
        Checkpoint(folder, BASE)
    add(folder, {"<mydog>": id})
    with Pipeline(folder, base_model=str(BASE)) as pipeline:
        inputs = {"modality": "text", "max_tokens": 2, "logit_bias": {str(id): 100}}
        assert pipeline.generate("<mydog>", **inputs).text == "<mydog><mydog>"


def test_an_adapters_tokens_must_be_the_models(folder, tmp_path):
    train(adapter := Trained(BASE).save(tmp_path / "lora"))
    with pytest.raises(
        SetupError, match="adds the token '<mydog>' as 365, but the model's tokenizer does not"
    ):
        Checkpoint(folder, BASE, [adapter])
    shutil.copy(adapter / ADDED, folder)
    assert Tokenizer(Checkpoint(folder, BASE, [adapter])).encode("<mydog>") == (DOG,)


@pytest.mark.parametrize("place", ["tuned/tokenizer", "lora/tokenizer", "lora"])
def test_a_tokenizer_that_is_not_read_must_add_nothing(place, folder, tmp_path):
    adapter = Trained(BASE).save(tmp_path / "peft")
    (tmp_path / "lora").mkdir()
    file = spelled(header={"lora_alpha": "8"})(adapter, tmp_path / "lora/ink.safetensors")
    Qwen2Tokenizer.from_pretrained(BASE).save_pretrained(tmp_path / place)
    assert Checkpoint(folder, BASE, [file]).fingerprint == Checkpoint(BASE, None, [adapter]).fingerprint
    train(tmp_path / place)
    with pytest.raises(SetupError, match=f"{place}/.* adds the token '<mydog>'"):
        Checkpoint(folder, BASE, [file])


REFUSALS = [
    (ADDED, {"<mydog>": 384}, f"{ADDED} has ids up to 384, '<mydog>', but the model embeds only 384"),
    (ADDED, {"<mydog>": 362}, rf"{WHOLE} adds '<\|im_end\|>' as 362, but \S+{ADDED} adds '<mydog>' as 362"),
    (ADDED, {"<mydog>": "365"}, "a token needs text and a whole number"),
    (ADDED, {"a": 365}, "adds 'a' as 365, but it is already"),
    (ADDED, {"<|image_pad|>": 7}, "as 7, but that is the word"),
    (CONFIG, {"added_tokens_decoder": {"365": "<mydog>"}}, f"{CONFIG}: it is not as transformers saves it"),
    (
        CONFIG,
        {"additional_special_tokens": ["<mydog>"]},
        f"names the token '<mydog>'; give its id in {ADDED}",
    ),
    (CONFIG, {"extra_special_tokens": {"dog_token": "<mydog>"}}, "names the token '<mydog>'"),
    ("vocab.json", {"<mydog>": 365}, f"vocab.json has '<mydog>' as 365, but .*{WHOLE} does not"),
]


@pytest.mark.parametrize(("file", "content", "message"), REFUSALS, ids=[each[2] for each in REFUSALS])
def test_a_refusal_names_the_cause(file, content, message, folder):
    shutil.copy(BASE / WHOLE, folder)
    (folder / file).write_text(json.dumps(content))
    with pytest.raises(SetupError, match=message):
        Tokenizer(Checkpoint(folder))
