"""Where the command's log goes."""

import logging
import sys
from pathlib import Path


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up for each line: a progress bar replaces it, to keep lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = record.getMessage() if record.name == "omni.stats" else self.format(record)
            print(line, file=sys.stderr, flush=True)
        except Exception:
            self.handleError(record)


def log_to_stderr(level: int, layout: str = "%(levelname)s: %(message)s") -> None:
    handler = _Stderr()
    handler.setFormatter(logging.Formatter(layout))
    for name in ("omni", "uvicorn"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(level)


def log_for_server(file: Path | None) -> None:
    log_to_stderr(logging.INFO, "%(asctime)s %(levelname)s %(message)s")
