"""How the rows of a batch map onto per-request state on the device."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from omni_core.device.budget import BLOCK_SIZE

__all__ = ["Layout", "StreamBatch"]


class Gather(NamedTuple):
    tokens: torch.Tensor
    """`[tiles, count]`"""
    cache_rows: torch.Tensor
    """`[tiles, keys]`"""
    visible: torch.Tensor
    """`[tiles, 1, count, keys]`"""


@dataclass
class Layout:
    """A packed batch of tokens over a paged KV cache. Tensors are contiguous, and int64 unless stated.

    A tile is a run of one sequence's tokens: one token when decoding, a piece of a prompt otherwise.
    """

    positions: torch.Tensor
    """`[tokens]`"""
    cache_rows: torch.Tensor
    """`[tokens]`: where each token's key and value are written."""
    tiles: torch.Tensor
    """`[tiles, 4]`: first token, token count (0 for an unused tile), first position, row of `table`."""
    table: torch.Tensor
    """`[sequences, width]`: block `n` of a sequence is at column `n % width`, so a window can be a ring."""
    tile_tokens: int
    """The most tokens in a tile."""
    window: int = 0
    """How many positions a token sees, itself included; 0 for all."""
    rotary: torch.Tensor | None = None
    """Float32 `[tokens, 3]`: time, height and width, for a model that rotates by those, not `positions`."""
    single: bool = False
    """Whether token `n` is tile `n`, and no two are of one sequence."""

    @cached_property
    def gathers(self) -> list[Gather]:
        """For plain attention, worked out once for all layers: batches of tiles that are of one size and see
        about as many keys, since each is padded to the longest in its batch."""
        alike = defaultdict(list)
        for number, (_, count, start, _) in enumerate(self.tiles.tolist()):
            if count:
                alike[count, 0 if self.window else (start // 64).bit_length()].append(number)
        gathers = []
        for (count, _), numbers in alike.items():
            first, _, position, row = self.tiles[numbers].T.unsqueeze(-1)
            steps = torch.arange(count, device=first.device)
            last = position + count - 1
            oldest = (position - self.window + 1).clamp(min=0) if self.window else torch.zeros_like(last)
            keys = oldest + torch.arange(int((last - oldest).max()) + 1, device=first.device)
            age = (position + steps)[:, None, :, None] - keys[:, None, None, :]
            visible = (age >= 0) & (age < self.window) if self.window else age >= 0
            # Padding repeats the sequence's own last key: masking would not hide another's NaN.
            keys = keys.minimum(last)
            blocks = self.table[row, keys // BLOCK_SIZE % self.table.shape[1]]
            gathers.append(Gather(first + steps, blocks * BLOCK_SIZE + keys % BLOCK_SIZE, visible))
        return gathers


class StreamBatch(NamedTuple):
    """A batch of chunks, one for each request, padded to `frames`. Tensors are int64 `[batch]`."""

    slots: torch.Tensor
    offsets: torch.Tensor
    """Frames that came before. At 0, whatever the slot holds counts as silence."""
    lengths: torch.Tensor
    """Frames that are not padding."""
    frames: int
