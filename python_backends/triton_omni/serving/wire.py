"""What crosses BLS: one MessagePack `message` in, one `reply` out. Nothing is ever unpickled.

Clients can reach the inner models, so all but an `Order` and `HEALTH` must carry the server's secret.
"""

from typing import Any

import msgspec

from triton_omni.errors import InvalidArgument, quote
from triton_omni.jobs import Event, Job, Message

HEALTH = b"health"
POLL_WAIT_S = 1.0


class Submit(Message, frozen=True):
    secret: str
    job: Job


class Abort(Message, frozen=True):
    secret: str
    job_id: str


class Poll(Message, frozen=True):
    """Ask for the events after number `after`. They are kept until then, so a lost reply loses nothing."""

    secret: str
    worker_id: str
    after: int
    no_room: bool = False  # the last reply was too large for what is left of /dev/shm


class Events(Message, frozen=True):
    worker_id: str  # changes when the model is loaded again
    last: int
    events: tuple[Event, ...]


def encode(message: Message) -> bytes:
    return msgspec.msgpack.encode(message)


def decode(data: bytes, expected: Any) -> Any:
    try:
        return msgspec.msgpack.decode(data, type=expected)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InvalidArgument(
            f"message is malformed ({quote(str(error))}); clients call bagel or bagel_stream"
        ) from None
