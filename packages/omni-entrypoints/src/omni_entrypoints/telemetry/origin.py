"""The HTTP request that the running task serves."""

import time
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any


class Origin:
    def __init__(self, scope: Mapping[str, Any], headers: list[tuple[bytes, bytes]]) -> None:
        self.id = ""
        """The id of the first engine request that this HTTP request made."""
        self.arrival = time.monotonic()
        client = scope["client"] and scope["client"][0]
        self.fields = {"client": client, "method": scope["method"], "path": scope["path"]}
        self._headers = headers

    def ran(self, request_id: str) -> None:
        if not self.id:
            self.id = request_id
            self._headers.append((b"x-request-id", request_id.encode()))


ORIGIN: ContextVar[Origin | None] = ContextVar("origin", default=None)
