"""A file in Chrome's JSON trace format, which Perfetto opens."""

import contextlib
import itertools
import json
import logging
import os
import threading
import time
from collections.abc import Iterable
from typing import Any

from omni_core import ConfigError
from omni_core.ipc.stats import Step

STEPS, REQUESTS = 1, 2
"""The two groups of tracks, which the format calls processes."""
END = b"\n]\n"
Event = dict[str, Any]
log = logging.getLogger("omni")


class Trace:
    """A trace file. Each write replaces the closing bracket with a new one, so it is always valid JSON."""

    def __init__(self, path: str) -> None:
        self._path, self._zero = path, time.monotonic()
        self._ids = itertools.count(1)
        self._tracks: dict[tuple[str, int], list[int]] = {}
        """By stage and worker: the track's number, and the end of its last step."""
        self._lock = threading.Lock()
        names = (_name("process", STEPS, 0, "Steps"), _name("process", REQUESTS, 0, "Requests"))
        head = b"[" + _lines(names)[1:]
        try:
            # A pipe without a reader must fail, not wait.
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NONBLOCK
            self._file = os.fdopen(os.open(path, flags, 0o666), "wb", buffering=0)
            os.pwrite(self._file.fileno(), head + END, 0)
        except OSError as error:
            message = f"Cannot write the trace to {path!r}: {error.strerror}. Choose another file."
            raise ConfigError(message, "trace") from None
        self._size = len(head)

    def steps(self, worker: int, steps: list[Step]) -> None:
        events = []
        for stage, began, ended, batch in steps:
            if (track := self._tracks.get((stage, worker))) is None:
                track = self._tracks[stage, worker] = [len(self._tracks) + REQUESTS + 1, 0]
                events.append(_name("thread", STEPS, track[0], f"{stage}, worker {worker}"))
            # Perfetto drops a slice that overlaps another, as a correction of the clock could make it.
            start = max(self._micros(began), track[1])
            track[1] = max(self._micros(ended), start)
            where = {"ph": "X", "pid": STEPS, "tid": track[0], "ts": start, "dur": track[1] - start}
            events.append({"name": stage, **where, "args": {"batch_size": batch}})
        self._write(events)

    def spans(self, request_id: str, spans: list[tuple[str, float, float, dict[str, Any]]]) -> None:
        """Write spans as (name, start, end, details). Spans of one name share a track."""
        events = []
        for name, began, ended, details in spans:
            shared = {"name": name, "cat": "request", "pid": REQUESTS, "id2": {"local": hex(next(self._ids))}}
            arguments = {"request_id": request_id, **details}
            events.append({**shared, "ph": "b", "ts": self._micros(began), "args": arguments})
            events.append({**shared, "ph": "e", "ts": self._micros(ended)})
        self._write(events)

    def close(self) -> None:
        with self._lock:
            self._file.close()

    def _micros(self, moment: float) -> int:
        return round((moment - self._zero) * 1e6)

    def _write(self, events: list[Event]) -> None:
        data = _lines(events)
        with self._lock:
            if self._file.closed:
                return
            file = self._file.fileno()
            try:
                done, whole = 0, data + END
                while done < len(whole):
                    done += os.pwrite(file, whole[done:], self._size + done)
                self._size += len(data)
            except OSError as error:
                log.error("The trace in %r ends here: %s.", self._path, error.strerror)
                with contextlib.suppress(OSError), self._file:
                    os.ftruncate(file, self._size + len(END))
                    os.pwrite(file, END, self._size)


def _lines(events: Iterable[Event]) -> bytes:
    return "".join(f",\n{json.dumps(event, separators=(',', ':'))}" for event in events).encode()


def _name(kind: str, pid: int, tid: int, name: str) -> Event:
    return {"ph": "M", "name": f"{kind}_name", "pid": pid, "tid": tid, "args": {"name": name}}
