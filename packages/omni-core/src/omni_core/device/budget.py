"""Divides one device's memory between the stages on it."""

from collections.abc import Mapping

import msgspec

from omni_core.deployment import Deployment
from omni_core.errors import ConfigError, TooLittleMemoryError

__all__ = ["MemoryBudget", "MemoryDemand"]

BLOCK_SIZE = 16
"""Tokens in a block of a KV cache."""
SPARE_BYTES = 48 << 30
CRAMPED_BYTES = 6 << 30, 16 << 30
"""A small GPU is cramped if the weights leave less than their own size, kept within these."""
CRAMPED_BATCH = 24
"""The default `max_num_seqs` there: more would take the memory of the KV cache that they need."""
SHORTEST_CONTEXT = 256
"""A default context is never shrunk below this."""


class MemoryDemand(msgspec.Struct, kw_only=True):
    """The memory that a stage needs on its device, in bytes."""

    weights: int = 0
    working: int = 0
    """Peak activations and the graph pool."""
    slots: int = 0
    """Per-request state other than the KV cache."""
    block_bytes: int = 0
    """One KV block over all layers; 0 for a stage without a KV cache."""
    max_model_len: int = 0
    max_num_seqs: int = 0
    may_shrink: bool = True
    """Whether `max_model_len` may be lowered to fit, which it may not if the user chose it."""
    cache_bytes: int | None = None
    """A KV cache size that the user chose."""
    usual_tokens: int | None = None
    """See `StageSpec.usual_tokens`."""

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // BLOCK_SIZE)

    def holding(self, blocks: int) -> int:
        """The stage's total bytes with a KV cache of this many blocks."""
        return self.weights + self.working + self.slots + blocks * self.block_bytes

    @property
    def batch_blocks(self) -> int:
        """The KV blocks for a full batch, and for no less than one longest request."""
        longest = self.blocks_for(self.max_model_len)
        usual = min(self.blocks_for(self.usual_tokens or self.max_model_len), longest)
        return max(usual * self.max_num_seqs, longest)

    @property
    def least_blocks(self) -> int:
        """The KV blocks for one request at the shortest context allowed."""
        shortest = min(self.max_model_len, SHORTEST_CONTEXT) if self.may_shrink else self.max_model_len
        return self.blocks_for(shortest)


class MemoryBudget(msgspec.Struct):
    blocks: int = 0
    max_model_len: int = 0


def gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"


class Room(msgspec.Struct, frozen=True):
    """What a GPU offers a stage. It sets the stage's defaults before the memory is divided."""

    usable: int = 0
    """The bytes for all stages on it. 0 on a CPU, and for a GPU of unknown size."""
    is_claimed: bool = False
    """Whether stages' own settings, or replicas, divide it."""
    earlier_weights: int = 0
    """The bytes of weights that the worker's earlier stages have put on it."""

    @classmethod
    def of(cls, deployment: Deployment, free: int, total: int) -> "Room":
        is_claimed = any(
            stage.num_replicas > max(1, len(set(stage.replica_devices)))
            or stage.gpu_memory_utilization
            or stage.kv_cache_memory_bytes
            for stage in (deployment.defaults, *deployment.stages.values())
        )
        return cls(int(min(free, total * (deployment.gpu_memory_utilization or 1))), is_claimed)

    @property
    def is_small(self) -> bool:
        return 0 < self.usable < SPARE_BYTES

    @property
    def has_spare(self) -> bool:
        """Whether it is so large that a small model may take more memory by default."""
        return self.usable >= SPARE_BYTES and not self.is_claimed

    def is_cramped(self, own_weights: int = 0) -> bool:
        weights = self.earlier_weights + own_weights
        least, most = CRAMPED_BYTES
        return self.is_small and self.usable - weights < min(max(least, weights), most)

    def after(self, need: MemoryDemand) -> "Room":
        """The room for the next stage."""
        return msgspec.structs.replace(self, earlier_weights=self.earlier_weights + need.weights)


def plan_memory(
    needs: Mapping[str, MemoryDemand],
    budget: int,
    contexts: int,
    setting: str,
    caps: Mapping[str, int] | None = None,
) -> dict[str, MemoryBudget]:
    """Give each stage what it cannot do without, then share the rest among the KV caches.

    `contexts` is what the workers' own device contexts take, and `setting` names the option that
    raises `budget`. `caps` bound the total bytes of stages that have a KV cache.
    """
    blocks = {name: _first_blocks(name, need) for name, need in needs.items()}
    spare = budget - contexts - sum(need.holding(blocks[name]) for name, need in needs.items())
    most = {
        name: (cap - needs[name].holding(0)) // needs[name].block_bytes
        for name, cap in (caps or {}).items()
        if needs[name].block_bytes
    }
    over = next((name for name in most if most[name] < blocks[name]), None)
    if spare < 0 or over:
        parts = "; ".join(
            f"{name}: weights {gib(need.weights)}, activations {gib(need.working)}, slots "
            f"{gib(need.slots)}, KV cache {gib(blocks[name] * need.block_bytes)}"
            for name, need in needs.items()
        )
        if over and caps:
            raise TooLittleMemoryError(
                f"Stage '{over}' needs {gib(needs[over].holding(blocks[over]))} but may use "
                f"{gib(caps[over])} ({parts}). Raise its gpu_memory_utilization, or lower max_num_seqs or "
                "max_model_len."
            )
        raise TooLittleMemoryError(
            f"The stages need {gib(budget - spare)} but may use {gib(budget)} ({parts}; contexts "
            f"{gib(contexts)}). Raise {setting}, or lower max_num_seqs or max_model_len."
        )
    elastic = {name: need for name, need in needs.items() if need.block_bytes and need.cache_bytes is None}
    # First up to one request of full length each, then up to a full batch of them.
    for whole_batch in (False, True):
        full = {
            name: need.batch_blocks if whole_batch else need.blocks_for(need.max_model_len)
            for name, need in elastic.items()
        }
        wanted = {name: min(count, most.get(name, count)) - blocks[name] for name, count in full.items()}
        total = sum(count * elastic[name].block_bytes for name, count in wanted.items())
        share = min(spare, total)
        for name, count in wanted.items():
            extra = count * share // max(total, 1)
            blocks[name] += extra
            spare -= extra * elastic[name].block_bytes
    return {
        n: MemoryBudget(blocks[n], min(d.max_model_len, blocks[n] * BLOCK_SIZE)) for n, d in needs.items()
    }


def _first_blocks(name: str, need: MemoryDemand) -> int:
    if not need.block_bytes:
        return 0
    if need.cache_bytes is None:
        return need.least_blocks
    if need.cache_bytes < need.least_blocks * need.block_bytes:
        raise ConfigError(
            f"kv_cache_memory_bytes={need.cache_bytes} cannot hold one request of "
            f"{need.least_blocks * BLOCK_SIZE} tokens in stage '{name}'. Raise it to "
            f"{need.least_blocks * need.block_bytes}, or lower max_model_len."
        )
    return need.cache_bytes // need.block_bytes
