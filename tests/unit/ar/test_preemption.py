"""Jobs that compete for the pool, simulated. The clock counts steps, and the device keeps labels."""

import random
from collections import Counter, defaultdict, deque

import pytest

from tests.support.labelled_device import DeviceWork, LabelledDevice
from triton_omni.ar.pytorch.blocks import BlockPool
from triton_omni.ar.pytorch.messages import Step, SwapOut
from triton_omni.ar.pytorch.scheduler import Scheduler
from triton_omni.ar.pytorch.sequence import TURN_STEPS
from triton_omni.bagel.spec.config import blocks_for
from triton_omni.jobs.messages import Failed, Finished, SamplingParams, TextJob, Tokens

CONTEXT = 512
pytestmark = pytest.mark.parametrize("in_flight", [1, 2])


class Simulation:
    def __init__(self, in_flight, pool_tokens=2 * CONTEXT):
        self.pool = BlockPool(blocks_for(pool_tokens))
        self.scheduler = Scheduler(self.pool, max_batch_tokens=2048, steps_in_flight=in_flight)
        self.now, self.jobs, self.ended, self.tokens = 0, {}, set(), defaultdict(list)
        self.device, self.queue, self.steps = LabelledDevice(self.jobs), deque(), []
        self.turn, self.preemptions = Counter(), Counter()

    def add(self, ids, tokens):
        name, decoding = f"job-{len(self.jobs)}", SamplingParams(tokens) if tokens else None
        fields = {"prefix": (), "ids": (0,) * ids, "decoding": decoding, "publish_key": None}
        self.jobs[name] = TextJob(id=name, request_id=name, timeout_s=1e9, **fields)
        self.tell(self.jobs[name])
        return name

    def chat(self):
        return self.add(8, CONTEXT - 8)

    def tell(self, event):
        for decision in self.scheduler.advance([event], self.now):
            assert not isinstance(decision, Failed)
            if isinstance(decision, DeviceWork):
                self.queue.append(decision)
            match decision:
                case Step():
                    self.steps.append(decision)
                    self.turn.update(chunk.job_id for chunk in decision.chunks)
                case SwapOut():
                    assert self.turn.pop(decision.job_id) >= TURN_STEPS
                    self.preemptions[decision.job_id] += 1
                case Tokens():
                    self.tokens[decision.job_id] += decision.ids
                case Finished():
                    self.ended.add(decision.job_id)

    def run(self, until):
        """Return how many steps it took."""
        began = self.now
        while not until():
            assert self.queue, "deadlock"
            assert self.now < began + 20_000, "starvation"
            if done := self.device.run(self.queue.popleft()):
                self.now += 1
                self.tell(done)
            assert self.pool.in_use + self.device.swapped_blocks <= 3 * self.pool.size
            assert self.device.swapped_blocks <= 2 * self.pool.size
        return self.now - began

    def finish(self, name):
        return self.run(lambda: name in self.ended)

    def finish_all(self):
        self.run(lambda: len(self.ended) == len(self.jobs))
        for name, job in self.jobs.items():
            assert self.tokens[name] == list(range(job.decoding.max_tokens if job.decoding else 0))
        assert (self.pool.in_use, self.scheduler.waiting, self.device.swapped) == (0, 0, {})


@pytest.mark.parametrize(("ids", "tokens"), [(20, 0), (300, 0), (20, 6), (200, 100)])
@pytest.mark.parametrize("pool_tokens", [2 * CONTEXT, CONTEXT], ids=["default", "halved"])
@pytest.mark.parametrize("full", [False, True], ids=["just begun", "pool full"])
def test_a_short_job_beside_two_endless_chats_takes_at_most_five_times_its_steps(
    in_flight, pool_tokens, full, ids, tokens
):
    alone, crowded = Simulation(in_flight, pool_tokens), Simulation(in_flight, pool_tokens)
    chats = [crowded.chat(), crowded.chat()]
    crowded.run(lambda: not crowded.pool.free if full else crowded.now)
    steps = crowded.finish(short := crowded.add(ids, tokens))
    if ids + tokens <= CONTEXT // 2 or pool_tokens > CONTEXT or not full:  # within the bound on swapped KV
        assert steps <= 5 * alone.finish(alone.add(ids, tokens))
    assert short in crowded.ended
    assert not full or any(crowded.preemptions[chat] for chat in chats)
    crowded.finish_all()


def test_long_chats_end_though_newcomers_never_stop(in_flight):
    simulation = Simulation(in_flight)
    chats, shorts = {simulation.chat(), simulation.chat()}, set()

    def keep_the_pool_busy():
        shorts.difference_update(simulation.ended)
        while len(shorts) < 8:
            shorts.add(simulation.add(100, 3 + len(simulation.jobs) % 7))
        return chats <= simulation.ended

    simulation.run(keep_the_pool_busy)
    assert simulation.preemptions.keys() == chats
    simulation.finish_all()


def test_two_chats_that_do_not_fit_together_seldom_swap(in_flight):
    simulation = Simulation(in_flight, CONTEXT)
    simulation.chat(), simulation.chat()
    simulation.finish_all()
    assert 1 <= simulation.preemptions.total() <= 3


def test_at_the_bound_on_swapped_kv_newcomers_wait_and_the_pool_stays_busy(in_flight):
    simulation = Simulation(in_flight)
    chats = [simulation.add(CONTEXT - 100, 100) for _ in range(12)]
    simulation.run(lambda: simulation.ended)
    assert [bool(simulation.tokens[chat]) for chat in chats[:6]] == [True] * 4 + [False] * 2
    simulation.finish_all()
    assert simulation.now <= 1.1 * 6 * 101, "two at a time, as if each had reserved all"


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_jobs_ends(in_flight, seed):
    dice, simulation = random.Random(seed), Simulation(in_flight, 256)
    for _ in range(30):
        ids = dice.choice([1, 20, 100, 200])
        simulation.add(ids, dice.choice([0, 5, 40, 256 - ids]))
        pause_ends = simulation.now + dice.choice([0, 1, 30])
        simulation.run(lambda end=pause_ends: simulation.now >= end or not simulation.queue)
    simulation.finish_all()
    assert simulation.preemptions


@pytest.mark.parametrize(("chats", "tokens"), [(2, CONTEXT - 8), (6, 60)])
def test_jobs_that_grow_side_by_side_keep_adjacent_blocks(in_flight, chats, tokens):
    simulation = Simulation(in_flight)
    for _ in range(chats):
        simulation.add(8, CONTEXT - 8)
    simulation.run(lambda: len(simulation.tokens["job-0"]) == tokens)
    for chunk in (chunk for step in simulation.steps for chunk in step.chunks):
        assert chunk.blocks == tuple(range(chunk.blocks[0], chunk.blocks[-1] + 1))
