"""When the pool is short: who may have more blocks, and who gives way."""

from collections.abc import Collection

from triton_omni.ar.pytorch.sequence import Phase, Sequence

_LONGEST_PAUSE_STEPS = 512


def pause_steps(preempted: Sequence) -> int:
    """How long until it may preempt others in turn. Short jobs are soon back, and long ones seldom swap."""
    return min(preempted.steps, _LONGEST_PAUSE_STEPS)


class Overcommit:
    """Keeps all KV, in the pool and swapped out, within twice the pool, and yet lets every job finish.

    The oldest jobs, as many as would fit the pool together at their longest, may always grow. The others
    share one more pool's worth, and each joins the oldest as those end.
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
    """Whom to swap out for `shortfall` blocks, or None if that would not be enough.

    First those that cannot go on anyway. Then, once the claimant is due, whoever entered the pool first.
    Running does not change that order, so the choice stands while the victims' last steps end.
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
    for victim in victims[::-1]:  # a large one may have made a small one needless
        if shortfall + len(victim.blocks) <= 0:
            victims.remove(victim)
            shortfall += len(victim.blocks)
    return victims
