"""Method calls between the event loops of two processes. Arguments and results travel as msgpack, and are
decoded by the method's annotations."""

import asyncio
import inspect
import itertools
import logging
import os
import socket
import threading
import time
from collections.abc import Awaitable, Callable
from functools import cache, partial
from typing import Any, Self, TypeVar, cast, get_type_hints

import msgspec

from omni_core import errors
from omni_core.ipc.frames import FrameReader, FrameWriter
from omni_core.ipc.messages import decode, encode

T = TypeVar("T")
Method = Callable[..., Any]
"""A method as its class has it, such as `Metrics.failed`."""
logger = logging.getLogger("omni")


class WireError(msgspec.Struct, array_like=True, frozen=True):
    """An `OmniError` on its way to another process."""

    kind: str
    message: str
    param: str | None
    status_code: int
    error_type: str

    @classmethod
    def of(cls, error: errors.OmniError) -> Self:
        return cls(type(error).__name__, str(error), error.param, error.status_code, error.error_type)

    def error(self) -> errors.OmniError:
        error: errors.OmniError = getattr(errors, self.kind, errors.OmniError)(self.message, self.param)
        error.status_code, error.error_type = self.status_code, self.error_type
        return error


class _Call(msgspec.Struct, tag=True, array_like=True):
    method: str
    id: int | None
    """None if no result is wanted."""
    frames: int
    """How many frames follow: its arguments, and then their arrays."""


class _Result(msgspec.Struct, tag=True, array_like=True):
    id: int
    value: msgspec.Raw
    error: WireError | None


_MESSAGE = msgspec.msgpack.Decoder(_Call | _Result)


@cache
def _types(method: Method) -> tuple[Any, Any]:
    """The types of a method's arguments, as one tuple, and of its result."""
    hints = get_type_hints(method)
    result = hints.pop("return")
    return tuple.__class_getitem__(tuple(hints.values())), result


class RpcPeer:
    """One end of a link, made on its event loop. Each end calls the methods of what the other `serve`s.

    A plain method gives no result, and those calls run in the order in which they were made. A coroutine
    method runs as a task, and its caller gets the result or the `OmniError`.
    """

    def __init__(self, incoming: socket.socket, outgoing: socket.socket) -> None:
        self._reader, self._writer = FrameReader(incoming), FrameWriter(outgoing)
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self.closed = self._loop.create_future()
        """A future that is done once either end has closed the link."""
        self._methods: dict[str, tuple[object, Method]] = {}
        self._posted: list[bytes | memoryview] = []
        self._incomplete: _Call | None = None
        self._frames: list[memoryview] = []
        self._lock = threading.RLock()
        self._awake_until, self._is_polling = 0.0, False
        self._ids = itertools.count()
        self._awaited: dict[int, asyncio.Future[_Result]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._loop.add_reader(incoming.fileno(), self._receive)

    def serve(self, *targets: object) -> None:
        """Let the other end call these objects' public methods."""
        for target in targets:
            for name, method in inspect.getmembers(type(target), inspect.isfunction):
                if not name.startswith("_"):
                    self._methods[method.__qualname__] = target, method

    def send(self, method: Method, *arguments: object) -> None:
        """Call a plain method at once, after those that were posted. Any thread may."""
        self._flush(*_call(method, arguments))

    def post(self, method: Method, *arguments: object) -> None:
        """Like `send`, but in one write with the other calls of this turn of the loop."""
        if threading.get_ident() != self._thread:
            return self.send(method, *arguments)
        frames = _call(method, arguments)
        with self._lock:
            if not self._posted:
                self._loop.call_soon(self._flush)
            self._posted += frames

    async def call(self, method: Callable[..., Awaitable[T]], *arguments: object) -> T:
        """Call a coroutine method. Raises `EngineDeadError` if the link closes first."""
        number, answer = next(self._ids), self._loop.create_future()
        self._awaited[number] = answer
        try:
            self._flush(*_call(method, arguments, number))
            await asyncio.wait([answer, self.closed], return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._awaited[number]
        if not answer.done():
            raise errors.EngineDeadError("One of the server's processes has ended.")
        if error := answer.result().error:
            raise error.error()
        return cast(T, decode(answer.result().value, _types(method)[1]))

    def stay_awake(self, seconds: float) -> None:
        """Have the loop poll without sleeping for so long from now, since waking it takes up to 0.2 ms."""
        self._awake_until = time.monotonic() + seconds
        if seconds and not self._is_polling:
            self._is_polling = True
            self._loop.call_soon(self._poll)

    def proxy(self, kind: type[T], batched: bool = False) -> T:
        """A stand-in for the other end's object of this class. Its methods take no keywords."""
        plain = self.post if batched else self.send
        stubs = {
            name: staticmethod(partial(self.call if inspect.iscoroutinefunction(method) else plain, method))
            for name, method in inspect.getmembers(kind, inspect.isfunction)
            if not name.startswith("_")
        }
        return cast(T, type(f"Remote{kind.__name__}", (), stubs)())

    def close(self) -> None:
        """Close the link. The methods that are running go on to their end."""
        if not self.closed.done():
            self.closed.set_result(None)
            self._loop.remove_reader(self._reader.socket.fileno())
            self._reader.socket.close()
            self._writer.close()
            self._methods.clear()

    def _poll(self) -> None:
        if time.monotonic() < self._awake_until:
            os.sched_yield()
            self._loop.call_soon(self._poll)
        else:
            self._is_polling = False

    def _flush(self, *more: bytes | memoryview) -> None:
        with self._lock:
            messages, self._posted = self._posted, []
            if messages or more:
                self._writer.write([*messages, *more])

    def _receive(self) -> None:
        try:
            for data in self._reader.read():
                self._take(data)
        except Exception:  # Whatever depends on the lost call would wait for ever.
            logger.exception("A call from another of the server's processes failed.")
            self.close()
        if self._reader.has_ended:
            self.close()

    def _take(self, frame: memoryview) -> None:
        if message := self._incomplete:
            self._frames.append(frame)
        elif isinstance(first := _MESSAGE.decode(frame), _Call):
            message = self._incomplete = first
        elif answer := self._awaited.get(first.id):
            answer.set_result(first)
        if message and len(self._frames) == message.frames:
            frames, self._incomplete, self._frames = self._frames, None, []
            self._run(message, frames[0], frames[1:])

    def _run(self, message: _Call, arguments: memoryview, attachments: list[memoryview]) -> None:
        target, method = self._methods[message.method]
        result = method(target, *decode(arguments, _types(method)[0], attachments))
        if message.id is not None:
            self._tasks.add(task := self._loop.create_task(self._answer(message.id, result)))
            task.add_done_callback(self._tasks.discard)

    async def _answer(self, number: int, work: Awaitable[object]) -> None:
        value, failure = encode(None), None
        try:
            value = encode(await work)
        except errors.OmniError as error:
            failure = WireError.of(error)
        except Exception:
            logger.exception("A call from another of the server's processes failed.")
            failure = WireError.of(errors.OmniError("Internal error. The server's log has the cause."))
        self._flush(encode(_Result(number, msgspec.Raw(value), failure)))


def _call(
    method: Method, arguments: tuple[object, ...], number: int | None = None
) -> list[bytes | memoryview]:
    attachments: list[memoryview] = []
    encoded = encode(arguments, attachments)
    return [encode(_Call(method.__qualname__, number, 1 + len(attachments))), encoded, *attachments]
