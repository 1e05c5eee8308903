"""The server's life: take the port, start the engine, serve until a signal comes."""

import gc
import logging
import signal
import socket
import ssl
from collections.abc import Mapping
from contextlib import ExitStack
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import uvloop

from omni_core import ConfigError
from omni_entrypoints.audio.pool import EncoderPool
from omni_entrypoints.config.options import translate
from omni_entrypoints.engine.engine import Engine
from omni_entrypoints.server.admin.control import check_adapter_name
from omni_entrypoints.server.app import build_app
from omni_entrypoints.server.frontends.count import default_count, encoder_count
from omni_entrypoints.server.frontends.counters import Counters
from omni_entrypoints.server.frontends.frontend import Inheritance
from omni_entrypoints.server.frontends.supervisor import FrontendSupervisor
from omni_entrypoints.server.http import open_files
from omni_entrypoints.server.http.drain import Server
from omni_entrypoints.server.settings import Settings

BACKLOG = 2048
EXIT_SECONDS = 3
log = logging.getLogger("omni")


def serve(settings: Settings, keywords: Mapping[str, Any], host: str, port: int, log_level: str) -> None:
    open_files.raise_limit()
    with ExitStack() as stack:
        listener = stack.enter_context(_reserve(host, port))
        is_open = not (settings.api_keys or ip_address(listener.getsockname()[0]).is_loopback)
        deployment, options = translate(keywords)
        if is_open and (settings.has_lifecycle_routes(deployment) or settings.lora_updates):
            raise ConfigError(
                f"On {host}, anyone could stop the engine or replace its weights. Set --api-key, listen on "
                "loopback, or leave out --enable-sleep-mode, --weight-transfer-config, VLLM_SERVER_DEV_MODE "
                "and VLLM_ALLOW_RUNTIME_LORA_UPDATING."
            )
        for module in options.lora_modules:
            check_adapter_name(module.name, settings)
        engine = stack.enter_context(Engine(settings.model, deployment, options))
        if settings.needs_tools and not engine.calls_tools:
            raise ConfigError(
                "This model's chat template has no tool format, so it cannot call tools. "
                "Leave out --tool-call-parser and --enable-auto-tool-choice."
            )
        address = f"[{host}]" if ":" in host else host
        url = f"{'https' if settings.tls else 'http'}://{address}:{listener.getsockname()[1]}"

        def announce() -> None:
            log.info("Serving %s at %s", settings.names[0], url)
            log.info("Application startup complete.")  # Scripts that start vLLM's server wait for this line.

        server: Server | FrontendSupervisor
        if (count := settings.api_server_count or default_count(engine.orchestrator.options.values())) > 1:
            log.info("Starting %d frontend processes (--api-server-count).", count)
            inheritance = Inheritance(engine, settings, log_level, listener, Counters(count))
            server = FrontendSupervisor(inheritance, announce)
        else:
            app, stall_timeout = build_app(engine, settings), engine.orchestrator.deployment.stall_timeout
            server = Server(app, settings.drain_timeout, stall_timeout, log_level, settings.tls)
        # uvicorn puts these back once it has stopped, so a late signal does not cut the clean-up short.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        # Accepted sockets inherit this, and so let the next server bind while they linger.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.listen(BACKLOG)
        # A full collection over all that was imported would delay every stream, and unshare a fork's memory.
        gc.freeze()
        if isinstance(server, Server):
            announce()
        uvloop.run(_run(server, listener, engine))


def read_certificate(certfile: Path | None, keyfile: Path | None) -> ssl.SSLContext | None:
    if certfile is None:
        if keyfile:
            raise ConfigError("--ssl-keyfile needs --ssl-certfile. Give both.")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certfile, keyfile, password="")  # With None, OpenSSL would ask for one.
    except OSError as error:
        raise ConfigError(
            f"--ssl-certfile and --ssl-keyfile must be a PEM certificate and its unencrypted key: {error}"
        ) from None
    return context


async def _run(server: Server | FrontendSupervisor, listener: socket.socket, engine: Engine) -> None:
    try:
        if isinstance(server, Server):
            async with EncoderPool(encoder_count(engine.orchestrator.options.values(), 1)):
                await server.serve([listener])
        else:
            await server.serve()
    finally:
        # Before the loop closes: it waits for its threads, and one may be waiting for the engine.
        engine.close(EXIT_SECONDS)


def _reserve(host: str, port: int) -> socket.socket:
    """A socket that holds the port but refuses connections, so that no probe takes it for ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        # With it left on, a second server could bind too until one of them listens.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    except (OSError, TypeError) as error:  # The latter for a name that cannot be encoded.
        listener.close()
        cause = getattr(error, "strerror", error)
        raise ConfigError(
            f"Cannot listen on {host} port {port}: {cause}. Choose another --host or --port."
        ) from None
    return listener
