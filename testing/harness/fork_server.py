"""A process that imports torch and Transformers once, and forks for each `python -m MODULE` asked of it.

Those imports are most of the time that a worker or a command takes to start. Omni's own modules are still
imported by each fork. `forking.py` is the client.
"""

import gc
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
from contextlib import suppress

from testing.harness import forking

PRELOADED = [
    "torch",
    "transformers.models.qwen2_5_omni.modeling_qwen2_5_omni",
    "transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe",
    "transformers.models.whisper.modeling_whisper",
]


def wait_for_client(listener):
    """Exits if standard input closes first."""
    if sys.stdin in select.select([listener, sys.stdin], [], [])[0]:
        os._exit(0)


def accept(listener):
    """Returns only in a fork, with its request."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        wait_for_client(listener)
        with listener.accept()[0] as client:
            if not os.fork():
                listener.close()
                return supervise(client)


def supervise(client):
    """Fork again, and send the client the child's id and then its exit code. Returns only in the child."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    message, streams, *_ = socket.recv_fds(client, 1 << 20, 3)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    if not (child := os.fork()):
        os.setsid()
        client.send(b"%d" % os.getpid())
        return json.loads(message)

    def end_with_client():
        with suppress(OSError):
            client.recv(1)
        with suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)

    threading.Thread(target=end_with_client, daemon=True).start()
    try:
        client.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    finally:
        os._exit(0)


def become(request, default_path):
    """Take on what a new interpreter would have got from the client, and run the module."""
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    os.getppid = lambda: request["parent"]  # A worker exits unless its engine is its parent.
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].seed()
    if request["module"] != "omni_core.worker":
        forking.fork_workers().start()
    sys.path[:] = [*filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)), *default_path]
    sys.argv[1:] = request["arguments"]
    runpy.run_module(request["module"], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    if os.fork():  # Leave the tests' process tree, which some of them measure.
        os._exit(0)
    os.setsid()
    listener, default_path = socket.socket(fileno=int(sys.argv[1])), sys.path[1:]
    wait_for_client(listener)
    gc.disable()
    for name in PRELOADED:
        __import__(name)
    gc.freeze()
    gc.enable()
    become(accept(listener), default_path)
