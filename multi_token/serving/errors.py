"""Every failure as a status and a JSON body."""

import logging
import re

from werkzeug.exceptions import HTTPException

from multi_token.errors import (
    BackendError,
    BackendTimeoutError,
    ContextLengthError,
    InputError,
    TooLargeError,
    is_out_of_memory,
    summary,
)

logger = logging.getLogger(__name__)
_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
_PARAMS = {"context_length_exceeded": "messages", "model_not_found": "model"}
_FIELD = re.compile(r"'?([a-z_]+(?:\[\d+\]|\.\w+)*)'?[: ]")  # A message about one field starts with its name.
ErrorBody = dict[str, dict[str, str | None]]


class HttpError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def error_body(status: int, message: str, code: str | None = None) -> ErrorBody:
    code = code or _CODES.get(status)
    field = _FIELD.match(message) if status in (400, 413) else None
    param = _PARAMS.get(code or "") or (field[1] if field else None)
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def explain(error: Exception) -> tuple[ErrorBody, int]:
    code = "context_length_exceeded" if isinstance(error, ContextLengthError) else None
    if isinstance(error, HttpError):
        status, message, code = error.status, str(error), error.code
    elif isinstance(error, InputError):
        status = 413 if isinstance(error, TooLargeError) else 400
        message = str(error)
    elif isinstance(error, BackendError):
        status = 504 if isinstance(error, BackendTimeoutError) else 502
        message = str(error)
    elif is_out_of_memory(error):
        logger.error("A request ran out of memory: %s", summary(error))
        status, message = 503, "The server ran out of memory. Try again, or send less."
    elif isinstance(error, HTTPException):
        status = error.code or 500
        message = error.description or error.name
    else:
        logger.error("A request failed.", exc_info=error)
        status, message = 500, "The server failed on this request. Its log has the cause."
    return error_body(status, message, code), status
