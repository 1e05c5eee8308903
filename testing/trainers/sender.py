"""Rank 0 of vLLM's weight-transfer protocol, in a process that a test can kill.

It prints its store's port and its NCCL id, joins, and then broadcasts the files named on its input.
"""

import base64
import ctypes
import os
import pickle
import socket
import subprocess
import sys
from contextlib import contextmanager
from ctypes import c_size_t, c_void_p


class Id(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


class Sender:
    def __init__(self, process, folder):
        self.process, self._folder, self._count = process, folder, 0
        port, self.id = process.stdout.readline().split()
        self.address = {"master_address": "127.0.0.1", "master_port": int(port)}

    def broadcast(self, contents):
        for content in contents:
            self._count += 1
            (path := self._folder / f"{self.process.pid}-{self._count}").write_bytes(content)
            print(path, file=self.process.stdin, flush=True)

    def wait_until_sent(self):
        while int(self.process.stdout.readline()) < self._count:
            pass

    def die(self):
        self.process.kill()
        self.process.wait()


@contextmanager
def started(folder, **variables):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, __file__], env=os.environ | variables, **pipes) as process:
        try:
            yield Sender(process, folder)
        finally:
            process.kill()


def main():
    import numpy as np
    import torch

    report = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # NCCL prints.
    path = os.environ.get("VLLM_NCCL_SO_PATH")
    nccl, device = ctypes.CDLL(path or "libnccl.so.2"), "cpu" if path else "cuda"
    probe, id, group = torch.zeros(1, device=device), Id(), c_void_p()
    assert nccl.ncclGetUniqueId(ctypes.byref(id)) == 0
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    options = {"wait_for_workers": False, "master_listen_fd": listener.detach(), "use_libuv": False}
    store = torch.distributed.TCPStore("127.0.0.1", port, 2, True, **options)
    store.set("broadcast_from/0/0", pickle.dumps(id))
    print(port, base64.b64encode(bytes(id)).decode(), file=report)
    assert nccl.ncclCommInitRank(ctypes.byref(group), 2, id, 0) == 0
    place = c_void_p(probe.data_ptr())
    assert nccl.ncclAllReduce(place, place, c_size_t(1), 7, 0, group, None) == 0
    for count, line in enumerate(sys.stdin, 1):
        content = torch.from_numpy(np.fromfile(line.strip(), np.uint8)).to(device)
        place = c_void_p(content.data_ptr())
        assert nccl.ncclBroadcast(place, place, c_size_t(len(content)), 1, 0, group, None) == 0
        content.cpu()
        print(count, file=report)


if __name__ == "__main__":
    main()
