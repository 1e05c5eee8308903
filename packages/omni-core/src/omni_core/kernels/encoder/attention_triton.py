import math

import torch
import triton
import triton.language as tl

from omni_core.kernels.encoder.attention import TILE
from omni_core.kernels.tiling_triton import Tiling, on_tensor_cores


@triton.jit
def _attend_within(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    scale: float,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    REST: tl.constexpr,
    PARTS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One head of one of a tile's `PARTS`. A head is cut into `DIMS` and `REST`, since padding 72 to a power
    of two would nearly double the work."""
    tile, skipped = tiles + 4 * (tl.program_id(0) // PARTS), tl.program_id(0) % PARTS * QUERIES
    first, count = tl.load(tile) + skipped, tl.load(tile + 1).to(tl.int32) - skipped
    if count > 0:
        head, length = tl.program_id(1) * SIZE, tl.load(tile + 3).to(tl.int32)
        keys, values = k + tl.load(tile + 2) * STRIDE + head, v + tl.load(tile + 2) * STRIDE + head
        m, d = tl.arange(0, QUERIES)[:, None], tl.arange(0, DIMS)[None, :]
        queries, results = q + (first + m) * STRIDE + head, out + (first + m) * (HEADS * SIZE) + head
        query = tl.load(queries + d, (m < count) & (d < SIZE), 0.0)
        mixed = tl.zeros([QUERIES, DIMS], tl.float32)
        if REST:
            e = DIMS + tl.arange(0, REST)[None, :]
            query_rest = tl.load(queries + e, (m < count) & (e < SIZE), 0.0)
            mixed_rest = tl.zeros([QUERIES, REST], tl.float32)
        best = tl.full([QUERIES], -1e30, tl.float32)
        total = tl.zeros([QUERIES], tl.float32)
        whole = length // KEYS * KEYS
        for is_tail in tl.static_range(2):  # Only the last keys need a mask.
            for start in range(whole if is_tail else 0, length if is_tail else whole, KEYS):
                n = start + tl.arange(0, KEYS)
                cells, held = n[:, None] * STRIDE, (n[:, None] < length) | (is_tail == 0)
                key = tl.load(keys + cells + d, held & ((d < SIZE) | (DIMS <= SIZE)), 0.0)
                scores = tl.dot(query, tl.trans(key), input_precision="ieee")
                if REST:
                    key_rest = tl.load(keys + cells + e, held & (e < SIZE), 0.0)
                    scores = tl.dot(query_rest, tl.trans(key_rest), scores, input_precision="ieee")
                if is_tail:
                    scores = tl.where(n[None, :] < length, scores, float("-inf"))
                new_best = tl.maximum(best, tl.max(scores, 1) * scale)
                weights, fade = tl.exp2(scores * scale - new_best[:, None]), tl.exp2(best - new_best)
                total, best = total * fade + tl.sum(weights, 1), new_best
                value = tl.load(values + cells + d, held & ((d < SIZE) | (DIMS <= SIZE)), 0.0)
                rounded = weights.to(value.dtype)
                mixed = tl.dot(rounded, value, mixed * fade[:, None], input_precision="ieee")
                if REST:
                    value_rest = tl.load(values + cells + e, held & (e < SIZE), 0.0)
                    mixed_rest = tl.dot(
                        rounded, value_rest, mixed_rest * fade[:, None], input_precision="ieee"
                    )
        tl.store(results + d, mixed / total[:, None], (m < count) & (d < SIZE))
        if REST:
            tl.store(results + e, mixed_rest / total[:, None], (m < count) & (e < SIZE))


def _tiling(q: torch.Tensor) -> Tiling:
    """A program's queries, and its keys at a time."""
    if not on_tensor_cores(q):
        return Tiling(32, 32, 0, stages=1)
    return Tiling(128 if len(q) >= 2048 else 64, 64, 0, stages=3)


def attend_within(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, tiles: torch.Tensor) -> torch.Tensor:
    (_, heads, size), out, tiling = q.shape, q.new_empty(q.shape), _tiling(q)
    dims = max(16, 1 << size.bit_length() - 1)
    rest = max(16, triton.next_power_of_2(size - dims)) if size > dims else 0
    _attend_within[len(tiles) * (TILE // tiling.m), heads](
        *(q, k, v, out, tiles, size**-0.5 * math.log2(math.e)),
        *(q.stride(0), heads, size, dims, rest, TILE // tiling.m, tiling.m, tiling.n),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out


@triton.jit
def _rotate_on_grid(
    qkv: tl.tensor,
    out: tl.tensor,
    places: tl.tensor,
    frequencies: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    """All heads of a token, be they queries, keys or values."""
    token, head, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[:, None], tl.arange(0, HALF)[None, :]
    place = tl.load(places + 2 * token + i // (SIZE // 4), i < SIZE // 2, 0.0)
    angles = place * tl.load(frequencies + i % (SIZE // 4))
    cos, sin = tl.cos(angles), tl.sin(angles)
    cells, inside = (token * 3 * HEADS + head) * SIZE + i, (head < 3 * HEADS) & (i < SIZE // 2)
    low = tl.load(qkv + cells, inside, 0.0).to(tl.float32)
    high = tl.load(qkv + cells + SIZE // 2, inside, 0.0).to(tl.float32)
    is_value = head >= 2 * HEADS
    tl.store(out + cells, tl.where(is_value, low, low * cos - high * sin), inside)
    tl.store(out + cells + SIZE // 2, tl.where(is_value, high, high * cos + low * sin), inside)


def rotate_on_grid(
    qkv: torch.Tensor, places: torch.Tensor, frequencies: torch.Tensor, out: torch.Tensor
) -> None:
    tokens, _, heads, size = qkv.shape
    blocks = triton.next_power_of_2(3 * heads), triton.next_power_of_2(size // 2)
    _rotate_on_grid[(tokens,)](qkv, out, places, frequencies, heads, size, *blocks)
