"""Stops the command on SIGINT, SIGTERM or SIGHUP, with the status 128 plus the signal's number.

The stop is an exception in the main thread, so that drafts are removed and the engine ends its workers.
"""

import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

GRACE_SECONDS = 10
"""The time limit for a clean stop. A download, for one, cannot be interrupted."""


class Stopped(SystemExit):
    """A signal is ending the command."""


@dataclass
class _State:
    status: int = 0
    """The exit status, once a signal has come."""
    since: float = 0.0
    deferring: bool = False


_state = _State()


@contextmanager
def handled() -> Iterator[None]:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, _on_signal)
    try:
        yield
    finally:
        # An interrupted library, or a terminal that is gone, may have raised another error.
        if _state.status:
            _stop()


@contextmanager
def deferred() -> Iterator[None]:
    """A short block of the main thread that a signal does not interrupt. It takes effect afterwards."""
    before, _state.deferring = _state.status, True
    try:
        yield
    finally:
        _state.deferring = False
        if _state.status != before:
            _stop()


def _on_signal(number: int, frame: object) -> None:
    if _state.status:
        # A closing terminal or a supervisor may signal twice at once, which must not cut the clean-up short.
        if number == signal.SIGINT and time.monotonic() > _state.since + 1:
            _exit_now()
        return
    _state.status, _state.since = 128 + number, time.monotonic()
    deadline = threading.Timer(GRACE_SECONDS, _exit_now)
    deadline.daemon = True
    deadline.start()
    warnings.simplefilter("ignore")  # About coroutines that will now never run.
    sys.unraisablehook = _on_unraisable
    if _state.deferring:
        return
    try:
        loop = sys.modules["asyncio"].get_running_loop()  # Importing it would delay the handlers.
    except (KeyError, AttributeError, RuntimeError):
        loop = None
    if loop is None:
        _stop()
    # Raised inside a task, it would be logged with a traceback. Raised between two, all are cancelled.
    loop.call_soon_threadsafe(_stop)


def _on_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    """Exit if `Stopped` was raised in a finalizer, where Python would drop it and carry on."""
    if unraisable.exc_type is Stopped:
        _exit_now()


def _stop() -> NoReturn:
    raise Stopped(_state.status)


def _exit_now() -> NoReturn:
    os._exit(_state.status)  # Workers see that their parent is gone, and exit too.
