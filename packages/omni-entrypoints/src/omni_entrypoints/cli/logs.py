"""Logging setup for the `omni` command."""

import atexit
import contextlib
import json
import logging
import os
import re
import sys
import threading
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO

from omni_core import ConfigError
from omni_entrypoints.telemetry.origin import ORIGIN

MAX_LINE_BYTES = 1 << 16
COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
PROGRESS = re.compile(r"^.*\[[\d:]{5,9}(<[\d:?]{1,9})?, [^\]]{0,20}(/s|s/)[^\]]{0,80}\]")
"""Matches up to the end of a tqdm bar. Another process's line may follow it."""
access = logging.getLogger("uvicorn.access")


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up for each line: a progress bar replaces it, to keep lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = record.getMessage() if record.name == "omni.stats" else self.format(record)
            print(line, file=sys.stderr, flush=True)
        except Exception:
            self.handleError(record)


class _JsonLines(logging.Handler):
    def __init__(self, files: list[int], terminal: bool) -> None:
        super().__init__()
        self._files, self._terminal = files, terminal

    def filter(self, record: logging.LogRecord) -> bool:
        """A request that reached the engine has a line of its own, in place of uvicorn's."""
        if record.name == access.name:
            return not ((origin := ORIGIN.get()) and origin.id)
        return record.name != "omni.requests" or access.isEnabledFor(logging.INFO)

    def format(self, record: logging.LogRecord) -> str:
        if record.name == "omni.stats":
            return record.getMessage()
        fields: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage().rstrip(),
        }
        if (origin := ORIGIN.get()) and origin.id:
            fields["request_id"] = origin.id
        if origin and record.name == access.name and isinstance(record.args, tuple):
            fields |= {**origin.fields, "code": record.args[-1]}
        if record.exc_info:
            fields["traceback"] = logging.Formatter().formatException(record.exc_info)
        return json.dumps(fields | getattr(record, "fields", {}))  # It leaves only printable ASCII.

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self.format(record) + "\n"
        except Exception:
            return self.handleError(record)
        # A full disk must fail no request. Nor can it be told on standard error, which leads back here.
        if self._terminal:
            with contextlib.suppress(OSError):
                print(line, end="", file=sys.stderr, flush=True)
        for file in self._files:
            with contextlib.suppress(OSError):
                data = line.encode()
                while data:
                    data = data[os.write(file, data) :]


def log_to_stderr(level: int, layout: str = "%(levelname)s: %(message)s") -> None:
    handler = _Stderr()
    handler.setFormatter(logging.Formatter(layout))
    _install(handler, level)


def log_for_server(file: Path | None) -> None:
    """Every record becomes a line of JSON. So does each line that a worker or a library prints."""
    try:
        files = [os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)] if file else []
    except OSError as error:
        raise ConfigError(
            f"Cannot write the log to {str(file)!r}: {error.strerror}. Choose another --log-file."
        ) from None
    real, terminal = os.dup(2), os.isatty(2)
    if terminal:  # A person is watching, and still gets the bars of a download.
        sys.stderr = os.fdopen(real, "w", buffering=1, errors="backslashreplace", closefd=False)
    logging.lastResort = handler = _JsonLines(files if terminal else [real, *files], terminal)
    _install(handler, logging.INFO)
    # A frontend that was forked in the middle of a line would find the lock of sys.stderr held for ever.
    os.register_at_fork(before=handler.acquire, after_in_parent=handler.release)
    reader, writer = os.pipe()
    os.dup2(writer, 2)
    os.close(writer)
    relay = threading.Thread(
        target=_relay, args=[os.fdopen(reader, "rb"), handler], name="omni-stderr", daemon=True
    )
    relay.start()

    @atexit.register
    def drain() -> None:
        os.dup2(real, 2)
        relay.join(2)


def _install(handler: logging.Handler, level: int) -> None:
    for name in ("omni", "uvicorn"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(level)


def _relay(pipe: BinaryIO, handler: logging.Handler) -> None:
    while data := pipe.readline(MAX_LINE_BYTES):
        for line in COLOUR.sub("", data.decode(errors="replace")).split("\r"):
            if text := PROGRESS.sub("", line).rstrip():
                handler.handle(logging.LogRecord("stderr", logging.WARNING, "", 0, text, None, None))
