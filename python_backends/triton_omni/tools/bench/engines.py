"""Runs both AR engines on the same fresh prompts, and compares their speed and their answers."""

import os
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from triton_omni.api.result import Result
from triton_omni.bagel.files.hub import open_checkpoint
from triton_omni.bagel.files.tokenizer import Tokenizer
from triton_omni.client import Client
from triton_omni.tools.bench.report import Measurement
from triton_omni.tools.bench.target import BenchTarget, at_once, seconds

_HEROES = ("baker", "diver", "fox", "judge", "nurse", "pilot", "robot", "sailor", "tailor", "violinist")
_PLACES = ("desert", "forest", "harbour", "library", "market", "mine", "monastery", "station", "tower", "zoo")


@dataclass(frozen=True)
class _Workload:
    name: str
    clients: int
    inputs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def samples(self) -> bool:
        return "temperature" in self.inputs


@dataclass(frozen=True)
class _Outcome:
    tokens_a_second: float  # in the best round
    answers: list[Result]


def engines(target: BenchTarget, seed: int) -> Iterator[Measurement]:
    """Run one server after the other. TensorRT-LLM goes first, as it is more likely to fail at start."""
    most = target.settings.max_requests
    workloads = [
        *(_Workload("greedy", clients) for clients in sorted({1, min(16, most), min(48, most)})),
        _Workload("sampled", min(16, most), {"temperature": 1.0}),
        _Workload("with a picture", min(4, most), {"images": target.source()}),
    ]
    trtllm, pytorch = (_run_engine(target, engine, workloads, seed) for engine in ("trtllm", "pytorch"))
    pairs: dict[bool, list[tuple[Result, Result]]] = {False: [], True: []}
    for workload, theirs, ours in zip(workloads, trtllm, pytorch, strict=True):
        name = f"trtllm over pytorch, {workload.clients} at once, {workload.name}"
        yield Measurement(name, theirs.tokens_a_second, ours.tokens_a_second, "tokens/s")
        pairs[workload.samples] += zip(theirs.answers, ours.answers, strict=True)
    tokenizer = Tokenizer(open_checkpoint(target.settings))
    for samples, answers in pairs.items():
        yield from _compare("Sampled" if samples else "Greedy", answers, tokenizer)


def _run_engine(
    target: BenchTarget, engine: str, workloads: Sequence[_Workload], seed: int
) -> list[_Outcome]:
    chance, outcomes = random.Random(seed), []
    with target.serve(target.settings.model_copy(update={"ar_engine": engine})) as client:
        for workload in workloads:
            _round(client, workload, chance, 4)  # warms up, and leaves the picture in the span cache
            rounds = [_round(client, workload, chance, target.tokens) for _ in range(target.repeats)]
            best = max(each.tokens_a_second for each in rounds)
            outcomes.append(_Outcome(best, [answer for each in rounds for answer in each.answers]))
    return outcomes


def _round(client: Client, workload: _Workload, chance: random.Random, tokens: int) -> _Outcome:
    ask = partial(client.generate, modality="text", max_tokens=tokens, ignore_eos=True, **workload.inputs)
    asks = [partial(ask, _prompt(chance), seed=chance.getrandbits(31)) for _ in range(workload.clients)]
    answers: list[Result] = []
    taken = seconds(lambda: answers.extend(at_once(*asks)))
    return _Outcome(sum(map(_length, answers)) / taken, answers)


def _prompt(chance: random.Random) -> str:
    """Make a prompt of real words. After random tokens, logits are so close that rounding changes answers."""
    hero, place, year = chance.choice(_HEROES), chance.choice(_PLACES), chance.randrange(1000, 3000)
    return f"Write a long story about a {hero} in a {place}, in the year {year}."


def _compare(
    kind: str, pairs: Sequence[tuple[Result, Result]], tokenizer: Tokenizer
) -> Iterator[Measurement]:
    same = agreed = 0
    for theirs, ours in pairs:
        if (theirs.text, _length(theirs)) == (ours.text, _length(ours)):
            same, agreed = same + 1, agreed + _length(ours)
        else:  # a server returns no ids, so the common opening is tokenised again
            opening = tokenizer.encode(os.path.commonprefix([theirs.text, ours.text]))  # noqa: RUF071 (no paths)
            agreed += min(len(opening), _length(ours) - 1)
    yield Measurement(f"{kind} answers that are the same", same, len(pairs), "answers")
    total = sum(_length(ours) for _, ours in pairs)
    yield Measurement(f"{kind} tokens before an answer's first difference", agreed, total, "tokens")


def _length(answer: Result) -> int:
    return int(answer.info["usage"]["completion_tokens"])
