"""The receiving rank of a communicator that vLLM's code has made. PyTorch's groups cannot join one."""

import ctypes
import os
import pickletools
from ctypes import POINTER, c_int, c_size_t, c_void_p

import torch

from omni_core.orchestrator.broadcast.protocol import LIBRARY

ID_BYTES = 128
ID_KEY = "broadcast_from/0/0"
"""Where rank 0 puts the communicator's id in its store."""
UINT8, FLOAT32, SUM = 1, 7, 0


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * ID_BYTES),)


_ARGUMENTS = {
    "ncclCommInitRank": [POINTER(c_void_p), c_int, _UniqueId, c_int],
    "ncclAllReduce": [c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p],
    "ncclBroadcast": [c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p],
}


def unique_id(pickled: bytes) -> bytes:
    """The id in a pickle, which is only scanned: loading it would run whatever the peer has put there."""
    for _, argument, _ in pickletools.genops(pickled):
        if isinstance(argument, bytes) and len(argument) == ID_BYTES:
            return argument
    raise ValueError("The trainer's store holds no NCCL id.")


class Communicator:
    """Every call blocks until the trainer has made its own."""

    def __init__(self, id: bytes, rank: int, world_size: int, device: torch.device) -> None:
        self.device, self._handle = device, c_void_p()
        self._library = ctypes.CDLL(os.environ.get(LIBRARY) or "libnccl.so.2")
        self._library.ncclGetLastError.restype = ctypes.c_char_p
        for name, types in _ARGUMENTS.items():
            getattr(self._library, name).argtypes = types
        if device.type == "cuda":
            torch.cuda.set_device(device)
        probe = torch.zeros(1, device=device)
        self._call("ncclCommInitRank", self._handle, world_size, _UniqueId.from_buffer_copy(id), rank)
        # vLLM's ranks begin with this.
        self._call("ncclAllReduce", probe.data_ptr(), probe.data_ptr(), 1, FLOAT32, SUM, self._handle, None)

    def receive(self, size: int, source: int) -> torch.Tensor:
        """One broadcast, as uint8 `[size]`. NCCL moves bytes, whatever type the sender names."""
        buffer = torch.empty(size, dtype=torch.uint8, device=self.device)
        self._call("ncclBroadcast", None, buffer.data_ptr(), size, UINT8, source, self._handle, None)
        return buffer

    def _call(self, name: str, *arguments: object) -> None:
        """A stream of None is CUDA's default one, which is also PyTorch's."""
        if code := getattr(self._library, name)(*arguments):
            cause = self._library.ncclGetLastError(None).decode(errors="replace")
            raise RuntimeError(f"{name} failed with code {code}. {cause}")
        if self.device.type == "cuda":
            torch.cuda.synchronize()
