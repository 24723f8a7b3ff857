"""Errors in OpenAI's shape, with the headers that tell its SDKs whether to try again."""

import logging
import re
from collections.abc import Iterable, Mapping

from starlette.responses import JSONResponse
from starlette.types import Scope

from triton_omni.api.errors import InvalidArgument, Overloaded, RequestError, StageFailed, Timeout, quote
from triton_omni.api.validation import unknown_name
from triton_omni.runtime.metrics import Metric, Metrics, count_failure

_log = logging.getLogger(__name__)

STATUSES = (400, 401, 403, 404, 405, 408, 413, 500, 503, 504)

_RETRY_SOON = {"Retry-After": "2"}
_DO_NOT_RETRY = {"x-should-retry": "false"}  # the same request would spend the same time again
_ANSWERS: dict[type[RequestError], tuple[int, dict[str, str]]] = {
    InvalidArgument: (400, {}),
    Overloaded: (503, _RETRY_SOON),
    Timeout: (504, _DO_NOT_RETRY),
}
_NAMED_FIELD = re.compile(r"[a-z_]+(?:\[\d+\]|\.[a-z_]+)*(?= (?:is|are|has|needs|must|with) )")


class ApiError(Exception):
    counted = False  # by Triton's models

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

    def record(self, scope: Scope, metrics: Metrics) -> None:
        """Count and log it. A POST asks for a picture or an answer, and so counts as a request too."""
        metrics.record(Metric.OPENAI_ERRORS_TOTAL, status=str(self._status))
        if self.counted:
            return
        request = f"{scope['state']['arrival'].request_id} to {quote(scope['path'])}"
        kind = InvalidArgument if self._status < 500 else Overloaded if self._status == 503 else StageFailed
        error = kind(f"{self._status} {quote(str(self), 300)}")
        if scope["method"] == "POST":
            usual = "image" if scope["path"].startswith("/v1/images/") else "text"
            count_failure(metrics, request, scope["state"].get("modality", usual), error)
        else:
            _log.info("request %s: %s", request, error.detail)

    def response(self, scope: Scope, metrics: Metrics) -> JSONResponse:
        self.record(scope, metrics)
        return JSONResponse(self.body, self._status, self._headers)


def invalid(param: str | None, message: str) -> ApiError:
    return ApiError(400, InvalidArgument.code, message, param)


def unsupported(param: str, advice: str) -> ApiError:
    return ApiError(400, "unsupported_parameter", f"{param} is not supported: {advice}", param)


def unknown(name: str, known: Iterable[str], kind: str, param: str) -> ApiError:
    return ApiError(400, "unknown_parameter", unknown_name(name, known, kind), param)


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
