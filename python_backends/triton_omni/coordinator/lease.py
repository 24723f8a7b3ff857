"""The most room that an answer can take. It is reserved at once, so that no round waits while holding."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from triton_omni.api.errors import InvalidArgument
from triton_omni.bagel.spec.geometry import latent_cells
from triton_omni.coordinator.plan import RequestPlan, Thought
from triton_omni.coordinator.planner import Planner
from triton_omni.coordinator.span_tree import ImageSpan, Span, SpanTree


@dataclass(frozen=True)
class Leases:
    planner: Planner
    token_bytes: int
    store_bytes: int

    def bytes_for(self, plan: RequestPlan) -> int:
        """The most bytes that a sample can have in the store."""
        # A thought is stored as decoded, and as tokenised again for each branch that reads it.
        thoughts = [action for action in plan.first_round.actions if isinstance(action, Thought)]
        readers = sum(len(thought.readers) for thought in thoughts)
        a_round = (len(thoughts) * plan.max_tokens + readers * (plan.max_tokens + 2)) * self.token_bytes
        if plan.drawing:
            a_round += sum(plan.output_sizes(plan.drawing).values())
            if plan.masked:
                cells = latent_cells(plan.drawing.size, self.planner.config)
                a_round += 3 * math.prod(plan.drawing.size) + math.prod(cells)
        size = self._bytes_of(SpanTree(plan.branches).spans) + plan.most_rounds * a_round
        size += (len(thoughts) + readers) * len(plan.opening) * self.token_bytes
        return size + (plan.most_rounds - 1) * self._bytes_of(self._picture_spans(plan))

    def check(self, plan: RequestPlan) -> None:
        """Refuse an answer that may not fit. For an interleaved one, say what would."""
        if not (excess := self._excess(plan)):
            return
        if plan.sde:
            updates = f"the trajectory of sde_window's {plan.sde.count} updates"
            raise InvalidArgument(f"{updates}, with the request's images and texts, needs {excess}")
        if not plan.request.interleaves:
            raise InvalidArgument(f"images, texts and, with think, max_tokens need {excess}")
        pictures = self._most(plan.most_rounds, lambda count: replace(plan, most_rounds=count))
        tokens = self._most(plan.max_tokens, lambda count: replace(plan, max_tokens=count))
        if pictures:
            advice = f"max_pictures {pictures} would fit" + (f", or max_tokens {tokens}" if tokens else "")
        elif tokens:
            advice = f"max_tokens {tokens} would fit"
        elif tokens := self._most(plan.max_tokens, lambda n: replace(plan, most_rounds=1, max_tokens=n)):
            advice = f"max_pictures 1 would fit with max_tokens {tokens}"
        else:
            advice = "not even max_pictures 1 would fit"
        raise InvalidArgument(f"max_pictures is {plan.most_rounds}: the answer may need {excess}; {advice}")

    def _excess(self, plan: RequestPlan) -> str:
        """Describe the limit that the plan is over, if there is one."""
        planner = self.planner
        if plan.request.interleaves:
            pictures = (plan.most_rounds - 1) * sum(span.tokens for span in self._picture_spans(plan))
            tokens = plan.prompt_tokens + plan.most_rounds * (plan.max_tokens + 2) + pictures
            if tokens > planner.longest_branch:
                return f"{tokens} tokens: {planner.limit}"
        if (size := self.bytes_for(plan)) > self.store_bytes:
            return f"{size} bytes of the KV store: the limit, kv_store_bytes, is {self.store_bytes}"
        return ""

    def _most(self, too_many: int, plan_with: Callable[[int], RequestPlan]) -> int:
        """The largest count whose plan fits, or 0."""
        return bisect_left(range(1, too_many + 1), True, key=lambda n: bool(self._excess(plan_with(n))))

    def _picture_spans(self, plan: RequestPlan) -> tuple[ImageSpan, ...]:
        """The spans through which a round reads the previous picture. Nothing reads the last one."""
        return self.planner.after(plan, plan.first_round).reads if plan.request.interleaves else ()

    def _bytes_of(self, spans: Iterable[Span]) -> int:
        return sum(
            span.tokens * self.token_bytes + (3 * math.prod(span.size) if isinstance(span, ImageSpan) else 0)
            for span in spans
        )
