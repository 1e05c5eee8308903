"""GPU memory: the sender's pool of it, and where a receiver puts what arrives."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import msgspec

from omni_connectors.channel.allocator import Allocator, Count
from omni_connectors.codec import Bytes, import_torch
from omni_connectors.errors import BufferFullError

NewBuffer = Callable[[int, Any], tuple[Any, bytes]]
"""From a size and a device to a flat tensor of bytes, and what the transport's receivers need to find it."""

_FIRST_BYTES = 2**23


class CudaAddress(msgspec.Struct, frozen=True):
    """Where a payload's CUDA tensors wait."""

    gpu: str
    buffer: bytes  # in the transport's own terms
    capacity: Count
    offset: Count
    size: Count


def plain_buffer(size: int, device: Any) -> tuple[Any, bytes]:
    return empty(size, device), b""


def empty(size: int, device: Any) -> Any:
    """Bytes on a GPU that any stream may write at once."""
    torch = import_torch()
    try:
        with torch.inference_mode(False):  # it may outlive the caller's mode
            tensor = torch.empty(size, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError as error:
        raise BufferFullError(f"{device} has no room for {size} bytes: free some of its memory") from error
    finish(tensor)  # the stream may still be using this memory for the tensor that had it before
    return tensor


def finish(tensor: Any) -> None:
    """Wait for the work that this thread has queued on the tensor's GPU."""
    if tensor is not None and tensor.is_cuda:
        import_torch().cuda.current_stream(tensor.device).synchronize()


def home() -> Any:
    """The device on which CUDA tensors arrive: this thread's current GPU, else the CPU."""
    torch = import_torch()
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def from_host(content: Bytes) -> Any:
    return import_torch().from_numpy(content).to(home())


def to_host(tensor: Any) -> Bytes:
    """Copy finished bytes, without waiting for the program's other work on the GPU."""
    torch = import_torch()
    with torch.cuda.stream(torch.cuda.Stream(tensor.device)):
        return tensor.cpu().numpy()


@functools.cache
def identify(index: int) -> str:
    """A GPU's name in every process, however each numbers them."""
    return str(import_torch().cuda.get_device_properties(index).uuid)


class Pool:
    """One buffer that grows by being replaced. The payloads in an earlier one keep that alive."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lock = threading.Lock()
        self._allocator = Allocator(capacity)
        self._buffers: dict[Any, tuple[Any, bytes]] = {}  # by device

    @property
    def used(self) -> int:
        return self._allocator.used

    def write(self, parts: list[Any], size: int, new_buffer: NewBuffer) -> tuple[Any, CudaAddress]:
        """A finished copy of `parts`, and where it is."""
        device = parts[0].device
        with self._lock:
            offset = self._allocator.allocate(max(size, 1))
        if offset is None:
            raise BufferFullError(
                f"The pool has no room for {size} bytes of CUDA tensors: {self.used} of its {self._capacity} "
                "bytes are held by unfetched payloads. Raise pool_bytes, or fetch sooner."
            )
        try:
            buffer, name = self._buffers.get(device, (None, b""))
            if buffer is None or len(buffer) < offset + size:
                wanted = max(_FIRST_BYTES, 1 << (offset + size - 1).bit_length())
                buffer, name = self._buffers[device] = new_buffer(min(wanted, self._capacity), device)
            position = offset
            for part in parts:
                buffer[position : position + len(part)] = part
                position += len(part)
            finish(buffer)
            address = CudaAddress(identify(device.index), name, len(buffer), offset, size)
            return buffer[offset:position], address
        except BaseException:
            self.free(offset)
            raise

    def free(self, offset: int) -> None:
        with self._lock:
            self._allocator.free(offset)
