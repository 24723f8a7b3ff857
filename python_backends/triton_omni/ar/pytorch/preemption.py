"""The policy for a full KV pool: which jobs may have more blocks, and which are swapped out."""

from collections.abc import Collection

from triton_omni.ar.pytorch.sequence import Phase, Sequence

_LONGEST_PAUSE_STEPS = 512


def pause_steps(preempted: Sequence) -> int:
    """Return the steps until a victim may preempt others. Short jobs return soon; long ones seldom swap."""
    return min(preempted.steps, _LONGEST_PAUSE_STEPS)


class Overcommit:
    """Keeps all KV, in the pool and swapped out, within twice the pool, and yet lets every job finish.

    The oldest jobs, as many as would fit the pool together at their longest, may always grow. The others
    share a further allowance of one pool, and each becomes one of the oldest as earlier jobs end.
    """

    def __init__(self, by_arrival: Collection[Sequence], pool_blocks: int) -> None:
        self._sharing: set[Sequence] = set()
        self._left, promised = pool_blocks, 0
        for sequence in by_arrival:
            promised += sequence.most_blocks
            if promised > pool_blocks:
                self._sharing.add(sequence)
                self._left -= sequence.granted

    def allows(self, sequence: Sequence) -> bool:
        return sequence not in self._sharing or sequence.blocks_wanted - sequence.granted <= self._left

    def grant(self, sequence: Sequence) -> None:
        if sequence in self._sharing:
            self._left -= sequence.blocks_wanted - sequence.granted
        sequence.granted = sequence.blocks_wanted


def choose_victims(
    claimant: Sequence, shortfall: int, sequences: Collection[Sequence], overcommit: Overcommit, step: int
) -> list[Sequence] | None:
    """Choose jobs to swap out for `shortfall` blocks. Return None if they would not free enough.

    Jobs that cannot continue anyway come first. Once the claimant is due, the others follow in the order in
    which they entered the pool. That order is stable, so the choice holds while the victims' last steps
    finish.
    """
    others = [s for s in sequences if s.phase is Phase.RUNNING and s is not claimant and s.had_its_turn]
    stuck = {s for s in others if s.lacks_blocks and not overcommit.allows(s)}
    victims = []
    for other in sorted(others, key=lambda s: (s not in stuck, s.resident_since)):
        if shortfall > 0 and (other in stuck or claimant.due <= step):
            victims.append(other)
            shortfall -= len(other.blocks)
    if shortfall > 0:
        return None
    for victim in victims[::-1]:  # a large victim may have made a small one unnecessary
        if shortfall + len(victim.blocks) <= 0:
            victims.remove(victim)
            shortfall += len(victim.blocks)
    return victims
