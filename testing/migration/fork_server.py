"""Runs Python programs as forks of a process that has made the slow imports, and keeps them on loopback.

A hundred engines start in this check, and each would otherwise import torch and Transformers twice.
"""

import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading

import msgspec

from omni_core.orchestrator.workers.launcher import LocalLauncher
from testing.harness import forking

PRELOADED = [
    "av",
    "openai.resources.chat",
    "omni_core.worker.loop",
    "omni_entrypoints.cli.commands",
    "omni_entrypoints.omni",
    "omni_entrypoints.server.run",
    "torch._dynamo",
    "transformers.models.auto.processing_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.qwen2_5_omni.modeling_qwen2_5_omni",
    "transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe",
]
OFF_LOOPBACK = "A program tried to leave loopback"


def only_loopback(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.bind") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0].decode() if isinstance(arguments[0], bytes) else arguments[0]
    else:
        return
    if host not in ("localhost", "127.0.0.1", "::1"):
        print(f"{OFF_LOOPBACK}: {host}", file=sys.stderr, flush=True)  # The program may swallow the error.
        raise PermissionError(OFF_LOOPBACK)


def _serve(door):
    """Gives a program's arguments in each fork, and exits in the server once its standard input closes."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([door, sys.stdin], [], [])[0]:
        with door.accept()[0] as line:
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return _attend(line)
    os._exit(0)


def _attend(line):
    """Fork the program and wait for it. It gets SIGTERM if the client goes."""
    message, streams, _, _ = socket.recv_fds(line, 1 << 20, 3)
    if program := os.fork():

        def end_with_client():
            line.recv(1)
            os.kill(program, signal.SIGTERM)

        threading.Thread(target=end_with_client, daemon=True).start()
        try:
            line.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(program, 0)[1]))
        finally:
            os._exit(0)
    arguments, folder, environment = json.loads(message)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    os.environ.update(environment)
    return arguments


def main(programs, workers):
    sys.addaudithook(only_loopback)
    for module in PRELOADED:
        importlib.import_module(module)
    gc.freeze()
    if not os.fork():
        forking._serve(workers)
        os._exit(0)
    path = workers.getsockname()
    LocalLauncher.start = lambda self, launch, placement: forking.Fork(
        path, msgspec.structs.replace(launch, node=self.node)
    )
    arguments = _serve(programs)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, os.path.dirname(os.path.abspath(arguments[0])))
        runpy.run_path(os.path.abspath(arguments[0]), run_name="__main__")


if __name__ == "__main__":
    main(*(socket.socket(fileno=int(number)) for number in sys.argv[1:]))
