"""`Pages` on a GPU: a pool of PyTorch's allocator, whose segments come from CUDA's virtual memory calls.

Not `torch_memory_saver`, which ends the process if a wake finds too little memory.
"""

import ctypes
from typing import Any

import torch
from cuda.bindings import driver  # type: ignore[import-untyped]

from omni_core.device.pages import POISON

_Allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)


class CudaPages:
    def __init__(self, device: torch.device) -> None:
        index = torch.cuda.current_device() if device.index is None else device.index
        self._device = torch.device("cuda", index)
        self._segments: dict[int, int] = {}
        """Segment sizes by address. PyTorch asks only for multiples of 2 MiB, the driver's unit too."""
        self._mapped: set[int] = set()
        self._host: Any = None
        """Pinned memory for the contents. It is kept between sleeps, since pinning is slow."""
        self._is_awake, self._is_saved = True, False
        self._callback = _Allocate(self._allocate)
        self._properties, self._access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        with torch.cuda.device(self._device):
            for location in (self._properties.location, self._access.location):
                location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
                location.id = self._device.index
            address = ctypes.cast(self._callback, ctypes.c_void_p).value
            self._allocator = torch._C._cuda_customAllocator(address, 0)  # type: ignore[arg-type]
            self.pool = torch.cuda.MemPool(self._allocator)
        # A pool frees its segments only when it dies, which for this one would be after Python has.
        # So it lasts as long as the process, and needs no function to free them.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        assert not self._host, "the host's copy has room only for what was there at the first sleep"
        with torch.cuda.use_mem_pool(self.pool, self._device):
            return torch.empty(shape, dtype=dtype, device=self._device)

    def release(self, keep: bool) -> int:
        torch.cuda.synchronize(self._device)
        if keep and self._is_awake and self._segments:
            self._host = self._host or _call(driver.cuMemHostAlloc, sum(self._segments.values()), 0)
            for address, size, host in self._places():
                _call(driver.cuMemcpyDtoH, host, address, size)
            self._is_saved = True
        elif not keep and self._host:
            self._is_saved, host, self._host = False, self._host, None
            _call(driver.cuMemFreeHost, host)
        self._is_awake = False
        return self._unmap()

    def restore(self) -> None:
        if self._is_awake:
            return
        try:
            for address in self._segments.keys() - self._mapped:
                self._map(address, self._segments[address])
        except torch.OutOfMemoryError:
            self._unmap()  # Half of it serves nobody, and whoever holds the rest may need it to finish.
            raise
        for address, size, host in self._places():
            if self._is_saved:
                _call(driver.cuMemcpyHtoD, address, host, size)
            else:
                _call(driver.cuMemsetD8, address, POISON, size)
        torch.cuda.synchronize(self._device)
        self._is_awake, self._is_saved = True, False

    def _places(self) -> list[tuple[int, int, int]]:
        """Each segment's address, its size, and its address in `_host`."""
        places, host = [], int(self._host or 0)
        for address, size in self._segments.items():
            places.append((address, size, host))
            host += size
        return places

    def _allocate(self, size: int, device: int, stream: int) -> int | None:
        address = int(_call(driver.cuMemAddressReserve, size, 0, 0, 0))
        try:
            self._map(address, size)
        except torch.OutOfMemoryError:
            _call(driver.cuMemAddressFree, address, size)
            return None  # PyTorch empties its cache and tries again, then raises.
        self._segments[address] = size
        return address

    def _map(self, address: int, size: int) -> None:
        handle = _call(driver.cuMemCreate, size, self._properties, 0)
        try:
            _call(driver.cuMemMap, address, size, 0, handle, 0)
        finally:
            _call(driver.cuMemRelease, handle)  # The memory now lasts until it is unmapped.
        try:
            _call(driver.cuMemSetAccess, address, size, [self._access], 1)
        except torch.OutOfMemoryError:
            _call(driver.cuMemUnmap, address, size)
            raise
        self._mapped.add(address)

    def _unmap(self) -> int:
        freed = 0
        for address in list(self._mapped):
            _call(driver.cuMemUnmap, address, self._segments[address])
            self._mapped.remove(address)
            freed += self._segments[address]
        return freed


def _call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        where = "The host" if function is driver.cuMemHostAlloc else "The GPU"
        raise torch.OutOfMemoryError(f"{where} has too little free memory. Free some, and try again.")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function.__name__} failed with {status.name}.")
    return results[0] if results else None
