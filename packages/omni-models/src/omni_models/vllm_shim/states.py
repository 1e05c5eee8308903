"""Hidden states for a talker, step by step.

vLLM's `extract_hidden_states` keeps them in a cache beside the keys and values, so they outlive a
prefix-cache hit. After each step a KV connector copies the new ones to the request's file, in which they
therefore lie before the step's token reaches the stage.
"""

import contextlib
from bisect import bisect_left
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)

from omni_core.errors import StageError
from omni_core.runners.autoregressive.sequence import Sequence
from omni_models.vllm_shim.versions import cache_group, resumed

ORDER = "omni_states"
"""The key of a request's `extra_args` that asks for states."""
LAYER = "cache_only_layers"


class StateFile:
    """The stage's side of a request's file: float32 `[len(rows), width]`, filled as the rows are computed."""

    def __init__(self, path: Path, rows: list[int], width: int) -> None:
        self._path, self._rows, self._width, self._taken = path, rows, width, 0
        self.order = {ORDER: {"path": str(path), "rows": rows}}
        path.write_bytes(b"")

    @classmethod
    def for_sequence(cls, sequence: Sequence, path: Path, width: int) -> Self | None:
        computed = range(sequence.prompt_rows + sequence.limit - 1)
        rows = [row for row in computed if row in sequence.handler.state_rows]
        return cls(path, rows, width) if rows else None

    def take(self, before: int) -> np.ndarray:
        """The states of the wanted rows before this one that were not taken yet."""
        start, self._taken = self._taken, bisect_left(self._rows, before)
        count = (self._taken - start) * self._width
        states = np.fromfile(self._path, np.float32, count, offset=start * self._width * 4)
        if len(states) < count:
            raise StageError(f"vLLM could not write hidden states to {self._path}. Is the disk full?")
        return states.reshape(-1, self._width)

    def close(self) -> None:
        self._path.unlink(missing_ok=True)


@dataclass
class _Order:
    path: str
    rows: list[int]
    blocks: list[int] = field(default_factory=list)
    copied: int = 0


@dataclass
class _Copies(KVConnectorMetadata):
    files: list[tuple[str, int, int]] = field(default_factory=list)
    """Path, first row in the file, and number of rows."""
    places: list[tuple[int, int]] = field(default_factory=list)
    """Block and offset of each row, over all files."""


class StateConnector(KVConnectorBase_V1, SupportsHMA):
    """vLLM makes one in its scheduler, which says what to copy, and one in each of its workers."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config=vllm_config, role=role, kv_cache_config=kv_cache_config)
        ((self._group, self._block_size),) = (
            (number, block_size)
            for number, (layers, block_size) in enumerate(map(cache_group, kv_cache_config.kv_cache_groups))
            if any(LAYER in name for name in layers)
        )
        self._orders: dict[str, _Order] = {}

    def build_connector_meta(self, scheduler_output: Any) -> _Copies:
        computed = {}
        for new in scheduler_output.scheduled_new_reqs:
            if asked := (new.sampling_params.extra_args or {}).get(ORDER):
                order = self._orders.setdefault(new.req_id, _Order(**asked))
                order.blocks = list(new.block_ids[self._group])
                computed[new.req_id] = new.num_computed_tokens
        old = scheduler_output.scheduled_cached_reqs
        for name, blocks, count in zip(old.req_ids, old.new_block_ids, old.num_computed_tokens, strict=True):
            if name in self._orders:
                if name in resumed(old):
                    self._orders[name].blocks.clear()
                self._orders[name].blocks += blocks[self._group] if blocks else []
                computed[name] = count
        copies = _Copies()
        for name, count in computed.items():
            order = self._orders[name]
            end = count + scheduler_output.num_scheduled_tokens[name]
            rows = order.rows[order.copied : bisect_left(order.rows, end)]
            if rows:
                copies.files.append((order.path, order.copied, len(rows)))
                copies.places += [(order.blocks[r // self._block_size], r % self._block_size) for r in rows]
            # A draft's row may be rejected, so it is copied again after the next step.
            drafts = len(scheduler_output.scheduled_spec_decode_tokens.get(name, ()))
            order.copied = max(order.copied, bisect_left(order.rows, end - drafts))
        return copies

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        self._orders.pop(request.request_id, None)
        return False, None

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        return self.request_finished(request, block_ids)

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        """The states' cache is `[blocks, 1, block size, width]`."""
        (self._cache,) = (cache for name, cache in kv_caches.items() if LAYER in name)

    def wait_for_save(self) -> None:
        if not self.has_connector_metadata() or get_tensor_model_parallel_rank():
            return
        copies = self._get_connector_metadata()
        if not copies.files:
            return
        blocks, offsets = torch.tensor(copies.places, device=self._cache.device).T
        states = self._cache[blocks, 0, offsets].float().cpu().split([count for *_, count in copies.files])
        for (path, first, _), rows in zip(copies.files, states, strict=True):
            # An aborted request's file is gone, and the stage fails one whose file is short.
            with contextlib.suppress(OSError), open(path, "r+b") as file:
                file.seek(first * rows[0].nbytes)
                file.write(rows.numpy().data)

    # It loads nothing, and saves nothing layer by layer.

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        return 0, False

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        pass

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        pass

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        pass
