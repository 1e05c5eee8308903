"""A frontend process: a fork of the main one that serves HTTP, and leaves the engine to its parent."""

import asyncio
import contextlib
import ctypes
import gc
import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import uvloop

from omni_core.ipc.rpc import RpcPeer
from omni_entrypoints.audio.pool import EncoderPool
from omni_entrypoints.engine.engine import Engine
from omni_entrypoints.server.admin.control import Commands
from omni_entrypoints.server.admin.status import Monitor
from omni_entrypoints.server.app import SharedState, build_app
from omni_entrypoints.server.context import Transcripts
from omni_entrypoints.server.frontends.acceptor import Acceptor, Connections
from omni_entrypoints.server.frontends.count import encoder_count
from omni_entrypoints.server.frontends.counters import Counters
from omni_entrypoints.server.frontends.warm_up import warm_up
from omni_entrypoints.server.http.drain import Server
from omni_entrypoints.server.http.endpoint import RequestSlots
from omni_entrypoints.server.http.spool import UploadRoom
from omni_entrypoints.server.images.jobs import VideoJobs
from omni_entrypoints.server.realtime.client_secrets import ClientSecrets
from omni_entrypoints.server.settings import Settings

PR_SET_PDEATHSIG = 1
log = logging.getLogger("omni")


@dataclass(frozen=True)
class Inheritance:
    """What every frontend takes over from the main process."""

    engine: Engine
    settings: Settings
    log_level: str | None
    listener: socket.socket
    counters: Counters


class Frontend:
    """The calls that the main process makes."""

    def __init__(self, engine: Engine, server: Server) -> None:
        self._engine, self._server = engine, server

    async def ping(self) -> None:
        """Its answer follows every call that this frontend had posted."""

    async def timeline(self, request_id: str) -> dict[str, Any] | None:
        return self._engine.observer.timeline(request_id)

    def stop(self, signal_number: int) -> None:
        self._server.handle_exit(signal_number, None)


class _Server(Server):
    def __init__(self, parent: Inheritance, index: int, shared: SharedState) -> None:
        engine, settings = parent.engine, parent.settings
        stall_timeout = engine.orchestrator.deployment.stall_timeout
        app = build_app(engine, settings, shared)
        super().__init__(app, settings.drain_timeout, stall_timeout, parent.log_level, settings.tls)
        self._busy, self._index = parent.counters.busy, index
        self._busy[index] = True
        self.server_state.connections = connections = Connections(parent.counters.connections, index)
        protocol: Any = self.config.http_protocol_class
        protocol = partial(protocol, config=self.config, server_state=self.server_state, app_state={})
        self._acceptor = Acceptor(parent.listener, connections, protocol, settings.tls)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    def has_work(self) -> bool:
        """Whether any frontend has: all of them answer probes until the whole server has drained."""
        self._busy[self._index] = super().has_work()
        return any(self._busy)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._acceptor.close()
        await super().shutdown(sockets)


def run(parent: Inheritance, index: int, incoming: socket.socket, outgoing: socket.socket) -> NoReturn:
    """Serve in a new fork, and exit without running any of the main process's clean-up."""
    try:
        gc.freeze()  # What is garbage here may still be in use there.
        signal.set_wakeup_fd(-1)
        # A terminal or a service manager signals every process. The main one passes each signal on, once.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        if sys.platform == "linux":  # A frontend that is stopped or hung cannot see its link close.
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The library's threads were not forked.
        uvloop.run(_run(parent, index, incoming, outgoing))
    except BaseException:
        log.exception("Frontend %d failed.", index)
    finally:
        os._exit(1)


async def _run(parent: Inheritance, index: int, incoming: socket.socket, outgoing: socket.socket) -> None:
    stages = parent.engine.orchestrator.options.values()
    warming = asyncio.create_task(warm_up(parent.engine, parent.settings))
    async with EncoderPool(encoder_count(stages, len(parent.counters.slots))):
        await warming
        await _serve(parent, index, incoming, outgoing)


async def _serve(parent: Inheritance, index: int, incoming: socket.socket, outgoing: socket.socket) -> None:
    engine, peer = parent.engine, RpcPeer(incoming, outgoing)
    peer.closed.add_done_callback(lambda _: os._exit(1))
    engine.become_frontend(peer, len(parent.counters.slots))
    size = engine.orchestrator.deployment.max_num_requests
    shared = SharedState(
        RequestSlots(size, engine.observer.turned_away, parent.counters.slots, index),
        UploadRoom(parent.settings.max_upload_mib, parent.counters.uploads, index),
        peer.proxy(Transcripts),
        peer.proxy(ClientSecrets),
        peer.proxy(Monitor),
        peer.proxy(Commands),
        peer.proxy(VideoJobs),
    )
    server = _Server(parent, index, shared)
    peer.serve(Frontend(engine, server))
    await server.serve([])
    await asyncio.sleep(0)  # For the calls that were posted last.
    os._exit(0)  # Closing the loop would wait for its threads.
