"""The `log_file` keyword."""

import logging
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager

from omni_core import ConfigError


@contextmanager
def logging_to(path: str) -> Iterator[None]:
    """Append the `omni` logger's records to a file: from INFO up, unless the logger has a level."""
    try:
        handler = logging.FileHandler(os.path.expanduser(path), encoding="utf-8", errors="backslashreplace")
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot write log_file {path!r:.200}: {error}.", "log_file") from None
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logger = logging.getLogger("omni")
    # Python prints warnings only while no handler is set, so the file alone would take them off the screen.
    handlers = [handler] if logger.hasHandlers() or not logging.lastResort else [handler, logging.lastResort]
    level = logger.level
    logger.setLevel(level or logging.INFO)
    for one in handlers:
        logger.addHandler(one)
    with closing(handler):
        try:
            yield
        finally:
            logger.setLevel(level)
            for one in handlers:
                logger.removeHandler(one)
