"""Payloads to bytes and back, without pickle.

The layout is a header, a msgpack skeleton in which each array stands as its dtype and shape, then the
arrays' bytes in the skeleton's order, each aligned so that it can be used in place. A transport that reaches
GPU memory has the CUDA tensors' bytes laid out apart, in the same way.
"""

import functools
import math
import struct
import sys
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from msgspec.msgpack import Ext
from numpy.typing import NDArray

from omni_connectors.errors import BufferFullError, PayloadError

Bytes = NDArray[np.uint8]

_MAGIC, _ALIGNMENT = b"OMN2", 16
_ALIGNMENTS = {_MAGIC: _ALIGNMENT, b"OMN1": 1}  # what `serialize_obj` once wrote may have been stored
_HEADER = struct.Struct("<4sQ")  # magic, the skeleton's length
_ARRAY, _SCALAR, _TENSOR, _CUDA_TENSOR = 77, 78, 79, 80  # msgpack extension codes
_PLAIN_KINDS = "biufcmMSU"  # the NumPy dtypes that hold no pointers and that `dtype.str` describes in full
_ARRAY_TYPES = (np.ndarray, np.memmap)  # other subclasses, such as masked arrays, would lose what they add
_DAMAGE = (ValueError, TypeError, OverflowError, SyntaxError, RuntimeError, msgspec.DecodeError)
_BYTE = np.dtype(np.uint8)
_PADDING = np.zeros(_ALIGNMENT, _BYTE)
_pack = msgspec.msgpack.Encoder().encode
_unpack_layout = msgspec.msgpack.Decoder(tuple[str, tuple[Annotated[int, msgspec.Meta(ge=0)], ...]]).decode


class Encoded(NamedTuple):
    """Flat runs of bytes that join into a payload. They may alias it, so copy them before it changes."""

    parts: list[Any]
    size: int
    cuda_parts: list[Any]
    cuda_size: int


def encode(data: Any, *, cuda_apart: bool = False) -> Encoded:
    """Encode a payload. `cuda_apart` leaves CUDA tensors on their GPU, for a transport that reaches it."""
    arrays: list[Bytes] = []
    tensors: list[Any] = []

    def set_aside(value: Any) -> Ext:
        if type(value) in _ARRAY_TYPES or isinstance(value, np.generic):
            array = np.asarray(value)
            code = _ARRAY if type(value) in _ARRAY_TYPES else _SCALAR
            layout = _describe_array(code, array.dtype, array.shape)
            arrays.append(np.frombuffer(array.ravel(), _BYTE))
            return layout
        # A process that has not imported torch holds no tensors.
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            content = _tensor_bytes(_dense(value))
            apart = cuda_apart and value.is_cuda and torch.version.cuda  # ROCm's tensors are `is_cuda` too
            if apart:
                tensors.append(content)
            else:
                arrays.append(content.cpu().numpy())
            name = str(value.dtype).removeprefix("torch.")
            return Ext(_CUDA_TENSOR if apart else _TENSOR, _pack((name, tuple(value.shape))))
        raise TypeError(f"{type(value).__name__} is not plain data, a struct, an array or a tensor")

    try:
        skeleton = msgspec.msgpack.encode(data, enc_hook=set_aside)
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError) as error:
        raise PayloadError(f"Cannot send this payload: {error}") from error
    except (MemoryError, RuntimeError) as error:
        _raise_if_out_of_memory(error)
        raise
    head = [memoryview(_HEADER.pack(_MAGIC, len(skeleton))), memoryview(skeleton)]
    parts, size = _align(arrays, _HEADER.size + len(skeleton), _PADDING)
    if not tensors:
        return Encoded(head + parts, size, [], 0)
    return Encoded(head + parts, size, *_align(tensors, 0, tensors[0].new_zeros(_ALIGNMENT)))


def decode(content: Bytes, cuda: Any = None, *, copy: bool) -> Any:
    """Rebuild a payload from its bytes and those laid apart. Without `copy`, its arrays are views of them."""

    def restore(code: int, layout: memoryview) -> Any:
        if code not in (_TENSOR, _CUDA_TENSOR):
            dtype, shape, count = _parse_array(code, bytes(layout))
            array = np.ndarray(shape, dtype, host.take(count, alignment))
            return array.copy()[()] if code == _SCALAR else array.copy() if copy else array
        name, shape = _unpack_layout(layout)
        torch = import_torch()
        kind = vars(torch).get(name)
        if not isinstance(kind, torch.dtype) or name.startswith(("qint", "quint")):
            raise ValueError(f"torch {torch.__version__} has no dense dtype {name!r}")
        if code == _CUDA_TENSOR and cuda is None:
            raise ValueError("the bytes of its CUDA tensors are missing")
        raw = (host if code == _TENSOR else device).take(math.prod(shape) * kind.itemsize, alignment)
        if len(raw) and not copy:
            return (torch.from_numpy(raw) if code == _TENSOR else raw).view(kind).view(shape)
        tensor = torch.empty(shape, dtype=kind, device=raw.device)
        (_tensor_bytes(tensor).numpy() if code == _TENSOR else _tensor_bytes(tensor))[:] = raw
        return tensor

    host, device = _Cursor(content), _Cursor(cuda)
    try:
        magic, length = _HEADER.unpack(host.take(_HEADER.size, 1))
        if not (alignment := _ALIGNMENTS.get(magic, 0)):
            raise ValueError("it does not start with a connector's header")
        # A copy, since a sender that withdraws the payload may write here while msgspec reads.
        data = msgspec.msgpack.decode(host.take(length, 1).tobytes(), ext_hook=restore)
        if left := host.left + device.left:
            raise ValueError(f"{left} bytes follow its end")
    except PayloadError:
        raise
    except (*_DAMAGE, MemoryError) as error:
        _raise_if_out_of_memory(error)
        raise PayloadError(f"The payload is truncated or was not written by a connector: {error}") from error
    return data


def import_torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise PayloadError("The payload holds a torch tensor: install torch, or send NumPy arrays") from error
    return torch


def _raise_if_out_of_memory(error: Exception) -> None:
    torch = sys.modules.get("torch")
    on_gpu = torch is not None and isinstance(error, torch.OutOfMemoryError)
    # torch has no class of error for the host's memory.
    if on_gpu or isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
        raise BufferFullError(f"There is no room to copy the payload ({error}). Free some memory.") from error


class _Cursor:
    """Reads aligned runs of bytes, one after the other."""

    def __init__(self, content: Any) -> None:
        self._content, self._position = () if content is None else content, 0

    @property
    def left(self) -> int:
        return len(self._content) - self._position

    def take(self, count: int, alignment: int) -> Any:
        # Called before each allocation, so that a damaged length cannot exhaust memory.
        start = self._position + -self._position % alignment
        if start + count > len(self._content):
            raise ValueError(f"it declares {count} more bytes where {self.left} are left")
        self._position = start + count
        return self._content[start : self._position]


def _align(runs: list[Any], size: int, padding: Any) -> tuple[list[Any], int]:
    """`runs` with padding before each, and the size once they follow `size` bytes."""
    parts = []
    for run in runs:
        if gap := -size % _ALIGNMENT:
            parts.append(padding[:gap])
        parts.append(run)
        size += gap + len(run)
    return parts, size


# A stream repeats a few layouts, and working one out costs more than copying a small array.
@functools.lru_cache(256)
def _describe_array(code: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Ext:
    if dtype.kind not in _PLAIN_KINDS or not dtype.itemsize:
        raise TypeError(f"arrays of dtype {dtype} are not supported; send one plain array per field")
    return Ext(code, _pack((dtype.str, shape)))


@functools.lru_cache(256)
def _parse_array(code: int, layout: bytes) -> tuple[np.dtype[Any], tuple[int, ...], int]:
    """Dtype, shape and size in bytes."""
    name, shape = _unpack_layout(layout)
    dtype = np.dtype(name)
    if code not in (_ARRAY, _SCALAR) or dtype.kind not in _PLAIN_KINDS or not dtype.itemsize:
        raise ValueError(f"it holds an unknown kind of array ({code}, {name!r})")
    return dtype, shape, math.prod(shape) * dtype.itemsize


def _dense(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
        raise TypeError("sparse, nested, quantized and meta tensors are not supported; send a dense one")
    tensor = tensor.detach().resolve_conj().resolve_neg()
    # torch has no copy kernel for some of its one- and two-byte dtypes.
    if tensor.itemsize <= 2:
        tensor = tensor.view(torch.uint8 if tensor.itemsize == 1 else torch.int16)
    return tensor.contiguous()


def _tensor_bytes(tensor: Any) -> Any:
    """The memory of a contiguous tensor."""
    # Not `reshape`: a tensor of one element counts as contiguous at any stride, which `view` then refuses.
    return tensor.as_strided((tensor.numel(),), (1,)).view(sys.modules["torch"].uint8)
