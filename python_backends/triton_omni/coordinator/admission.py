"""Who is let in, and whose turn it is to have room in the store. A pure state machine."""

from triton_omni.errors import InvalidArgument, Overloaded, parse_error


class Admission:
    def __init__(self, max_requests: int, max_image_requests: int, store_bytes: int) -> None:
        self._max_requests, self._max_image_requests = max_requests, max_image_requests
        self._store_bytes = store_bytes
        self._draws: dict[str, bool] = {}  # every admitted request
        self._waiting: dict[str, int] = {}  # in order of arrival
        self._leased: dict[str, int] = {}
        self.refusal: str | None = None  # once set, the error that every new request gets

    @property
    def in_flight(self) -> int:
        return len(self._draws)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def leased_bytes(self) -> int:
        return sum(self._leased.values())

    def admit(self, job_id: str, draws: bool) -> None:
        if self.refusal:
            raise parse_error(self.refusal)
        if self.in_flight >= self._max_requests:
            raise Overloaded(f"the server is full: the limit, max_requests, is {self._max_requests}")
        if draws and sum(self._draws.values()) >= self._max_image_requests:
            raise Overloaded(
                f"the server is full: the limit, max_image_requests, is {self._max_image_requests}"
            )
        self._draws[job_id] = draws

    def reserve(self, job_id: str, size: int) -> list[str]:
        """Ask for a whole tree's bytes at once. Return the requests that may now go ahead."""
        if size > self._store_bytes:
            raise InvalidArgument(
                f"images, texts and, with think, max_tokens need {size} bytes of the KV store: "
                f"the limit, kv_store_bytes, is {self._store_bytes}"
            )
        if not size:
            return [job_id]  # a plain chat stores nothing, so it waits behind no picture
        self._waiting[job_id] = size
        return self._grant()

    def leave(self, job_id: str) -> list[str]:
        """Give back all that a request holds. Return the requests that may now go ahead."""
        del self._draws[job_id]
        self._waiting.pop(job_id, None)
        self._leased.pop(job_id, None)
        return self._grant()

    def _grant(self) -> list[str]:
        granted = []
        for job_id, size in list(self._waiting.items()):
            if self.leased_bytes + size > self._store_bytes:
                break  # nobody overtakes, or a large request could wait for ever
            self._leased[job_id] = self._waiting.pop(job_id)
            granted.append(job_id)
        return granted
