"""A worker's end of its grammar process, which starts with the first request that has a grammar."""

import os
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from omni_core.errors import InvalidRequestError, StageError
from omni_core.ipc.frames import FrameReader, FrameWriter
from omni_models.grammar.messages import Answers, Orders, Start
from omni_models.processing.constraints import Grammar

ANSWER_SECONDS = 30.0
"""How long the process may take over a grammar or a mask, its own start included."""


class _Process:
    def __init__(self, start: Start) -> None:
        (outgoing, stdin), (incoming, stdout) = socket.socketpair(), socket.socketpair()
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        with stdin, stdout:
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", "omni_models.grammar.process", msgspec.json.encode(start)],
                stdin=stdin.fileno(),
                stdout=stdout.fileno(),
                start_new_session=True,  # So that Ctrl-C does not reach it.
                env=os.environ | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
            )
        self.writer, self.reader = FrameWriter(outgoing), FrameReader(incoming)
        self.requests: set[int] = set()
        """Those that it has been told to open, and not to close."""
        self.end = weakref.finalize(self, _end, child, self.writer, incoming)
        threading.Thread(target=child.wait, name="omni-grammar", daemon=True).start()


def _end(child: subprocess.Popen[bytes], writer: FrameWriter, incoming: socket.socket) -> None:
    child.kill()
    writer.close()
    incoming.close()


class GrammarClient:
    """Implements `Grammars`."""

    def __init__(
        self, tokenizer_folder: Path, vocab: int, eos_ids: Sequence[int], step_timeout: float
    ) -> None:
        self._start = Start(str(tokenizer_folder), vocab, list(eos_ids))
        self._seconds = min(ANSWER_SECONDS, step_timeout / 2)  # The worker takes the wait for a step.
        self._process: _Process | None = None
        self._open: dict[int, tuple[Grammar, list[int]]] = {}
        """The open requests, each with its tokens so far."""
        self._due: list[int] = []
        """The requests whose next mask is yet to be ordered."""
        self._closed: list[int] = []
        self._asked: dict[int, float] = {}
        """When each unanswered order was sent, earliest first. One whose request was closed stays, since it
        still holds a thread."""

    def open(self, request: int, grammar: Grammar) -> None:
        if not self._start.eos_ids:
            raise InvalidRequestError(
                f"{grammar.field} needs a model that can end its reply. Give its generation_config.json an "
                "eos_token_id.",
                grammar.field,
            )
        if not self._open:
            self.poll()  # Nobody has looked since the last request, and the process may have died.
        self._process = self._process or _Process(self._start)
        self._open[request] = grammar, []
        self._due.append(request)

    def advance(self, request: int, token: int) -> None:
        if request in self._open:
            self._open[request][1].append(token)
            self._due.append(request)

    def close(self, request: int) -> None:
        if self._open.pop(request, None):
            self._closed.append(request)
            if not self._open:
                self._send()

    def poll(self) -> list[tuple[int, np.ndarray | Exception]]:
        self._send()
        if self._process is None:
            return []
        answers = [answer for message in self._process.reader.read() for answer in _unpacked(message)]
        for request, _ in answers:
            self._asked.pop(request, None)
        if self._process.reader.has_ended:
            self._process.end()
            lost = StageError("its grammar process has died. Its log is on standard error")
            answers += [(request, lost) for request in self._open]
            self._process, self._open, self._asked = None, {}, {}
        elif not answers and self._asked and self._is_late(next(iter(self._asked))):
            return self._give_up(self._process)
        return answers

    def _is_late(self, request: int) -> bool:
        return time.monotonic() - self._asked[request] > self._seconds

    def _give_up(self, process: _Process) -> list[tuple[int, np.ndarray | Exception]]:
        """Fail the late requests. A thread cannot be stopped, so the others go on in a new process."""
        process.end()
        failures: list[tuple[int, np.ndarray | Exception]] = []
        for request in filter(self._is_late, self._asked):
            if request in self._open:
                grammar, tokens = self._open.pop(request)
                work = "over one token" if tokens else "to compile"
                message = f"{grammar.field} took more than {self._seconds:g} s {work}. Simplify it."
                failures.append((request, InvalidRequestError(message, grammar.field)))
        self._asked = {request: time_ for request, time_ in self._asked.items() if request in self._open}
        self._process, self._due = _Process(self._start) if self._open else None, list(self._asked)
        return failures

    def _send(self) -> None:
        due = [request for request in self._due if request in self._open]
        closed, self._due, self._closed = self._closed, [], []
        if not ((process := self._process) and (due or closed)):
            return
        orders, now = Orders(closed=list(process.requests.intersection(closed))), time.monotonic()
        process.requests.difference_update(closed)
        for request in due:
            grammar, tokens = self._open[request]
            if request in process.requests:
                orders.tokens.append((request, tokens[-1]))
            else:
                orders.opened.append((request, grammar, tokens))
                process.requests.add(request)
            self._asked.setdefault(request, now)
        process.writer.write([msgspec.msgpack.encode(orders)])


def _unpacked(message: memoryview) -> list[tuple[int, np.ndarray | Exception]]:
    answers = msgspec.msgpack.decode(message, type=Answers)
    masks = [(request, np.frombuffer(mask, np.uint8)) for mask, ids in answers.masks for request in ids]
    refusals = [(request, InvalidRequestError(text, param)) for request, text, param in answers.refusals]
    return [*masks, *refusals]
