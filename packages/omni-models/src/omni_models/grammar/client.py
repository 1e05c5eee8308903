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
        self._orders = Orders()
        self._fields: dict[int, str] = {}
        """The open requests, each with its `Grammar.field`."""
        self._deadlines: dict[int, float] = {}
        """For the requests that await an answer, earliest first."""

    def open(self, request: int, grammar: Grammar) -> None:
        if not self._start.eos_ids:
            raise InvalidRequestError(
                f"{grammar.field} needs a model that can end its reply. Give its generation_config.json an "
                "eos_token_id.",
                grammar.field,
            )
        if self._process and not self._fields:
            self.poll()  # Nobody has looked since the last request, and the process may have died.
        self._process = self._process or _Process(self._start)
        self._orders.opened.append((request, grammar))
        self._fields[request], self._deadlines[request] = grammar.field, time.monotonic() + self._seconds

    def advance(self, request: int, token: int) -> None:
        self._orders.tokens.append((request, token))
        self._deadlines[request] = time.monotonic() + self._seconds

    def close(self, request: int) -> None:
        if self._fields.pop(request, None):
            self._deadlines.pop(request, None)
            self._orders.closed.append(request)
            if not self._fields:
                self._send()

    def poll(self) -> list[tuple[int, np.ndarray | Exception]]:
        if self._process is None:
            return []
        self._send()
        answers = [answer for message in self._process.reader.read() for answer in _unpacked(message)]
        for request, _ in answers:
            self._deadlines.pop(request, None)
        if self._process.reader.has_ended:
            self._process.end()
            lost = StageError("its grammar process has died. Its log is on standard error")
            answers += [(request, lost) for request in self._fields]
            self._process, self._fields, self._deadlines = None, {}, {}
        elif (first := next(iter(self._deadlines), None)) is not None and time.monotonic() > self._deadlines[
            first
        ]:
            field = self._fields[first]
            late = InvalidRequestError(
                f"{field} took over {self._seconds:g} s to compile. Simplify it.", field
            )
            answers.append((first, late))
        return answers

    def _send(self) -> None:
        orders = self._orders
        if self._process and (orders.opened or orders.tokens or orders.closed):
            self._process.writer.write([msgspec.msgpack.encode(orders)])
            self._orders = Orders()


def _unpacked(message: memoryview) -> list[tuple[int, np.ndarray | Exception]]:
    answers = msgspec.msgpack.decode(message, type=Answers)
    masks = [(request, np.frombuffer(mask, np.uint8)) for mask, ids in answers.masks for request in ids]
    refusals = [(request, InvalidRequestError(text, param)) for request, text, param in answers.refusals]
    return [*masks, *refusals]
