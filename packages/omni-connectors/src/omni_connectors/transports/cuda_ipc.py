"""GPU memory that other processes can map.

This calls the driver, since torch's own sharing counts references in files that outlive a killed process.
"""

import ctypes
import functools
import secrets
import weakref
from typing import Any

from omni_connectors.codec import import_torch
from omni_connectors.errors import BufferFullError, PeerError

_LAZY_PEER_ACCESS = 1
_HANDLE_BYTES = 64
_mapped: weakref.WeakValueDictionary[bytes, "_Memory"] = weakref.WeakValueDictionary()
"""The mapped buffers by name. A process cannot open its own handles, nor needs another's twice."""


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * _HANDLE_BYTES),)


class _Memory:
    """GPU memory that lives as long as any tensor on it, so an old view is stale but never faults."""

    def __init__(self, pointer: ctypes.c_uint64, size: int, index: int, release: str) -> None:
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (pointer.value, False),
            "version": 2,
        }
        self._index = index
        weakref.finalize(self, _release, index, release, pointer).atexit = False

    def tensor(self) -> Any:
        torch = import_torch()
        with torch.inference_mode(False):  # it may outlive the caller's mode
            return torch.as_tensor(self, device=torch.device("cuda", self._index))


def export(size: int, device: Any) -> tuple[Any, bytes]:
    """A new flat tensor of bytes, and its name for `attach`."""
    pointer, handle = ctypes.c_uint64(), _Handle()
    try:
        _call(device.index, "cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(size))
        memory = _Memory(pointer, size, device.index, "cuMemFree_v2")
        _call(device.index, "cuIpcGetMemHandle", ctypes.byref(handle), pointer)
    except OSError as error:
        raise BufferFullError(
            f"{device} refused {size} bytes of shared memory ({error}). Free some, or send CPU tensors."
        ) from error
    name = bytes(handle) + secrets.token_bytes(8)  # the driver may give a later buffer the same handle
    _mapped[name] = memory
    return memory.tensor(), name


def attach(name: bytes, size: int, index: int) -> Any:
    if (memory := _mapped.get(name)) is None:
        pointer, handle = ctypes.c_uint64(), _Handle.from_buffer_copy(name.ljust(_HANDLE_BYTES))
        try:
            _call(index, "cuIpcOpenMemHandle_v2", ctypes.byref(pointer), handle, _LAZY_PEER_ACCESS)
        except OSError as error:
            raise PeerError(f"Cannot map the sender's GPU memory ({error})") from error
        memory = _mapped[name] = _Memory(pointer, size, index, "cuIpcCloseMemHandle")
    return memory.tensor()


def _release(index: int, function: str, pointer: ctypes.c_uint64) -> None:
    _call(index, "cuCtxSynchronize")  # a kernel may still be reading it
    _call(index, function, pointer)


def _call(index: int, function: str, *arguments: Any) -> None:
    driver, context = _context(index)
    driver.cuCtxPushCurrent_v2(context)
    status = getattr(driver, function)(*arguments)
    driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))
    if status:
        name = ctypes.c_char_p()
        driver.cuGetErrorName(status, ctypes.byref(name))
        raise OSError(f"{function}: {(name.value or b'failed').decode()}")


@functools.cache
def _context(index: int) -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    """The driver, and the context that torch uses on a GPU."""
    import_torch().cuda.init()
    driver, device, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
    driver.cuDeviceGet(ctypes.byref(device), index)
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    return driver, context
