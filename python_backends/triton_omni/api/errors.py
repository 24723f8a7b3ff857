"""The errors that users see."""

import logging
from enum import Enum
from typing import ClassVar

_log = logging.getLogger(__name__)


class SetupError(Exception):
    """A setting, checkpoint or installation that cannot work. The message is one line."""


class Reason(Enum):
    """Why a stage failed. Retries and a replica's health depend on it, and clients never see it."""

    KV_LOST = "kv_lost"
    ADAPTER_LOST = "adapter_lost"
    STORE_FULL = "store_full"
    STORE_DOWN = "store_down"
    RANK_LOST = "rank_lost"
    NOT_LOADED = "not_loaded"
    SELF_CHECK = "self_check"
    DRAINING = "draining"


class RequestError(Exception):
    """One request's failure. Its text starts with `code`, as some routes lose the status."""

    code: ClassVar[str]

    def __init__(self, detail: str, reason: Reason | None = None) -> None:
        super().__init__(detail)
        self.detail, self.reason = detail, reason

    def __str__(self) -> str:
        return f"{self.code}: {self.detail}"


class InvalidArgument(RequestError):
    code = "invalid_argument"


class Overloaded(RequestError):
    code = "overloaded"


class Timeout(RequestError):
    code = "timeout"


class StageFailed(RequestError):
    code = "stage_failed"


class Cancelled(RequestError):
    code = "cancelled"


ERRORS = {kind.code: kind for kind in RequestError.__subclasses__()}


def parse_error(message: str) -> RequestError:
    """Rebuild an error from Triton's text. Text that is not `code: detail` is Triton's own failure."""
    code, _, detail = message.partition(": ")
    return ERRORS[code](detail) if code in ERRORS else StageFailed(message)


def blame(stage: str, error: Exception, request_id: str = "") -> RequestError:
    """Turn whatever went wrong in `stage` into an error that names it. Log an unexpected error."""
    if isinstance(error, StageFailed):
        return StageFailed(f"{stage}: {error.detail}", error.reason)
    if isinstance(error, RequestError):
        return error
    _log.error("%s failed in %s", f"request {request_id}" if request_id else "work", stage, exc_info=error)
    return StageFailed(f"{stage}: {type(error).__name__}: {error}")


def too_late(stage: str, needed_s: float, left_s: float) -> Overloaded:
    estimate = f"it could take {needed_s:.3g} s beside the other pictures"
    return Overloaded(f"{stage}: {estimate}, and its deadline leaves {max(left_s, 0):.3g} s")


def quote(value: object, limit: int = 60) -> str:
    """Show a user's value on one short ASCII line, which is safe in a log or a gRPC trailer."""
    text = ascii(value[:limit] if isinstance(value, str | bytes) else value)
    return text if len(text) <= limit else text[:limit] + "..."
