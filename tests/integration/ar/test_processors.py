"""Penalties, biases, log-probabilities and grammars on every engine, against a plain loop over the logits."""

import functools
import json
import re
import threading
import time

import numpy as np
import pytest
import torch

from tests.support import reference
from tests.support.engine_rig import REAL, Bench
from tests.support.plain import PlainBagel
from tests.support.rig import WAIT_S
from triton_omni.api.json_inputs import Constraint
from triton_omni.ar.trtllm import handoff
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.files.grammar import Grammars, Matcher
from triton_omni.bagel.files.tokenizer import Tokenizer
from triton_omni.jobs.messages import Finished, SamplingParams, Tokens

TOKENIZER = Tokenizer(Checkpoint(reference.CHECKPOINT))
END, IDS = TOKENIZER.markers.text_end, tuple(range(40, 70))
ENGINES = [(engine, overlaps) for engine in ("pytorch", "trtllm") for overlaps in (True, False)]
PENALTIES = {"repetition_penalty": 1.3, "prompt_ids": IDS, "frequency_penalty": 0.4, "presence_penalty": 0.3}


def grammar(kind, value, thought="none"):
    return Grammars(TOKENIZER).compile(Constraint(kind, value), "field", thought)


def letters(count, **options):
    return SamplingParams(count, (END,), grammar=grammar("regex", "[a-m]{500}"), **options)


def outcome(job):
    assert isinstance(job.ending(), Finished), job.ending()
    return job.tokens, [each for event in job.events if isinstance(event, Tokens) for each in event.logprobs]


@pytest.fixture(scope="module", params=ENGINES, ids=str)
def shared_bench(request, library, tmp_path_factory):
    engine, overlaps = request.param
    with Bench(tmp_path_factory.mktemp("store"), engine, async_scheduling=overlaps) as bench:
        yield bench


@pytest.fixture(scope="module")
def logits_after():
    plain = PlainBagel(reference.CHECKPOINT)
    head = plain.weights["language_model.lm_head.weight"]
    return lambda ids: (head @ plain._forward([plain.ids(ids)])[-1]).double().numpy()


@functools.cache
def recompute(logits_after, params):
    """vLLM's order, token by token. The only grammar that it knows is that of `letters`."""
    tokens, logprobs = [], []
    for number in range(params.first_draw, params.first_draw + params.max_tokens):
        logits, output = logits_after([*IDS, *tokens]), [*params.earlier_ids, *tokens]
        if params.grammar:
            logits[[not re.fullmatch(b"[a-m]+", TOKENIZER.spell(id)) for id in range(len(logits))]] = -np.inf
        logprobs.append(logits - np.log(np.exp(logits).sum()))
        for id, bias in params.logit_bias:
            logits[id] += bias
        for id in {*params.prompt_ids, *output}:
            logits[id] *= params.repetition_penalty ** (-1 if logits[id] > 0 else 1)
        for id in set(output):
            logits[id] -= params.frequency_penalty * output.count(id) + params.presence_penalty
        order, place = np.argsort(-logits, kind="stable"), 0
        if params.temperature:
            weights = np.exp((logits[order] - logits.max()) / params.temperature)
            sums = weights[weights >= params.min_p][: params.top_k or None].cumsum()
            kept = sums[sums >= params.top_p * sums[-1]][0]
            place = np.argmax(sums >= np.random.default_rng([params.seed, number]).random() * kept)
        tokens.append(int(order[place]))
    return tokens, logprobs


BIASES = tuple((id, id % 7 - 2.0) for id in range(30, 130))
CASES = {
    "logprobs": {"top_logprobs": 0},
    "bias": {"logit_bias": BIASES},
    "repetition": {"repetition_penalty": 3.0, "prompt_ids": tuple(range(200))},
    "frequency": {"frequency_penalty": -2.0, "earlier_ids": (7, 7, 8)},
    "presence": {"presence_penalty": 2.0, "earlier_ids": (54, 54, 23)},
    "min_p": {"min_p": 0.4, "temperature": 2.0, "top_p": 0.7},
    "greedy": {**PENALTIES, "logit_bias": BIASES, "earlier_ids": (75, 75, 82), "top_logprobs": 5},
    "sampled": {
        **PENALTIES,
        "logit_bias": BIASES,
        "min_p": 0.1,
        "temperature": 0.8,
        "top_k": 9,
        "top_p": 0.9,
        "first_draw": 5,
        "seed": 3,
        "top_logprobs": 1000,
    },
    "constrained": {**PENALTIES, "logit_bias": BIASES, "temperature": 1.0, "top_logprobs": 1000},
}


@pytest.mark.skipif(REAL, reason="bfloat16 may take another turn")
@pytest.mark.parametrize("case", CASES)
def test_tokens_and_logprobs_equal_a_plain_recomputation(bench, logits_after, case):
    params = (letters if case == "constrained" else SamplingParams)(12, **CASES[case])
    (tokens, logprobs), (expected, rows) = outcome(bench.start(IDS, params)), recompute(logits_after, params)
    assert tokens == expected
    unprocessed = SamplingParams(12, temperature=params.temperature, top_p=params.top_p)
    assert (tokens == bench.finish(IDS, unprocessed).tokens) == (case == "logprobs")
    assert len(logprobs) == (0 if params.top_logprobs is None else 12)
    for token, found, row in zip(tokens, logprobs, rows, strict=False):
        assert found.chosen == pytest.approx(row[token], abs=1e-4)
        likeliest = np.sort(row[np.isfinite(row)])[::-1][: params.top_logprobs].tolist()
        assert [value for _, value in found.top] == pytest.approx(likeliest, abs=1e-4)
        assert [row[id] for id, _ in found.top] == pytest.approx(likeliest, abs=1e-4)


def crowd(count):
    return [
        SamplingParams(count),
        SamplingParams(count, temperature=1.0, seed=1, top_logprobs=3, min_p=0.05),
        SamplingParams(count, top_logprobs=2, **PENALTIES),
        letters(count, temperature=1.0, seed=2, top_logprobs=2, **PENALTIES),
    ]


@pytest.mark.skipif(REAL, reason="the library does not promise the same bytes")
def test_neighbours_change_no_token_and_no_logprob(bench):
    alone = [outcome(bench.start(IDS, params)) for params in crowd(12)]
    assert [*map(outcome, [bench.start(IDS, params) for params in crowd(12)])] == alone


def test_nor_do_preemption_late_masks_and_the_scheduling_mode(make_rig, monkeypatch):
    roomy = make_rig(dtype="bfloat16", async_scheduling=False)
    tight = make_rig(dtype="bfloat16", kv_cache_tokens=112)
    alone = [(outcome(job), roomy.kv(job)) for job in (roomy.text(IDS, p, publish=True) for p in crowd(60))]
    mask_after, swapped = Matcher.mask_after, set()

    def often_late(matcher, token):
        time.sleep(0.03 * (token is None or token % 3 == 0))
        return mask_after(matcher, token)

    monkeypatch.setattr(Matcher, "mask_after", often_late)
    tight.gate(tight.ar, "_swap_in", lambda swap: swapped.add(swap.job_id))
    busy = tight.gate(tight.runner, "run")
    jobs = [tight.text(IDS, params, publish=True) for params in crowd(60)]
    tight.settle()
    busy.open()
    for job, (expected, kv) in zip(jobs, alone, strict=True):
        assert outcome(job) == expected
        assert torch.equal(tight.kv(job), kv)
    assert swapped >= {job.id for job in jobs[1:]}
    assert not tight.runner.processors


def test_a_constrained_text_matches_and_then_ends(bench):
    fields = {"name": {"type": "string", "maxLength": 5}, "age": {"enum": [3, 40]}}
    schema = {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
    for seed in range(3):
        params = SamplingParams(200, (END,), temperature=5.0, seed=seed, grammar=grammar("json", schema))
        *text, last = bench.finish(IDS, params, publish=True).tokens
        value = json.loads(b"".join(map(TOKENIZER.spell, text)))
        assert (last, [*value]) == (END, [*fields])
        assert len(value["name"]) <= 5
        assert value["age"] in (3, 40)


@pytest.mark.parametrize("penalty", [5e-324, 1e308])
def test_no_penalty_or_bias_gets_a_forbidden_token_chosen(bench, penalty):
    everything, biases = tuple(range(TOKENIZER.vocabulary)), ((END, 100.0), (0, 100.0))
    params = letters(8, temperature=1.0, repetition_penalty=penalty, prompt_ids=everything, logit_bias=biases)
    assert re.fullmatch("[a-m]{8,}", TOKENIZER.decode(bench.finish(IDS, params).tokens))


@pytest.mark.parametrize(
    "fault",
    [
        {"logit_bias": ((TOKENIZER.vocabulary, 1.0),)},
        {"prompt_ids": (-1,), "repetition_penalty": 2.0},
        {"earlier_ids": (10**6,), "presence_penalty": 1.0},
        {"min_p": -1.0, "temperature": 1.0},
        {"repetition_penalty": 0.0},
        {"top_logprobs": -1},
    ],
    ids=lambda fault: next(iter(fault)),
)
def test_a_job_that_would_fail_its_step_is_refused(bench, fault):
    assert (
        bench.start(IDS, SamplingParams(2, **fault)).error_text().startswith("stage_failed: ar: a job needs")
    )


def test_a_matchers_error_fails_its_job_alone(bench):
    neighbour = bench.start(IDS, letters(30))
    unreadable = bench.start(IDS, SamplingParams(9, grammar="start: ("))
    # After its first letter, nothing can follow.
    dead_end = bench.start(
        IDS, SamplingParams(9, grammar=letters(1).grammar.replace("@answer", '\\"q\\" x\\nx: x'))
    )
    assert unreadable.error_text().startswith("invalid_argument: the answer's constraint is not valid")
    assert dead_end.error_text().startswith("invalid_argument: the answer's constraint is unsatisfiable")
    assert (unreadable.tokens, TOKENIZER.decode(dead_end.tokens)) == ([], "q")
    assert len(outcome(neighbour)[0]) == 30


@pytest.mark.parametrize("first", [True, False], ids=["the first", "a later one"])
def test_a_stuck_mask_holds_up_no_neighbour(bench, monkeypatch, first):
    expected, stuck, released = bench.finish(IDS, letters(5)).tokens, threading.Event(), threading.Event()
    mask_after = Matcher.mask_after

    def held(matcher, token):
        if (token is None) == first:
            stuck.set()
            assert released.wait(WAIT_S)
        return mask_after(matcher, token)

    monkeypatch.setattr(Matcher, "mask_after", held)
    monkeypatch.setattr(handoff, "_MASK_WAIT_S", 0.3)
    job, aborted = bench.start(IDS, letters(5)), bench.start(IDS, letters(5))
    assert stuck.wait(WAIT_S)
    bench.finish(IDS, SamplingParams(20))
    bench.engine.abort(aborted.id)
    aborted.ending()
    if bench.settings.ar_engine == "trtllm" and not first:  # the library cannot leave a job out of a step
        assert "its masks would hold up other requests" in job.error_text()
        released.set()
    else:
        released.set()
        assert outcome(job)[0] == expected
