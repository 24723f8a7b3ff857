"""One text of an answer, which one or two AR jobs decode."""

from collections.abc import Sequence

from triton_omni.bagel.files.tokenizer import Tokenizer
from triton_omni.coordinator.detokenizer import Detokenizer
from triton_omni.coordinator.plan import RequestPlan
from triton_omni.coordinator.progress import PartProgress
from triton_omni.jobs.messages import SamplingParams


class Transcript:
    def __init__(
        self, plan: RequestPlan, tokenizer: Tokenizer, progress: PartProgress, first_draw: int
    ) -> None:
        """`first_draw` follows the earlier texts' draws, so that no two texts share random numbers."""
        self._plan, self._progress, self._first_draw, request = plan, progress, first_draw, plan.request
        stop = () if request.modality == "image" else request.stop
        self._detokenizer = Detokenizer(tokenizer, stop, request.think)
        self._natural_end = () if request.ignore_eos else (tokenizer.markers.text_end,)
        self.ids = self._detokenizer.ids  # without the closing marker
        self.finish_reason = "stop"
        progress.begin_text()

    @property
    def met_stop_string(self) -> bool:
        return self._detokenizer.stopped

    def sampling(self, other_stop_ids: Sequence[int] = ()) -> SamplingParams:
        """The parameters of a job that goes on from here."""
        request, so_far = self._plan.request, len(self.ids)
        return SamplingParams(
            max_tokens=self._plan.max_tokens - so_far,
            stop_ids=(*self._natural_end, *other_stop_ids),
            temperature=request.temperature,
            top_p=request.top_p,
            top_k=request.top_k,
            seed=self._plan.seed,
            first_draw=self._first_draw + so_far,
        )

    def add(self, ids: Sequence[int], sampling: SamplingParams) -> None:
        pieces = [self._detokenizer.add(token) for token in ids if token not in self._natural_end]
        self._progress.text("".join(pieces))
        self.finish_reason = "stop" if self.met_stop_string or ids[-1] in sampling.stop_ids else "length"

    def finish(self) -> str:
        """Send what was held back, and return the whole text."""
        self._progress.end_text(self._detokenizer.finish())
        return self._detokenizer.text
