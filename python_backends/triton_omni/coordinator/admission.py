"""Decides which requests are admitted, and whose turn it is for the store. It is a pure state machine.

Each sample of a request counts as a request of its own here, and has an id of its own.
"""

from collections.abc import Sequence

from triton_omni.api.errors import Overloaded
from triton_omni.jobs.costs import Work
from triton_omni.jobs.messages import Failure
from triton_omni.jobs.picture_queue import ADMISSION_MARGIN, PictureQueue
from triton_omni.jobs.ranking import Ranking


class Admission:
    def __init__(self, max_requests: int, max_image_requests: int, store_bytes: int) -> None:
        self._max_requests, self._max_image_requests = max_requests, max_image_requests
        self._store_bytes = store_bytes
        self._draws: dict[str, bool] = {}  # every admitted request
        self._waiting: dict[str, int] = {}  # each one's bytes, in order of arrival
        self._ranking = Ranking()
        self._leased: dict[str, int] = {}
        self.pictures = PictureQueue()
        self.refusal: Failure | None = None  # once set, the error that every new request gets

    @property
    def in_flight(self) -> int:
        return len(self._draws)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def leased_bytes(self) -> int:
        return sum(self._leased.values())

    def admit(self, samples: Sequence[str], draws: bool) -> None:
        """Admit all of them, or none."""
        if self.refusal:
            raise self.refusal.error
        if len(self._draws) + len(samples) > self._max_requests:
            raise Overloaded(f"the server is full: the limit, max_requests, is {self._max_requests}")
        if draws and sum(self._draws.values()) + len(samples) > self._max_image_requests:
            raise Overloaded(
                f"the server is full: the limit, max_image_requests, is {self._max_image_requests}"
            )
        self._draws.update(dict.fromkeys(samples, draws))

    def queue_pictures(
        self,
        samples: Sequence[str],
        work: Work,
        priority: int,
        deadline: float,
        now: float,
        replicas: int = 1,
    ) -> None:
        """Refuse all if the last would be late. An estimate can be wrong, so an idle replica refuses none."""
        pictures, busy = self.pictures, len(self.pictures) >= replicas
        for name in samples:
            pictures.add(name, work, priority, deadline)
        waiting_s = pictures.seconds_to_wait(samples[-1], now, replicas)
        if busy and (late := pictures.lateness("coordinator", samples[-1], now, ADMISSION_MARGIN, waiting_s)):
            for name in samples:
                pictures.remove(name)
            raise late

    def positions(self, replicas: int = 1) -> dict[str, int]:
        """For each picture that has not begun, count the pictures that must end first."""
        ranked = enumerate(self.pictures.order(), 1 - replicas)
        return {name: max(ahead, 0) for ahead, name in ranked if not self.pictures.has_started(name)}

    def reserve(self, job_id: str, size: int, priority: int = 0) -> list[str]:
        """Ask for a whole tree's bytes, which must fit the store. Return those who may now go ahead."""
        if not size:
            return [job_id]  # a plain chat stores nothing, so it waits behind no picture
        self._waiting[job_id] = size
        self._ranking.add(job_id, priority)
        return self._grant()

    def leave(self, job_id: str) -> list[str]:
        """Give back all that a request holds. Return the requests that may now go ahead."""
        self.pictures.remove(job_id)
        del self._draws[job_id]
        self._waiting.pop(job_id, None)
        self._ranking.remove(job_id, served=False)
        self._leased.pop(job_id, None)
        return self._grant()

    def _grant(self) -> list[str]:
        granted = []
        while self._waiting:
            job_id = min(self._waiting, key=self._ranking.__getitem__)
            if self.leased_bytes + self._waiting[job_id] > self._store_bytes:
                break  # nobody overtakes for being small, or a large request could wait for ever
            self._leased[job_id] = self._waiting.pop(job_id)
            self._ranking.remove(job_id, served=True)
            granted.append(job_id)
        return granted
