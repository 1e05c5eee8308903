"""The main process of a server with several frontends: it forks, watches, replaces and stops them.

A fork has the imports, the tokenizer and the checked settings already, and shares their memory.
"""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any, TypeVar

from omni_core import EngineDeadError, StartupError
from omni_core.ipc.process_group import describe_exit
from omni_core.ipc.rpc import RpcPeer
from omni_entrypoints.engine.engine import Engine
from omni_entrypoints.server.admin.status import Monitor
from omni_entrypoints.server.app import SharedState
from omni_entrypoints.server.frontends import frontend
from omni_entrypoints.server.frontends.frontend import Frontend, Inheritance
from omni_entrypoints.server.http.drain import GRACE_SECONDS

T = TypeVar("T")
TICK_SECONDS = 1
START_SECONDS = 10
"""What a new frontend has beyond `step_timeout`, to warm up and to start its encoder processes."""
ANSWER_SECONDS = 2
"""How long a scrape, or the search for a timeline, waits for a frontend."""
MAX_BACKOFF_SECONDS = 8
log = logging.getLogger("omni")


@dataclass(eq=False)
class _Process:
    pid: int
    peer: RpcPeer
    exit: asyncio.Future[str]
    """How it ended, once it has."""

    def kill(self) -> None:
        if not self.exit.done():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


class _Monitor(Monitor):
    def __init__(self, engine: Engine, model_name: str, processes: dict[int, _Process]) -> None:
        super().__init__(engine, model_name)
        self._processes = processes

    async def _catch_up(self) -> None:
        await self._ask_all(Frontend.ping)

    async def _timelines(self, request_id: str) -> list[dict[str, Any] | None]:
        # A video job runs in this process.
        return await super()._timelines(request_id) + await self._ask_all(Frontend.timeline, request_id)

    async def _ask_all(self, method: Callable[..., Awaitable[T]], *arguments: object) -> list[T]:
        calls = [process.peer.call(method, *arguments) for process in self._processes.values()]
        timed = (asyncio.wait_for(call, ANSWER_SECONDS) for call in calls)
        answers = await asyncio.gather(*timed, return_exceptions=True)
        return [answer for answer in answers if not isinstance(answer, BaseException)]


class FrontendSupervisor:
    def __init__(self, inheritance: Inheritance, on_ready: Callable[[], None]) -> None:
        self._inheritance, self._on_ready = inheritance, on_ready
        self._engine, self._counters = inheritance.engine, inheritance.counters
        self._processes: dict[int, _Process] = {}
        monitor = _Monitor(self._engine, inheritance.settings.names[0], self._processes)
        self._shared = replace(SharedState.of(self._engine, inheritance.settings), monitor=monitor)
        self._starting = set(range(len(self._counters.slots)))
        self._sockets: set[socket.socket] = set()
        """This process's ends of all links. A fork closes them, or no frontend would see its own close."""
        self._forking, self._stopping = asyncio.Lock(), asyncio.Event()
        self._loop: asyncio.AbstractEventLoop | None = None

    async def serve(self) -> None:
        """Returns once a signal has come and the frontends have drained."""
        self._loop = asyncio.get_running_loop()
        try:
            await asyncio.gather(*map(self._keep_running, sorted(self._starting)))
        finally:
            self._loop = None
            for process in self._processes.values():
                process.kill()

    def handle_exit(self, number: int, frame: FrameType | None) -> None:
        if self._loop:
            self._loop.call_soon_threadsafe(self._stop, number)
        else:
            self._stopping.set()

    def _stop(self, number: int) -> None:
        is_patient = number == signal.SIGTERM and not self._stopping.is_set()
        seconds = self._inheritance.settings.drain_timeout * is_patient + 2 * GRACE_SECONDS + TICK_SECONDS
        self._stopping.set()
        for process in self._processes.values():
            process.peer.send(Frontend.stop, number)
            asyncio.get_running_loop().call_later(seconds, process.kill)

    async def _keep_running(self, index: int) -> None:
        backoff = 0.0
        while not self._stopping.is_set():
            began = time.monotonic()
            cause = await self._run(index)
            if self._stopping.is_set():
                return
            if index in self._starting:
                raise StartupError(f"Frontend {index} {cause}. With --api-server-count 1, none is forked.")
            log.error("Frontend %d %s. Its connections are lost, and it is being replaced.", index, cause)
            self._engine.observer.metrics.frontend_died()
            if time.monotonic() - began > MAX_BACKOFF_SECONDS:
                backoff = 0.0
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), backoff)
            backoff = min(2 * backoff or 0.25, MAX_BACKOFF_SECONDS)

    async def _run(self, index: int) -> str:
        """One frontend's life. Returns how it ended."""
        try:
            async with self._forking:
                process = self._processes[index] = await self._fork(index)
        except OSError as error:
            return f"could not be started: {error.strerror}"
        shared = self._shared
        process.peer.serve(shared.transcripts, shared.secrets, shared.monitor, shared.commands, shared.videos)
        if self._stopping.is_set():
            process.kill()
        try:
            with self._engine.host_frontend(process.peer):
                hang = await self._watch(index, process)
        finally:
            process.peer.close()
            process.kill()
            del self._processes[index]
        ending = await asyncio.shield(process.exit)
        self._counters.clear(index)
        return hang or ending

    async def _watch(self, index: int, process: _Process) -> str:
        """Wait until the frontend's link closes, or say that it hangs."""
        peer, limit = process.peer, self._engine.orchestrator.deployment.step_timeout
        silence = -START_SECONDS
        while not peer.closed.done():
            ping = asyncio.create_task(_ping(peer))
            # In ticks, so that a pause of the whole server does not count.
            while not (await asyncio.wait([ping], timeout=TICK_SECONDS))[0]:
                if (silence := silence + TICK_SECONDS) > limit:
                    return f"did not answer for step_timeout={limit:g} s"
            silence = 0
            if ping.result() and index in self._starting:
                self._starting.remove(index)
                if not self._starting:
                    self._on_ready()
            await asyncio.wait([peer.closed], timeout=TICK_SECONDS)
        return ""

    async def _fork(self, index: int) -> _Process:
        loop = asyncio.get_running_loop()
        forked: asyncio.Future[int] = loop.create_future()
        ended: asyncio.Future[str] = loop.create_future()

        def settle(setter: Callable[[Any], None], value: object) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(setter, value)

        def fork_and_wait() -> None:
            """On a thread, so that the fork has no running loop, and no thread pool of OpenMP's."""
            try:
                pid = os.fork()
            except OSError as error:
                return settle(forked.set_exception, error)
            if not pid:
                for end in self._sockets:
                    end.close()
                frontend.run(self._inheritance, index, its_incoming, its_outgoing)
            settle(forked.set_result, pid)
            settle(ended.set_result, describe_exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))

        with contextlib.ExitStack() as its_ends, contextlib.ExitStack() as on_error:
            outgoing, its_incoming = socket.socketpair()
            on_error.enter_context(outgoing)
            its_ends.enter_context(its_incoming)
            incoming, its_outgoing = socket.socketpair()
            on_error.enter_context(incoming)
            its_ends.enter_context(its_outgoing)
            self._sockets = {end for end in self._sockets if end.fileno() >= 0} | {incoming, outgoing}
            threading.Thread(target=fork_and_wait, name=f"omni-frontend-{index}", daemon=True).start()
            pid = await asyncio.shield(forked)
            on_error.pop_all()
        return _Process(pid, RpcPeer(incoming, outgoing), ended)


async def _ping(peer: RpcPeer) -> bool:
    try:
        await peer.call(Frontend.ping)
    except EngineDeadError:
        return False
    return True
