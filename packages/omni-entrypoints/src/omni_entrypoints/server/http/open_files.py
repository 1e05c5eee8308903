"""The limit on open files, for a process in which each stream is a socket."""

import resource
from contextlib import suppress


def raise_limit() -> None:
    """The usual soft limit is 1,024, which is fewer than a server's requests and its own files."""
    with suppress(ValueError):  # macOS refuses its own hard limit.
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
