"""The messages of BLS calls, and of gRPC between hosts. A call sends a `message` and gets a `reply`.

Both are MessagePack; nothing is unpickled. Clients can reach the inner models, so every message except
`RequestPayload` and `HEALTH` carries a secret: the server's own, or between hosts the cluster's key.
"""

from collections.abc import Callable
from typing import Any

import msgspec

from triton_omni.api.errors import InvalidArgument, quote
from triton_omni.jobs.messages import CheckedUpload, Event, Failure, Job, Message
from triton_omni.jobs.ticket import Blob
from triton_omni.runtime.metrics import Count

PROTOCOL = 12  # raise it with every change to a message, as readers refuse fields that they do not know
POLL_WAIT_S = 0.5  # well under the second in which a model must notice that Triton unloads it
REDIRECT = b"redirect"  # the DiT model's reply to every call, if the AR model holds both stages
FOR_DIT = b"dit:"  # precedes a message to the AR model that is for the DiT stage


class Submit(Message, frozen=True):
    """Start a job. The reply is the id of the session that has the job."""

    secret: str
    job: Job
    caller: str = ""
    session: str = ""  # if given, no other session may take the job
    identity: dict[str, str] | None = None  # as in `Hello`; the callee may have been reloaded since


class Abort(Message, frozen=True):
    secret: str
    job_id: str


class Poll(Message, frozen=True):
    """Ask for the events after number `after`. They are kept until then, so a lost reply loses nothing."""

    secret: str
    session: str
    after: int
    caller: str = ""
    no_room: bool = False  # the last reply was too large for what is left of /dev/shm


class Events(Message, frozen=True):
    session: str  # changes when the model is loaded again, or has forgotten its caller
    last: int
    events: tuple[Event, ...]
    draining: bool = False
    other_jobs: int = 0  # the number of other callers' jobs
    counts: tuple[Count, ...] = ()  # since the last reply, from a server that has no metrics port


class Hello(Message, frozen=True):
    """Begin a session. The reply is its id. Every version must read this message, so it never changes."""

    secret: str
    caller: str
    identity: dict[str, str]


class Read(Message, frozen=True):
    """Prove that the stage reaches the caller's store."""

    secret: str
    blob: Blob


class Findings(Message, frozen=True):
    """One stage's half of the self-check."""

    subject: str = ""  # empty if the stage ran no self-check
    tensors: bytes = b""  # safetensors


class ShowFindings(Message, frozen=True):
    secret: str


class Compare(Message, frozen=True):
    """Compare these findings with the callee's. The reply is the error, or nil if they are not comparable."""

    secret: str
    findings: Findings
    ar_engine: str


class ChangeAdapter(Message, frozen=True):
    """Make `name` stand for `upload`, or unload it. The reply is `Adapters`."""

    secret: str
    name: str = ""  # without a name, nothing changes
    upload: CheckedUpload | None = None


class Adapters(Message, frozen=True):
    digests: dict[str, str]  # by name


WorkerCall = Submit | Abort | Poll
Inquiry = Hello | Read | ShowFindings | Compare
Call = WorkerCall | Inquiry | ChangeAdapter


def encode(message: Message) -> bytes:
    return msgspec.msgpack.encode(message)


def call_stage(send: Callable[[str, bytes], bytes], deployment: str, stage: str, message: bytes) -> bytes:
    """Call a stage in whichever model holds it. `send` takes a model's name and a message.

    Callers do not remember a redirect, as either model may be loaded again with other settings.
    """
    reply = send(f"{deployment}_{stage}", message)
    return send(f"{deployment}_ar", FOR_DIT + message) if reply == REDIRECT else reply


def read_reply(data: bytes, expected: Any) -> Any:
    """Decode a reply, or raise the `Failure` in it. Triton's own errors would lose the failure's reason."""
    if isinstance(reply := decode(data, expected | Failure), Failure):
        raise reply.error
    return reply


def decode(data: bytes, expected: Any) -> Any:
    try:
        return msgspec.msgpack.decode(data, type=expected)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InvalidArgument(
            f"message is malformed ({quote(str(error))}); clients call bagel or bagel_stream"
        ) from None
