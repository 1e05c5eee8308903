"""Errors as OpenAI's clients expect them."""

from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.responses import Response

from omni_core import OmniError

SHUTTING_DOWN = "The server is shutting down."
INTERNAL = "Internal error. The server's log has the cause."
RETRY_SECONDS = 1


class HttpError(OmniError):
    """A refusal that only the server can make."""

    def __init__(self, status_code: int, message: str, param: str | None = None) -> None:
        super().__init__(message, param)
        self.status_code = status_code
        general = "invalid_request_error" if status_code < 500 else "server_error"
        self.error_type = "rate_limit_error" if status_code == 429 else general


def describe(error: OmniError) -> dict[str, Any]:
    return {"message": str(error), "type": error.error_type, "param": error.param, "code": error.status_code}


def error_response(error: OmniError, headers: Mapping[str, str] | None = None) -> Response:
    body = msgspec.json.encode({"error": describe(error)})
    if error.status_code == 429:
        headers = {"retry-after": str(RETRY_SECONDS), **(headers or {})}
    return Response(body, error.status_code, headers, "application/json")
