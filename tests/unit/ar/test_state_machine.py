"""Scheduler, transfers, join and admission under any order of events, on a device that keeps labels."""

from collections import Counter, deque
from dataclasses import dataclass, field

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.support.labelled_device import DeviceWork, LabelledDevice
from triton_omni.api.errors import Cancelled, Overloaded, StageFailed
from triton_omni.ar.pytorch.blocks import BlockPool
from triton_omni.ar.pytorch.messages import (
    Abort,
    Load,
    MaskDone,
    Save,
    Stale,
    Step,
    SwapIn,
    SwapOut,
    TransferDone,
)
from triton_omni.ar.pytorch.scheduler import Scheduler
from triton_omni.ar.pytorch.sequence import CHUNK_TOKENS, TURN_STEPS
from triton_omni.coordinator.admission import Admission
from triton_omni.coordinator.span_tree import SpanTree, TextSpan
from triton_omni.jobs.messages import Failed, Finished, SamplingParams, TextJob, Tokens
from triton_omni.jobs.ticket import Blob, Ticket, check_prefix, layout_after

POOL_BLOCKS, STORE_BYTES, MAX_REQUESTS = 24, 10, 4
TRANSFER_S, DEADLINE_S = 10, 100

TREES = [  # each branch's spans, by the numbers that they get
    {"gen": [0]},
    {"gen": [0, 1], "cfg_text": [0]},
    {"gen": [0, 1], "cfg_text": [0, 2], "cfg_img": [3]},
]
# The device's n-th token is n, so a stop id says when the trigger comes.
GRAMMARS = st.sampled_from(["", "any"])
DECODINGS = st.none() | st.builds(
    SamplingParams, st.integers(1, 5), st.tuples(st.integers(0, 5)), grammar=GRAMMARS
)
# Two of these jobs can outgrow the pool.
LONG_DECODINGS = st.builds(
    SamplingParams, st.sampled_from([40, 60]), st.tuples(st.integers(15, 60)), grammar=GRAMMARS
)
PICK = st.integers(0, 7)


@dataclass
class Request:
    branches: dict
    first_length: int
    decoding: SamplingParams | None
    tree: SpanTree
    running: dict = field(default_factory=dict)  # job id: span


class Handoff(RuleBasedStateMachine):
    pool_blocks, seen = POOL_BLOCKS, Counter()

    @initialize(steps_in_flight=st.sampled_from([2, 1]), max_batch_tokens=st.sampled_from([1, 2, 20, 2048]))
    def start(self, steps_in_flight, max_batch_tokens):
        self.pool = BlockPool(self.pool_blocks)
        self.scheduler = Scheduler(
            self.pool,
            max_batch_tokens=max_batch_tokens,
            steps_in_flight=steps_in_flight,
            transfer_timeout_s=TRANSFER_S,
        )
        self.admission = Admission(MAX_REQUESTS, MAX_REQUESTS, STORE_BYTES)
        self.now, self.admitted, self.requests, self.jobs = 0.0, [], {}, {}
        self.endings, self.tokens, self.transfer_ids = Counter(), {}, set()
        self.device, self.copies, self.completions, self.delivered = deque(), [], [], []
        self.labels, self.turn = LabelledDevice(self.jobs), Counter()  # steps since entering the pool
        self.masks = []  # the jobs whose mask will be reported
        self.inputs, self.stale, self.disturbed, self.lost = [], 0, False, False

    # What can happen

    @rule(
        tree=st.sampled_from(TREES),
        length=st.sampled_from([1, 15, 40, CHUNK_TOKENS + 1]),
        decoding=DECODINGS,
        size=st.integers(0, STORE_BYTES),
    )
    def arrive(self, tree, length, decoding, size):
        name = f"request-{len(self.admitted)}"
        try:
            self.admission.admit([name], draws=True)
        except Overloaded:
            assert len(self.requests) == MAX_REQUESTS
            return
        self.admitted.append(name)
        spans = SpanTree({branch: [TextSpan((span,)) for span in path] for branch, path in tree.items()})
        self.requests[name] = Request(tree, length, decoding, spans)
        self.go_ahead(self.admission.reserve(name, size))
        self.advance()

    @precondition(lambda self: self.device)
    @rule(masks_are_late=st.booleans())
    def compute(self, masks_are_late=False):
        self.labels.masks_are_late = masks_are_late
        if done := self.labels.run(self.device.popleft()):
            self.completions.append(done)
        assert self.labels.swapped_blocks <= 2 * self.pool_blocks

    @precondition(lambda self: self.masks)
    @rule(pick=PICK)
    def finish_a_mask(self, pick):
        self.inputs.append(MaskDone(self.masks.pop(pick % len(self.masks))))
        self.advance()

    @precondition(lambda self: self.copies)
    @rule(pick=PICK, fails=st.sampled_from([False, False, False, True]))
    def copy(self, pick, fails):
        copy, job_id, began = self.copies.pop(pick % len(self.copies))
        self.disturbed |= fails
        result = StageFailed("the copy failed") if fails else "KV"
        if isinstance(copy, Save) and not fails:
            if self.now < began + TRANSFER_S:  # later, its blocks may be another's, and it must be ignored
                assert self.labels.holds(job_id, copy.blocks, copy.slots)
            tokens = len(copy.slots)
            checksum = job_id if self.now < began + TRANSFER_S else "late"
            result = Ticket(Blob(copy.key, 0, checksum), layout_after(copy.prefix, "model", tokens, tokens))
        self.completions.append(TransferDone(copy.transfer_id, result))

    @precondition(lambda self: self.completions)
    @rule(pick=PICK)
    def deliver(self, pick):
        place = pick % len(self.completions)
        if any(getattr(each, "unmasked", ()) for each in self.completions):
            place = 0  # the engine reports steps in order, and then the masks that they missed
        self.delivered.append(done := self.completions.pop(place))
        self.masks += sorted(getattr(done, "unmasked", ()))
        self.seen["unmasked"] += bool(getattr(done, "unmasked", ()))
        self.inputs.append(self.delivered[-1])
        self.advance()

    @precondition(lambda self: self.device or self.copies or self.completions or self.masks)
    @rule(rounds=st.integers(1, 4))
    def work_promptly(self, rounds):
        """Without it, few runs would get as far as a tree's later spans."""
        for _ in range(rounds):
            if self.completions:
                self.deliver(0)
            if self.masks:
                self.finish_a_mask(0)
            if self.copies:
                self.copy(0, fails=False)
            if self.device:
                self.compute()

    @precondition(lambda self: self.delivered)
    @rule(pick=PICK)
    def repeat(self, pick):
        before = self.stale
        self.inputs.append(self.delivered[-1 - pick % len(self.delivered)])
        self.advance()
        assert self.stale == before + 1

    @precondition(lambda self: self.completions)
    @rule(pick=PICK)
    def lose(self, pick):
        del self.completions[pick % len(self.completions)]
        self.lost = True

    @rule(seconds=st.sampled_from([0, TRANSFER_S, DEADLINE_S]))
    def take_an_empty_step(self, seconds):
        self.now += seconds
        self.disturbed |= seconds > 0
        self.advance()

    @precondition(lambda self: self.requests)
    @rule(pick=PICK)
    def abort(self, pick):
        self.end(list(self.requests)[pick % len(self.requests)])
        self.advance()

    # What must hold

    @invariant()
    def nothing_ends_twice_and_the_store_is_within_its_budget(self):
        assert set(self.endings.values()) <= {1}
        assert self.admission.in_flight == len(self.requests)
        assert self.admission.leased_bytes <= STORE_BYTES

    @invariant()
    def a_copy_under_way_keeps_its_blocks(self):
        for copy, _, began in self.copies:
            if isinstance(copy, Save) and self.now < began + TRANSFER_S:
                assert set(copy.blocks) <= self.pool._holders.keys()

    def teardown(self):
        """Left alone, everything ends. Time has to pass only if a completion was lost."""
        if not hasattr(self, "pool"):
            return
        for _ in range(4 * MAX_REQUESTS):
            self.finish_all_work()
            if self.lost:
                self.take_an_empty_step(DEADLINE_S)
        self.disturbed = False  # so the next request must succeed, whatever happened before it
        self.arrive(TREES[-1], 1, SamplingParams(3, (5,)), STORE_BYTES)
        self.finish_all_work()
        assert self.endings == dict.fromkeys([*self.admitted, *self.jobs], 1)
        assert (self.pool.in_use, len(self.scheduler._transfers), self.scheduler.waiting) == (0, 0, 0)
        assert (self.admission.in_flight, self.admission.waiting, self.admission.leased_bytes) == (0, 0, 0)
        assert len(self.pool.allocate(self.pool_blocks)) == self.pool_blocks
        assert not self.labels.swapped

    # The device, and the coordinator's part

    def finish_all_work(self):
        while self.device or self.copies or self.completions or self.masks:
            self.work_promptly(1)

    def advance(self):
        while True:
            inputs, self.inputs = self.inputs, []
            for decision in self.scheduler.advance(inputs, self.now):
                self.carry_out(decision)
            if not self.inputs:
                return

    def carry_out(self, decision):
        self.seen[type(decision).__name__] += 1
        if isinstance(decision, DeviceWork):
            self.device.append(decision)
        match decision:
            case Step():
                self.turn.update(chunk.job_id for chunk in decision.chunks)
            case SwapOut():
                assert self.turn.pop(decision.job_id) >= TURN_STEPS
            case SwapIn():
                assert not self.turn[decision.job_id]
            case Load() | Save():
                assert decision.transfer_id not in self.transfer_ids
                self.transfer_ids.add(decision.transfer_id)
                self.copies.append((decision, getattr(decision, "key", None), self.now))
            case Stale():
                self.stale += 1
            case Tokens():
                assert not self.endings[decision.job_id]
                self.tokens[decision.job_id] += decision.ids
            case Finished() | Failed():
                self.endings[decision.job_id] += 1
                self.job_ended(self.jobs[decision.job_id], decision)

    def job_ended(self, job, ending):
        if (request := self.requests.get(job.request_id)) is None:
            return
        span = request.running.pop(job.id)
        if isinstance(ending, Failed):
            assert self.disturbed, str(ending.failure.error)
            self.end(job.request_id)
            return
        count = min(job.decoding.max_tokens, job.decoding.stop_ids[0] + 1) if job.decoding else 0
        assert self.tokens[job.id] == tuple(range(count))
        assert ending.ticket.blob.checksum == job.id
        assert ending.ticket.tokens == len(job.ids) + max(count - 1, 0)
        request.tree.publish(span, ending.ticket)
        self.go_ahead([job.request_id])

    def go_ahead(self, names):
        for name in names:
            request = self.requests[name]
            for span in request.tree.start_ready():
                job = TextJob(
                    id=f"{name}.{span}",
                    request_id=name,
                    timeout_s=DEADLINE_S,
                    prefix=request.tree.prefix_of(span),
                    ids=tuple(range(3 if span else request.first_length)),
                    decoding=request.decoding if span < 2 else None,
                    publish_key=f"{name}.{span}",
                )
                assert job.id not in self.jobs
                self.jobs[job.id], self.tokens[job.id], request.running[job.id] = job, (), span
                self.inputs.append(job)
                self.masks += [job.id] * bool(job.decoding and job.decoding.grammar)
            branches = request.tree.join(request.branches)
            assert (branches is None) == bool(request.running)
            if branches:
                for branch, path in request.branches.items():
                    check_prefix(branches[branch], "model")
                    assert [ticket.blob.key for ticket in branches[branch]] == [f"{name}.{s}" for s in path]
                self.end(name)

    def end(self, name):
        self.endings[name] += 1
        self.inputs += [Abort(job_id, Cancelled("aborted")) for job_id in self.requests.pop(name).running]
        self.go_ahead(self.admission.leave(name))


class Crowded(Handoff):
    """The same events, with jobs that grow, in a pool that holds little more than the longest."""

    pool_blocks, seen = 12, Counter()

    @rule(
        tree=st.sampled_from(TREES),
        length=st.sampled_from([1, 40, 64]),
        decoding=LONG_DECODINGS,
        size=st.integers(0, 2),
    )
    def arrive(self, tree, length, decoding, size):
        super().arrive(tree, length, decoding, size)

    @precondition(lambda self: self.device)
    @rule(rounds=st.sampled_from([TURN_STEPS, 2 * TURN_STEPS]))
    def work_for_long(self, rounds):
        self.work_promptly(rounds)

    @precondition(lambda self: self.device and len(self.requests) > 1)
    @rule(aborts=st.booleans())
    def work_until_a_swap_is_queued(self, aborts):
        while self.device or self.copies or self.completions or self.masks:
            if swaps := [work for work in self.device if isinstance(work, SwapOut)]:
                if aborts and (name := self.jobs[swaps[0].job_id].request_id) in self.requests:
                    self.abort(list(self.requests).index(name))
                return
            if self.completions:
                self.deliver(0)
            elif self.masks:
                self.finish_a_mask(0)
            elif self.copies:
                self.copy(0, fails=False)
            else:
                self.compute(masks_are_late=len(self.delivered) % 5 == 0)


def test_every_request_ends_once_and_nothing_stays_held():
    run_state_machine_as_test(Handoff, settings=settings(max_examples=200, stateful_step_count=50))


def test_so_it_does_when_jobs_grow_and_are_swapped():
    run_state_machine_as_test(Crowded, settings=settings(max_examples=150, stateful_step_count=50))
    kinds = "SwapOut", "SwapIn", "DropSwapped", "unmasked"
    assert min(Crowded.seen[kind] for kind in kinds) >= 10, Crowded.seen
