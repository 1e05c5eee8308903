"""Ends a worker together with whatever its stages started. Each worker leads its own process group."""

import contextlib
import os
import signal

import psutil

TRACKER = "multiprocessing.resource_tracker"


def describe_exit(code: int) -> str:
    """How a process ended, as the end of a sentence."""
    if code < 0:
        return f"was killed by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with code {code}"


def kill_group(leader: int) -> None:
    """Kill a group, except Python's resource tracker, which unlinks shared memory and then exits."""
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            is_follower = pid != leader and os.getpgid(pid) == leader
            if is_follower and not any(TRACKER in word for word in psutil.Process(pid).cmdline()):
                os.kill(pid, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError):
        if os.getpgid(leader) == leader:
            os.kill(leader, signal.SIGKILL)  # Last, because it may be the caller.
