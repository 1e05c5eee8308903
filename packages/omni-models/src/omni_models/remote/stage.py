"""The stage that stands for a remote thinker. Its requests run on an event loop beside the worker's loop."""

import asyncio
import json
import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field

import aiohttp

from omni_core.device.budget import MemoryBudget, MemoryDemand
from omni_core.outputs import FinishReason, Text
from omni_core.stage import Job, StageContext, Usage
from omni_models.processing.reply import Prose, ReplyParser, ReplyPart
from omni_models.remote.client import complete, open_session
from omni_models.remote.reply import Reply
from omni_models.remote.server import ChatServer
from omni_models.text.messages import TextChunk
from omni_models.text.transcripts import Transcripts


@dataclass(eq=False)
class _Request:
    job: Job
    transcripts: Transcripts = field(default_factory=Transcripts)
    parser: ReplyParser = field(default_factory=ReplyParser)
    body: bytes | None = None
    """Set from when the question is whole until it is sent."""
    reply: Future[Reply] | None = None
    unsent: deque[str] = field(default_factory=deque)
    """Text that has arrived, and waits for the worker's loop or for credit."""


class RemoteThinker:
    def __init__(self, url: str, context: StageContext) -> None:
        self._server = ChatServer(url)
        self._context = context
        self._requests: dict[int, _Request] = {}
        self._paused = False
        self._steps = 0
        self._loop = asyncio.new_event_loop()
        self._session: aiohttp.ClientSession | None = None

    def load(self) -> MemoryDemand:
        return MemoryDemand()

    def start(self, budget: MemoryBudget) -> None:
        threading.Thread(target=self._loop.run_forever, name=self._context.name, daemon=True).start()

    def add(self, job: Job) -> None:
        self._requests[job.id] = _Request(job)
        if not job.has_upstream:
            self.end(job.id, "stop")

    def feed(self, request: int, payload: TextChunk) -> None:
        self._requests[request].transcripts.add(payload)
        self._requests[request].job.consumed()

    def end(self, request: int, reason: FinishReason) -> None:
        state = self._requests[request]
        asked = state.job.input
        state.body = state.transcripts.fill(asked.around, asked.question_clips, _in_json).encode()

    def abort(self, request: int) -> None:
        if (state := self._requests.pop(request, None)) and state.reply:
            state.reply.cancel()

    def deadline(self) -> float | None:
        return min((state.job.deadline for state in self._requests.values() if state.body), default=None)

    def launch(self) -> int:
        ready = [state for state in self._requests.values() if state.body]
        for state in ready:
            asking = self._ask(state.body or b"", state.unsent)
            state.body, state.reply = None, asyncio.run_coroutine_threadsafe(asking, self._loop)
        self._steps += 1
        return len(ready)

    def collect(self) -> bool:
        """A pause holds the answers back. It cannot stop the server from writing them."""
        if self._paused:
            return False
        asked = [state for state in self._requests.values() if state.reply and state.job.credit > 0]
        for state in asked:
            self._deliver(state)
        return any(state.job.id in self._requests for state in asked)

    def pause(self) -> None:
        self._paused = True

    def resume(self) -> None:
        self._paused = False

    def reset_cache(self) -> None:
        pass

    def usage(self) -> Usage:
        return Usage(requests=len(self._requests), steps=self._steps)

    async def _ask(self, body: bytes, unsent: deque[str]) -> Reply:
        self._session = self._session or open_session(self._server)
        return await complete(self._server, self._session, body, self._context.step_timeout, unsent.append)

    def _deliver(self, state: _Request) -> None:
        assert state.reply
        job, ended = state.job, state.reply.done()  # Before the text is taken, so that none is left behind.
        text = "".join(state.unsent.popleft() for _ in range(len(state.unsent)))
        if text:
            job.output(Text(text))
            _speak(job, state.parser.add(text))
        if not ended:
            return
        del self._requests[job.id]
        if isinstance(error := state.reply.exception(), Exception):
            return job.fail(error)
        reply = state.reply.result()
        _speak(job, state.parser.finish())
        usage = reply.usage
        job.finish(reply.reason or "stop", None, usage.prompt_tokens or 0, usage.completion_tokens or 0)


def _speak(job: Job, parts: list[ReplyPart]) -> None:
    if prose := "".join(part.text for part in parts if isinstance(part, Prose)):
        job.send(TextChunk(prose))


def _in_json(text: str) -> str:
    return json.dumps(text)[1:-1]
