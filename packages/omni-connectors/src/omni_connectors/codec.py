"""Payloads to bytes and back, without pickle.

The layout is a header, a msgpack skeleton in which each array stands as its dtype and shape, then the
arrays' bytes in the skeleton's order. Keeping those bytes out of the skeleton lets a transport copy each
array once on either side.
"""

import functools
import io
import math
import struct
import sys
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
from msgspec.msgpack import Ext

from omni_connectors.errors import PayloadError

_MAGIC = b"OMN1"
_HEADER = struct.Struct("<4sQ")  # magic, the skeleton's length
_ARRAY, _SCALAR, _TENSOR = 77, 78, 79  # msgpack extension codes
_PLAIN_KINDS = "biufcmMSU"  # the NumPy dtypes that hold no pointers and that `dtype.str` describes in full
_ARRAY_TYPES = (np.ndarray, np.memmap)  # other subclasses, such as masked arrays, would lose what they add
_BYTE = np.dtype(np.uint8)
_pack = msgspec.msgpack.Encoder().encode
_unpack_layout = msgspec.msgpack.Decoder(tuple[str, tuple[int, ...]]).decode


def encode(data: Any) -> list[memoryview]:
    """Flat byte views that join into the payload. They may alias `data`, so copy them before it changes."""
    arrays: list[memoryview] = []

    def set_aside(value: Any) -> Ext:
        if type(value) in _ARRAY_TYPES or isinstance(value, np.generic):
            array = np.asarray(value)
            layout = _describe_array(
                _ARRAY if type(value) in _ARRAY_TYPES else _SCALAR, array.dtype, array.shape
            )
            arrays.append(_array_bytes(array))
            return layout
        # A process that has not imported torch holds no tensors.
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            arrays.append(_tensor_bytes(_dense_on_host(value)))
            return Ext(_TENSOR, _pack((str(value.dtype).removeprefix("torch."), tuple(value.shape))))
        raise TypeError(f"{type(value).__name__} is not plain data, a struct, an array or a tensor")

    try:
        skeleton = msgspec.msgpack.encode(data, enc_hook=set_aside)
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError) as error:
        raise PayloadError(f"Cannot send this payload: {error}") from error
    return [memoryview(_HEADER.pack(_MAGIC, len(skeleton))), memoryview(skeleton), *arrays]


def decode(fill: Callable[[memoryview], object], size: int) -> Any:
    """Rebuild a payload of `size` bytes. `fill` writes the next bytes into the whole of the view it gets."""
    left = size

    def claim(count: int) -> int:
        # Called before each allocation, so that a damaged length cannot exhaust memory.
        nonlocal left
        if not 0 <= count <= left:
            raise ValueError(f"it declares {count} more bytes where {left} are left")
        left -= count
        return count

    def read(count: int) -> bytearray:
        content = bytearray(claim(count))
        fill(memoryview(content))
        return content

    def restore(code: int, layout: memoryview) -> Any:
        if code == _TENSOR:
            name, shape = _unpack_layout(layout)
            torch = _import_torch()
            tensor_dtype = vars(torch).get(name)
            if not isinstance(tensor_dtype, torch.dtype):
                raise ValueError(f"torch {torch.__version__} has no dtype {name!r}")
            claim(math.prod(shape) * tensor_dtype.itemsize)
            tensor = torch.empty(shape, dtype=tensor_dtype, device="cpu")
            fill(_tensor_bytes(tensor))
            return tensor
        dtype, shape, count = _parse_array(code, bytes(layout))
        claim(count)
        array = np.empty(shape, dtype)
        fill(_array_bytes(array))
        return array[()] if code == _SCALAR else array

    try:
        magic, length = _HEADER.unpack(read(_HEADER.size))
        if magic != _MAGIC:
            raise ValueError("it does not start with a connector's header")
        data = msgspec.msgpack.decode(read(length), ext_hook=restore)
        if left:
            raise ValueError(f"{left} bytes follow its end")
    except PayloadError:
        raise
    except (ValueError, TypeError, OverflowError, SyntaxError, RuntimeError, msgspec.DecodeError) as error:
        raise PayloadError(f"The payload is truncated or was not written by a connector: {error}") from error
    return data


def decode_bytes(content: bytes) -> Any:
    return decode(io.BytesIO(content).readinto, len(content))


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


def _array_bytes(array: np.ndarray[Any, Any]) -> memoryview:
    """The array's own memory if it is C-contiguous, else a copy in that order."""
    return np.frombuffer(array.ravel(), _BYTE).data


def _dense_on_host(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
        raise TypeError("sparse, nested, quantized and meta tensors are not supported; send a dense one")
    tensor = tensor.detach().resolve_conj().resolve_neg()
    # torch has no copy kernel for some of its one- and two-byte dtypes.
    if tensor.itemsize <= 2:
        tensor = tensor.view(torch.uint8 if tensor.itemsize == 1 else torch.int16)
    return tensor.contiguous().cpu()


def _tensor_bytes(tensor: Any) -> memoryview:
    """The memory of a contiguous CPU tensor."""
    # Not `reshape`: a tensor of one element counts as contiguous at any stride, which `view` then refuses.
    return tensor.as_strided((tensor.numel(),), (1,)).view(sys.modules["torch"].uint8).numpy().data


def _import_torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise PayloadError("The payload holds a torch tensor: install torch, or send NumPy arrays") from error
    return torch
