"""The tests' fork server, with Omni's own modules imported too, and with every fork kept on loopback.

A hundred engines start in this check, and each would otherwise import torch and Transformers twice.
"""

import gc
import importlib
import socket
import sys

from testing.harness import fork_server, forking

PRELOADED = [
    "av",
    "diffusers.pipelines.qwenimage.pipeline_qwenimage",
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


if __name__ == "__main__":
    sys.addaudithook(only_loopback)
    for module in PRELOADED:
        importlib.import_module(module)
    gc.freeze()
    forking._can_fork = lambda env: True  # Every program here gets the variables that this server has.
    fork_server.become(fork_server.accept(socket.socket(fileno=int(sys.argv[1]))), sys.path[1:])
