"""What both dialects share of a connection: events that leave in order, and tasks that end with it."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from omni_core import InvalidRequestError, OmniError
from omni_entrypoints.server.context import ServerContext
from omni_entrypoints.server.http.endpoint import Json
from omni_entrypoints.server.http.errors import INTERNAL
from omni_entrypoints.server.http.sockets import Socket

T = TypeVar("T")
log = logging.getLogger("omni")


class Refusal(InvalidRequestError):
    """A request error with a code that clients look for."""

    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message, param)
        self.code = code


class Tasks:
    """A session's work in flight: its responses and transcriptions, and the event that it is handling."""

    def __init__(self, group: asyncio.TaskGroup) -> None:
        self._group, self._count, self._changed = group, 0, asyncio.Event()

    def create_task(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._group.create_task(work)
        self._count += 1
        task.add_done_callback(lambda _: self._end_one())
        return task

    def create_background_task(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """A task that a server that is stopping does not wait for."""
        return self._group.create_task(work)

    @contextmanager
    def busy(self) -> Iterator[None]:
        self._count += 1
        try:
            yield
        finally:
            self._end_one()

    async def wait_until_idle(self) -> None:
        while self._count:
            self._changed.clear()
            await self._changed.wait()

    def _end_one(self) -> None:
        self._count -= 1
        self._changed.set()


class Channel:
    """A session's event queue and tasks. `post` never waits, so a state change and its events are atomic."""

    def __init__(self, context: ServerContext, socket: Socket, tasks: asyncio.TaskGroup) -> None:
        self.engine, self.settings, self.tasks = context.engine, context.settings, Tasks(tasks)
        self._socket = socket
        self._unsent: asyncio.Queue[Json] = asyncio.Queue()
        self._sender = tasks.create_task(self._send())

    def post(self, event: Json) -> None:
        self._unsent.put_nowait(event)

    async def flush(self, allowed: int = 0) -> None:
        """Wait for queued events to be sent, so that a client that does not read slows the producer."""
        if self._unsent.qsize() >= allowed:
            await self._unsent.join()  # Each send has a deadline.

    async def close(self) -> None:
        await self.flush()
        self._sender.cancel()

    async def _send(self) -> None:
        while True:
            await self._socket.send(await self._unsent.get())
            self._unsent.task_done()


@contextmanager
def reported(report: Callable[[OmniError], None]) -> Iterator[None]:
    """Pass any error to `report`, so that no failure ends a session."""
    try:
        yield
    except OmniError as error:
        report(error)
    except Exception:
        log.exception("A realtime session failed.")
        report(OmniError(INTERNAL))
