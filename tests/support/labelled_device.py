"""In place of the AR engine's device: a slot holds its job's id and its number, and reads check both."""

from collections import Counter

from triton_omni.ar.pytorch.messages import DropSwapped, Install, Step, StepDone, SwapIn, SwapOut
from triton_omni.ar.pytorch.sequence import CHUNK_TOKENS
from triton_omni.bagel.spec.config import BLOCK_TOKENS, blocks_for
from triton_omni.jobs.ticket import slot_count

DeviceWork = Step | Install | SwapOut | SwapIn | DropSwapped


class LabelledDevice:
    """A job's n-th token is n, so a stop id says when the trigger comes. A grammar's masks may be late."""

    def __init__(self, jobs):
        self.jobs, self.kv, self.pending, self.swapped = jobs, {}, {}, {}
        self.draws, self.masks_are_late = Counter(), False

    @property
    def swapped_blocks(self):
        return sum(blocks_for(len(kv)) for kv, _ in self.swapped.values())

    def holds(self, job_id, blocks, slots):
        return all(self.kv.get(place(blocks, slot)) == (job_id, slot) for slot in slots)

    def run(self, work):
        """Return a step's completion."""
        match work:
            case Step():
                tokens = [self._run_chunk(chunk) for chunk in work.chunks]
                unmasked = frozenset(chunk.job_id for chunk in work.chunks if self._misses_its_mask(chunk))
                return StepDone(work.id, [token for token in tokens if token is not None], {}, unmasked)
            case Install():
                self._write(work.job_id, work.blocks, range(slot_count(self.jobs[work.job_id].prefix)))
            case SwapOut():
                assert work.job_id not in self.swapped
                assert self.holds(work.job_id, work.blocks, range(work.slots))
                kv = [self.kv[place(work.blocks, slot)] for slot in range(work.slots)]
                self.swapped[work.job_id] = kv, self.pending.get(place(work.blocks, work.slots))
            case SwapIn():
                kv, pending = self.swapped.pop(work.job_id)
                self.kv.update({place(work.blocks, slot): label for slot, label in enumerate(kv)})
                self.pending[place(work.blocks, len(kv))] = pending
            case DropSwapped():
                del self.swapped[work.job_id]
        return None

    def _misses_its_mask(self, chunk):
        if not (chunk.draw and chunk.draw.params.grammar):
            return False
        missed = self.masks_are_late or chunk.draw.number != self.draws[chunk.job_id]
        self.draws[chunk.job_id] += not missed
        return missed

    def _run_chunk(self, chunk):
        job_id, end = chunk.job_id, chunk.first_slot + chunk.tokens
        job = self.jobs[job_id]
        assert self.holds(job_id, chunk.blocks, range(chunk.first_slot))
        done = chunk.first_slot - slot_count(job.prefix)
        assert chunk.ids == job.ids[done : done + CHUNK_TOKENS]
        if chunk.ids:
            assert done % CHUNK_TOKENS == 0
        else:
            assert self.pending[place(chunk.blocks, chunk.first_slot)] == (job_id, chunk.first_slot)
        self._write(job_id, chunk.blocks, range(chunk.first_slot, end))
        if chunk.draw is None:
            return None
        self.pending[place(chunk.blocks, end)] = job_id, end
        return chunk.draw.number

    def _write(self, job_id, blocks, slots):
        self.kv.update({place(blocks, slot): (job_id, slot) for slot in slots})


def place(blocks, slot):
    return blocks[slot // BLOCK_TOKENS], slot % BLOCK_TOKENS
