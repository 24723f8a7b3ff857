"""Combines the files in which transformers saves a tokenizer into the text of one `tokenizer.json`."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import pre_tokenizers

from triton_omni.api.errors import SetupError, quote
from triton_omni.bagel.files.weight_files import downloaded
from triton_omni.bagel.spec.config import read_json

_WHOLE, _CONFIG, _ADDED = "tokenizer.json", "tokenizer_config.json", "added_tokens.json"
_VOCAB, _MERGES = "vocab.json", "merges.txt"
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# Only Qwen2.5's own added tokens can be special, which makes them ordinary text when they are typed.
_QWENS = re.compile(
    r"<\|(endoftext|(im|object_ref|box|quad|vision)_(start|end)|(vision|image|video)_pad"
    r"|fim_(prefix|middle|suffix|pad)|repo_name|file_sep)\|>|</?tool_call>"
)
# How Qwen2 splits text into words. Only `tokenizer.json` records it.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class AddedToken(NamedTuple):
    id: int
    content: str
    flags: dict[str, bool]
    file: Path

    @property
    def is_qwens(self) -> bool:
        return bool(_QWENS.fullmatch(self.content))

    def as_json(self) -> dict[str, object]:
        return {"content": self.content, **self.flags, "special": self.flags["special"] and self.is_qwens}


@dataclass(frozen=True)
class StoredTokenizer:
    text: str
    is_amended: bool  # otherwise `text` is that of the first source
    sources: list[Path]
    tokens: list[AddedToken]
    largest_id: int

    @property
    def origin(self) -> str:
        return " with ".join(map(str, self.sources))


def read_tokenizer(folder: Path, base: Path | None) -> StoredTokenizer:
    """The base's files count only if `folder` has no `tokenizer.json`, and then `folder`'s override them."""
    home = base if base and not os.path.lexists(folder / _WHOLE) else folder
    folders, sources = dict.fromkeys((home, folder)), []
    if os.path.lexists(home / _WHOLE):
        sources.append(home / _WHOLE)
    elif not any((each / _VOCAB).exists() and (each / _MERGES).exists() for each in folders):
        raise SetupError(f"cannot read {home / _WHOLE}: there is none; --base-model can supply it")
    text = _read_text(home / _WHOLE).replace("\r", "") if sources else _empty_tokenizer()
    with _reading(home / _WHOLE):
        whole = json.loads(text)
        model, listed = whole["model"], _listed_in(whole, home / _WHOLE)
        for each in folders:
            if not os.path.lexists(each / _WHOLE):
                sources += _replace_words(model, each)
        vocab: dict[str, int] = dict(model["vocab"])
        largest = max(vocab.values())

    tokens: list[AddedToken] = []
    for each in folders:
        own = added_tokens(each, listed if each == home else [])
        ids, contents = {token.id for token in own}, {token.content for token in own}
        known = {token[:2]: token for token in tokens}
        tokens = [token for token in tokens if token.id not in ids and token.content not in contents]
        tokens += [known.get(token[:2], token) for token in own]
    tokens.sort(key=lambda token: token.id)
    sources = list(dict.fromkeys(sources + [token.file for token in tokens]))
    _refuse_contradictions(home, folder, vocab, tokens)

    # The library ignores the ids of added tokens and counts on from the vocabulary, unless that has them.
    fresh = [token.id for token in listed if token.content not in vocab]
    is_amended = (
        sources != [home / _WHOLE]
        or fresh != list(range(len(vocab), len(vocab) + len(fresh)))
        or any(token.flags["special"] and not token.is_qwens for token in tokens)
    )
    if is_amended:
        model["vocab"] = vocab | {token.content: token.id for token in tokens}
        whole["added_tokens"] = [{"id": token.id, **token.as_json()} for token in tokens]
        text = json.dumps(whole)
    return StoredTokenizer(text, is_amended, sources, tokens, max([largest, *(token.id for token in tokens)]))


def added_tokens(folder: Path, listed: list[AddedToken] | None = None) -> list[AddedToken]:
    """Return the tokens that a folder's files add. Pass those `listed` in `tokenizer.json` if it is read."""
    with _reading(folder / _WHOLE):
        found = list(_listed_in(_json(folder / _WHOLE), folder / _WHOLE) if listed is None else listed)
    with _reading(file := folder / _CONFIG):
        entries = _json(file).get("added_tokens_decoder") or {}
        found += [_token(int(id), entry, file) for id, entry in entries.items()]
    with _reading(file := folder / _ADDED):
        found += [_token(id, {"content": name, "special": True}, file) for name, id in _json(file).items()]
    first: dict[int | str, AddedToken] = {}
    for token in found:
        for other in first.setdefault(token.id, token), first.setdefault(token.content, token):
            if other[:2] != token[:2]:
                raise SetupError(
                    f"{other.file} adds {quote(other.content)} as {other.id}, but {token.file} adds "
                    f"{quote(token.content)} as {token.id}; remove the file that the trainer did not use"
                )
    return [token for key, token in first.items() if isinstance(key, int)]


def _listed_in(whole: dict[str, Any], file: Path) -> list[AddedToken]:
    return [_token(entry["id"], entry, file) for entry in whole.get("added_tokens") or ()]


def _token(id: object, entry: dict[str, Any], file: Path) -> AddedToken:
    content, flags = entry["content"], {flag: entry.get(flag, False) for flag in _FLAGS}
    if isinstance(id, bool) or not (isinstance(id, int) and id >= 0 and isinstance(content, str) and content):
        raise SetupError(
            f"{file}: a token needs text and a whole number, got {quote(content)} and {quote(id)}"
        )
    return AddedToken(id, content, flags, file)


def _replace_words(model: dict[str, Any], folder: Path) -> Iterator[Path]:
    """Take the vocabulary and merges that BAGEL's own tokenizer class saves. Yield the files that differ."""
    if os.path.lexists(file := folder / _VOCAB) and (vocab := _json(file)) != model["vocab"]:
        if not (vocab and all(isinstance(id, int) for id in vocab.values())):
            raise SetupError(f"{file} must map tokens to whole numbers")
        model["vocab"] = vocab
        yield file
    if os.path.lexists(file := folder / _MERGES):
        lines = _read_text(file).splitlines()
        merges = [line.split() for line in lines if line.strip() and not line.startswith("#version")]
        before = [each.split(" ") if isinstance(each, str) else each for each in model["merges"]]
        lost = before[len(merges) :] if merges == before[: len(merges)] else []
        if not merges or (lost and "".join(lost[0]) in model["vocab"]):
            raise SetupError(f"{file} is cut short: it lacks merges that the vocabulary needs")
        if merges != before:
            model["merges"] = merges
            yield file


def _refuse_contradictions(home: Path, folder: Path, vocab: dict[str, int], tokens: list[AddedToken]) -> None:
    words = {id: word for word, id in vocab.items()}
    for token in tokens:
        # A fine-tune's token may take the id of a rare word, but typed text must never become a marker.
        if token.is_qwens and (word := words.get(token.id, token.content)) != token.content:
            raise SetupError(
                f"{token.file} adds {token.content} as {token.id}, but that is the word {quote(word)}; "
                f"give the trainer's ids in {folder / _ADDED}"
            )
        if (id := vocab.get(token.content, token.id)) != token.id:
            raise SetupError(
                f"{token.file} adds {quote(token.content)} as {token.id}, but it is already {id}"
            )
    ids = vocab | {token.content: token.id for token in tokens}
    for word, id in (_json(home / _VOCAB) if home == folder else {}).items():
        if ids.get(word) != id:
            raise SetupError(
                f"{home / _VOCAB} has {quote(word)} as {quote(id)}, but {home / _WHOLE} does not; "
                "remove the file that the trainer did not use"
            )
    for file in folder / _CONFIG, folder / "special_tokens_map.json":
        with _reading(file):
            config = _json(file)
            extra = config.get("extra_special_tokens") or ()  # a list, or tokens by their roles
            named = extra.values() if isinstance(extra, dict) else extra
            for entry in (*(config.get("additional_special_tokens") or ()), *named):
                name = entry if isinstance(entry, str) else entry["content"]
                if name not in ids and not _QWENS.fullmatch(name):
                    raise SetupError(f"{file} names the token {quote(name)}; give its id in {_ADDED}")


def _empty_tokenizer() -> str:
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.normalizer, tokenizer.decoder = tokenizers.normalizers.NFC(), tokenizers.decoders.ByteLevel()
    split = pre_tokenizers.Split(tokenizers.Regex(_WORDS), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    return str(tokenizer.to_str())


def _json(file: Path) -> dict[str, Any]:
    return read_json(downloaded(file)) if os.path.lexists(file) else {}


def _read_text(file: Path) -> str:
    with _reading(file):
        return downloaded(file).read_bytes().decode("utf-8-sig")


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {file}: {error}") from None
    except (AttributeError, KeyError, TypeError) as error:
        raise SetupError(f"cannot read {file}: it is not as transformers saves it ({error!r})") from None
