"""Errors in OpenAI's shape, with the headers that tell its SDKs whether to try again."""

import re
from collections.abc import Mapping

from starlette.responses import JSONResponse

from triton_omni.errors import InvalidArgument, Overloaded, RequestError, Timeout

_RETRY_SOON = {"Retry-After": "2"}
_DO_NOT_RETRY = {"x-should-retry": "false"}  # the same request would spend the same time again
_ANSWERS: dict[type[RequestError], tuple[int, dict[str, str]]] = {
    InvalidArgument: (400, {}),
    Overloaded: (503, _RETRY_SOON),
    Timeout: (504, _DO_NOT_RETRY),
}
_NAMED_FIELD = re.compile(r"[a-z_]+(?:\[\d+\]|\.[a-z_]+)*(?= (?:is|are|has|needs|must|with) )")


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self._status, self._headers = status, headers
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self._status, self._headers)


def invalid(param: str | None, message: str) -> ApiError:
    return ApiError(400, InvalidArgument.code, message, param)


def unsupported(param: str, advice: str) -> ApiError:
    return ApiError(400, "unsupported_parameter", f"{param} is not supported: {advice}", param)


def unavailable(reason: str) -> ApiError:
    return ApiError(503, "unavailable", reason, headers=_RETRY_SOON)


def translate(error: RequestError, names: Mapping[str, str]) -> ApiError:
    """`names` gives what the client called each of Triton's inputs."""
    status, headers = _ANSWERS.get(type(error), (500, {}))
    message, param = error.detail, None
    if isinstance(error, InvalidArgument) and (field := _NAMED_FIELD.match(message)):
        param = names.get(field[0], field[0])
        message = param + message[field.end() :]
    return ApiError(status, error.code, message, param, headers)
