"""An autoregressive stage's adapters: all of them on the host, and `max_loras` in slots on the device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from omni_core.adapters import Adapter, AdapterFit, AdapterUse
from omni_core.deployment import StageOptions
from omni_core.device.device import Device
from omni_core.device.precision import with_range
from omni_core.kernels.lora.low_rank import ActiveAdapters, LowRank, RowAdapters
from omni_core.lora import peft
from omni_core.lora.fitting import Fitter, lay_out
from omni_core.lora.targets import find_targets
from omni_core.lora.turns import Turns
from omni_core.stage import Job

SMALLEST_RANK = 16
"""The fewest inputs of a product on tensor cores."""


class _HostAdapter(NamedTuple):
    runs: list[tuple[int, torch.Tensor]]
    has_experts: bool


class LoraManager:
    """The runner's `AdapterManager`."""

    def __init__(self, device: Device, options: StageOptions) -> None:
        self.turns = Turns(options.max_loras)
        self._device, self._options = device, options
        self._adapters: dict[int, _HostAdapter] = {}
        self._filled: dict[int, int] = {}
        """The adapter that each slot's memory holds."""
        self._active = ActiveAdapters()

    def attach(self, model: nn.Module, max_rows: int) -> bool:
        """Allocate the slots, and give the model's layers their views of them. Returns whether it has any."""
        options, memory = self._options, self._device.memory
        rank = max(SMALLEST_RANK, 1 << (options.max_lora_rank - 1).bit_length())
        targets = find_targets(model, memory.models, rank, options.lora_target_modules)
        self._fitter = Fitter(targets, [part for _, part in memory.models], options.max_lora_rank)
        shape = options.max_loras, sum(target.size for target in targets)
        # Like the KV cache, a sleep drops them, and they are filled again as they are needed.
        self._slots = memory.zeros("kv_cache", shape, with_range(self._device.dtype))
        self._rows = memory.zeros("state", (3 * _padded(max_rows),), torch.int32)
        for target in targets:
            down, up = target.views(self._slots[:, target.offset :])
            widths = tuple(target.matrix.widths.values())
            setattr(target.module, target.attribute, LowRank(down, up, widths, self._active))
        return bool(targets)

    def load(self, adapter: Adapter) -> AdapterFit:
        fit, pieces = self._fitter.fit(peft.read(adapter.files))
        runs = lay_out(pieces, self._slots.dtype, pinned=self._device.is_gpu) if pieces else []
        self._adapters[adapter.key] = _HostAdapter(runs, any(one.target.matrix.experts for one in pieces))
        return fit

    def drop(self, key: int) -> None:
        self._adapters.pop(key, None)
        self.turns.forget(key)

    def key_of(self, job: Job) -> int | None:
        """The adapter that needs a slot for this job's steps. None if it changes nothing in this stage."""
        return job.lora.key if job.lora and job.lora.scale and self._adapters[job.lora.key].runs else None

    def forget_slots(self) -> None:
        self._filled.clear()

    def upload(self, uses: Sequence[AdapterUse | None], counts: np.ndarray | int, size: int) -> None:
        """Set the adapters of a graph's `size` rows, `counts` for each of `uses`, and fill their slots."""
        slots = {key: self._fill(key) for key in {use.key for use in uses if use}}
        own = np.array([slots[use.key] if use else (-1, -1) for use in uses], np.int32).reshape(-1, 2)
        scales = np.array([use.scale if use else 0 for use in uses], np.float32)
        rows = np.column_stack([own, scales.view(np.int32)]).repeat(counts, 0)
        host = np.full((3, _padded(size)), [[-1], [-1], [0]], np.int32)
        host[:, : len(rows)] = rows.T
        self._device.upload(host.ravel(), self._rows[: host.size])

    @contextmanager
    def applied(self, size: int) -> Iterator[None]:
        """A context in which the model's products apply the adapters of the last `upload`."""
        slots, expert_slots, scales = self._rows[: 3 * _padded(size)].view(3, -1)[:, :size]
        self._active.rows = RowAdapters(slots, expert_slots, scales.view(torch.float32))
        try:
            yield
        finally:
            self._active.rows = None

    def _fill(self, key: int) -> tuple[int, int]:
        """The copies follow the steps in flight on the stage's stream, so those still read what was there."""
        slot, (runs, has_experts) = self.turns.slots[key], self._adapters[key]
        if self._filled.get(slot) != key:
            # After a sleep all slots hold anything, and a product multiplies the others' by zero.
            (self._slots[slot] if self._filled else self._slots).zero_()
            for offset, run in runs:
                self._slots[slot, offset : offset + len(run)].copy_(run, non_blocking=True)
            self._filled[slot] = key
        return slot, slot if has_experts else -1


def _padded(rows: int) -> int:
    """Triton would compile a kernel again for each alignment of its tensors."""
    return -(-rows // 4) * 4
