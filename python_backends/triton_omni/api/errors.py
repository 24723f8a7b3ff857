"""The errors that users see."""

from typing import ClassVar


class SetupError(Exception):
    """A setting, checkpoint or installation that cannot work. The message is one line."""


class RequestError(Exception):
    """One request's failure. Its text starts with `code`, as some routes lose the status."""

    code: ClassVar[str]

    def __init__(self, detail: str) -> None:
        super().__init__(detail)
        self.detail = detail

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


def parse_error(message: str) -> RequestError:
    """Rebuild the error whose text is `message`. Text without a code is Triton's own failure."""
    code, _, detail = message.partition(": ")
    for kind in RequestError.__subclasses__():
        if kind.code == code:
            return kind(detail)
    return StageFailed(message)


def blame(stage: str, error: Exception) -> RequestError:
    """Turn whatever went wrong in `stage` into an error that names the stage."""
    if isinstance(error, StageFailed):
        return StageFailed(f"{stage}: {error.detail}")
    if isinstance(error, RequestError):
        return error
    return StageFailed(f"{stage}: {type(error).__name__}: {error}")


def quote(value: object, limit: int = 60) -> str:
    """Show a user's value on one short ASCII line, which is safe in a log or a gRPC trailer."""
    text = ascii(value[:limit] if isinstance(value, str | bytes) else value)
    return text if len(text) <= limit else text[:limit] + "..."
