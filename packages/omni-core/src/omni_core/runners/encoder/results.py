"""Where an encoder's results live: on the device within a number of bytes, and otherwise on the host."""

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from omni_core.cache import ByteCache
from omni_core.device.device import Device, Download

Values = np.ndarray | torch.Tensor


@dataclass
class Copies:
    """A step's output, on its way out of the buffer that the next step overwrites."""

    spans: Sequence[slice]
    on_device: list[torch.Tensor | None]
    on_host: Download | None
    """The whole output, if any piece is not `on_device`."""
    sums: Download
    """The sum of each row, which is finite only if the row is. It is the step's last copy."""

    def values(self) -> list[Values | None]:
        """Each piece's result, or None if that is not finite."""
        finite = np.isfinite(self.sums.tensor.numpy())
        return [
            None if not finite[span].all() else self._array(span) if tensor is None else tensor
            for span, tensor in zip(self.spans, self.on_device, strict=True)
        ]

    def _array(self, span: slice) -> np.ndarray:
        assert self.on_host
        rows = self.on_host.tensor[span]
        # A copy, so that a result does not keep pinned memory.
        dtype = torch.float32 if rows.is_floating_point() else rows.dtype
        return torch.empty(rows.shape, dtype=dtype).copy_(rows).numpy()


class Results:
    """Copies results out of a step, and caches them. The cache may take half of `device_bytes`."""

    def __init__(self, device: Device, device_bytes: int, cache_bytes: int) -> None:
        self._device, self.device_bytes = device, device_bytes
        self.held = 0
        """The bytes of all results on the device that anything still refers to."""
        self._on_device, self._on_host = (
            ByteCache(min(cache_bytes, device_bytes // 2)),
            ByteCache(cache_bytes),
        )

    def copy_out(self, output: torch.Tensor, spans: Sequence[slice], may_stay: Sequence[bool]) -> Copies:
        """Enqueue the copies of each piece's rows of `output`. Those that `may_stay` go to the device."""
        kept = [
            self._kept(output[span]) if stays else None for span, stays in zip(spans, may_stay, strict=True)
        ]
        on_host = self._device.download(output) if any(tensor is None for tensor in kept) else None
        sums = output.unsqueeze(-1).flatten(1).sum(1, dtype=torch.float32)
        return Copies(spans, kept, on_host, self._device.download(sums))

    def get(self, key: Hashable, may_stay: bool) -> Values | None:
        found = self._on_device.get(key) if may_stay else None
        return self._on_host.get(key) if found is None else found

    def put(self, key: Hashable, values: Values) -> None:
        (self._on_host if isinstance(values, np.ndarray) else self._on_device).put(key, values)

    def clear(self) -> None:
        self._on_device.clear()
        self._on_host.clear()

    def _kept(self, rows: torch.Tensor) -> torch.Tensor | None:
        if self.held + rows.nbytes > self.device_bytes:
            return None
        try:
            copy = rows.clone()
        except torch.OutOfMemoryError:
            return None
        self.held += copy.nbytes
        weakref.finalize(copy, self._release, copy.nbytes)
        return copy

    def _release(self, size: int) -> None:
        self.held -= size
