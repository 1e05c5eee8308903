"""Attention in both directions within the segments of a packed batch, such as windows or images."""

from itertools import groupby

import numpy as np
import torch
from torch.nn import functional as F

from omni_core.kernels.dispatch import Kernel

TILE = 128
"""The most queries in a tile."""


def cut_tiles(starts: np.ndarray, lengths: np.ndarray, queries: slice) -> np.ndarray:
    """Int64 `[tiles, 4]` for those tokens of the segments that lie in `queries`. A tile has its first query,
    counted from `queries.start`, its number of queries, and its segment's start and length."""
    firsts, ends = np.maximum(starts, queries.start), np.minimum(starts + lengths, queries.stop)
    counts = -(-np.maximum(ends - firsts, 0) // TILE)
    owners = np.arange(len(starts)).repeat(counts)
    own = firsts[owners] + TILE * (np.arange(len(owners)) - (counts.cumsum() - counts)[owners])
    columns = own - queries.start, np.minimum(ends[owners] - own, TILE), starts[owners], lengths[owners]
    return np.stack(columns, 1).astype(np.int64)


@Kernel
def attend_within(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, tiles: torch.Tensor) -> torch.Tensor:
    """`q`, `k` and `v` are `[tokens, heads, head_dim]` with equal strides, and contiguous within a token.
    `tiles` are from `cut_tiles`, then zeros. Queries in no tile get no defined value."""
    out = q.new_zeros(q.shape)
    for (start, length), run in groupby(tiles.tolist(), key=lambda tile: tile[2:]):
        if length:
            own = list(run)
            queries, keys = slice(own[0][0], own[-1][0] + own[-1][1]), slice(start, start + length)
            query, key, value = (part.transpose(0, 1)[None] for part in (q[queries], k[keys], v[keys]))
            out[queries] = F.scaled_dot_product_attention(query, key, value)[0].transpose(0, 1)
    return out


@Kernel
def rotate_on_grid(
    qkv: torch.Tensor, places: torch.Tensor, frequencies: torch.Tensor, out: torch.Tensor
) -> None:
    """Copy contiguous `[tokens, 3, heads, head_dim]` to `out`, with queries and keys rotated: half of their
    pairs by a token's row, and half by its column. `places` is float32 `[tokens, 2]`, and `frequencies`
    float32 `[head_dim / 4]`."""
    angles = (places[:, :, None] * frequencies).flatten(1)[:, None, None]
    (low, high), cos, sin = qkv[:, :2].float().chunk(2, -1), angles.cos(), angles.sin()
    out[:, :2] = torch.cat([low * cos - high * sin, high * cos + low * sin], -1)
    out[:, 2] = qkv[:, 2]
