"""Who is let in, and whose turn it is to have room in the store. A pure state machine."""

from dataclasses import dataclass

from triton_omni.api.errors import InvalidArgument, Overloaded, too_late
from triton_omni.jobs.costs import Work
from triton_omni.jobs.messages import CallInfo, Failure
from triton_omni.jobs.picture_queue import PictureQueue
from triton_omni.jobs.ranking import Ranking

_MARGIN, _OWN_MARGIN = 1.03, 0.3  # one that would only just end in time would often waste all its work
_RESERVED_S = 10  # from a call's first `queued` until its other requests come
_ALONE = CallInfo()


@dataclass
class _Reservation:
    """The places of a call's requests that have yet to come."""

    call_id: str
    draws: bool
    places: list[str]
    expires_at: float = float("inf")


class Admission:
    def __init__(self, max_requests: int, max_image_requests: int, store_bytes: int) -> None:
        self._max_requests, self._max_image_requests = max_requests, max_image_requests
        self._store_bytes = store_bytes
        self._draws: dict[str, bool] = {}  # every admitted request
        self._reservations: dict[str, _Reservation] = {}  # by the first request of each call
        self._claimed: dict[str, str] = {}  # the reserved place of each request that came for one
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

    def admit(self, job_id: str, draws: bool, call: CallInfo = _ALONE, now: float = 0) -> None:
        """A call is admitted whole or refused whole, by its first request."""
        for first, reservation in list(self._reservations.items()):
            if reservation.expires_at <= now or not reservation.places:
                self._cancel_reservation(first)
            elif (reservation.call_id, reservation.draws, call.followers) == (call.id, draws, 0):
                self._draws[job_id], self._claimed[job_id] = draws, reservation.places.pop()
                return
        if self.refusal:
            raise self.refusal.error
        taken = [*self._draws.values(), *(r.draws for r in self._reservations.values() for _ in r.places)]
        if len(taken) + call.followers >= self._max_requests:
            raise Overloaded(f"the server is full: the limit, max_requests, is {self._max_requests}")
        if draws and sum(taken) + call.followers >= self._max_image_requests:
            raise Overloaded(
                f"the server is full: the limit, max_image_requests, is {self._max_image_requests}"
            )
        self._draws[job_id] = draws
        if call.followers:
            places = [f"{job_id}/{index}" for index in range(call.followers)]
            self._reservations[job_id] = _Reservation(call.id, draws, places)

    def queue_picture(
        self, job_id: str, work: Work, priority: int, deadline: float, now: float, replicas: int = 1
    ) -> None:
        """Refuse one that would end too late. An estimate can be wrong, so an idle replica refuses none."""
        busy, place = len(self.pictures) >= replicas, self._claimed.pop(job_id, None)
        names = [job_id, *(self._reservations[job_id].places if job_id in self._reservations else ())]
        for name in names:
            self.pictures.add(name, work, priority, deadline)
        if place:
            self.pictures.remove(place)
        elif busy:
            needed_s = _MARGIN * self.pictures.seconds_to_finish(names[-1], now, replicas)
            needed_s += _OWN_MARGIN * self.pictures.own_seconds(job_id)
            if now + needed_s > deadline:
                for name in names:
                    self.pictures.remove(name)
                raise too_late("coordinator", needed_s, deadline - now)

    def positions(self, replicas: int = 1) -> dict[str, int]:
        """How many pictures must end before each that has not begun does."""
        ranked = enumerate(self.pictures.order(), 1 - replicas)
        return {name: max(ahead, 0) for ahead, name in ranked if not self.pictures.has_started(name)}

    def reserve(self, job_id: str, size: int, priority: int = 0, now: float = 0) -> list[str]:
        """Ask for a whole tree's bytes at once. Return the requests that may now go ahead."""
        if size > self._store_bytes:
            raise InvalidArgument(
                f"images, texts and, with think, max_tokens need {size} bytes of the KV store: "
                f"the limit, kv_store_bytes, is {self._store_bytes}"
            )
        if reservation := self._reservations.get(job_id):
            reservation.expires_at = now + _RESERVED_S
        if not size:
            return [job_id]  # a plain chat stores nothing, so it waits behind no picture
        self._waiting[job_id] = size
        self._ranking.add(job_id, priority)
        return self._grant()

    def leave(self, job_id: str, *, answered: bool = True) -> list[str]:
        """Give back all that a request holds. Return the requests that may now go ahead."""
        if not answered and job_id in self._reservations:
            self._cancel_reservation(job_id)
        self.pictures.remove(self._claimed.pop(job_id, job_id))
        del self._draws[job_id]
        self._waiting.pop(job_id, None)
        self._ranking.remove(job_id, served=False)
        self._leased.pop(job_id, None)
        return self._grant()

    def _cancel_reservation(self, first: str) -> None:
        for place in self._reservations.pop(first).places:
            self.pictures.remove(place)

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
