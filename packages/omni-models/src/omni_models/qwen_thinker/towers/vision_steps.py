"""Cuts videos into steps of their grid, and packs those and images into a step of the vision tower."""

import hashlib
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from omni_core.device.device import Device, bucket_for, buckets
from omni_core.device.precision import with_range
from omni_core.kernels.encoder.attention import TILE, cut_tiles
from omni_core.runners.encoder.model import Network, Piece
from omni_models.qwen_thinker.config import VisionConfig
from omni_models.qwen_thinker.messages import Pixels
from omni_models.qwen_thinker.towers.vision import Buffers, Patches, VisionTower

GPU_ROWS, CPU_ROWS = 1024, 256
"""The rows in a step. A larger image passes the tower a layer at a time, in runs of this many."""
FEWEST_ROWS = 32
"""The smallest step with a graph. A smaller one would be no faster."""


class _Layout(NamedTuple):
    """Packed images as the tower sees them. The first three are those of `Patches`."""

    rows: np.ndarray
    places: np.ndarray
    grids: np.ndarray
    images: np.ndarray
    windows: np.ndarray
    """How many patches each image has, and each window."""


class VisionSteps(Network):
    """Sizes and shapes count the prompt's rows. A piece's data are the frames of one step of its grid."""

    def __init__(self, tower: VisionTower, device: Device, largest_rows: int) -> None:
        """Memory is set aside for an image of `largest_rows`. A larger one takes what is free."""
        self._tower, self._device, self._config = tower, device, tower.config
        self._dtype, self._merged = with_range(device.dtype), tower.config.spatial_merge_size**2
        self.limit = GPU_ROWS if device.is_gpu else CPU_ROWS
        self._sizes = [size for size in buckets(self.limit) if size >= min(FEWEST_ROWS, self.limit)]
        self._transient = partial(torch.empty, device=device.torch)
        # A sleep may drop these: every step fills them anew.
        lasting = partial(device.memory.empty, "kv_cache")
        self._step = self._buffers(self.limit, lasting)
        self._large = self._buffers(largest_rows if largest_rows > self.limit else 0, lasting)
        self._indices = lasting((sum(self._index_counts(self.limit)),), dtype=torch.int64)
        self._places = lasting((4 * self._merged * self.limit,), dtype=torch.float32)

    def pieces(self, item: Pixels) -> Iterator[Piece]:
        depth, (height, width) = self._config.temporal_patch_size, item.frames.shape[1:3]
        for start in range(0, len(item.frames), depth):
            digest = hashlib.sha256(b"pixels %d " % start + item.digest).digest()
            yield Piece(
                self, height * width // self._config.row_side**2, digest, item.frames[start : start + depth]
            )

    def shapes(self) -> list[int]:
        return self._sizes[::-1]

    def shape_for(self, pieces: Sequence[Piece], padded: bool) -> int:
        return bucket_for(sum(piece.size for piece in pieces), self._sizes if padded else [])

    def upload(self, pieces: Sequence[Piece], shape: int) -> None:
        for piece, span in zip(pieces, _spans(pieces), strict=True):
            cut_patches(self._config, self._device.upload(piece.data), self._step.pixels[span])
        indices, places = self._describe(self._lay_out(pieces), 0, shape)
        self._device.upload(indices, self._indices[: len(indices)])
        self._device.upload(places, self._places[: len(places)])

    def compute(self, shape: int) -> None:
        for _ in self._tower.encode([self._run(self._indices, self._places, 0, shape)], self._step):
            pass

    def output(self, pieces: Sequence[Piece], shape: int) -> tuple[torch.Tensor, list[slice]]:
        return self._step.rows[:shape].flatten(1), _spans(pieces)

    def compute_large(self, piece: Piece) -> Generator[None, None, torch.Tensor]:
        fits = piece.size <= len(self._large.rows)
        buffers = self._large if fits else self._buffers(piece.size, self._transient)
        cut_patches(self._config, self._device.upload(piece.data), buffers.pixels[: piece.size])
        layout, runs = self._lay_out([piece]), []
        for start in range(0, piece.size, self.limit):
            count = min(self.limit, piece.size - start)
            indices, places = map(self._device.upload, self._describe(layout, start, count))
            runs.append(self._run(indices, places, start, count))
        yield from self._tower.encode(runs, buffers)
        return buffers.rows[: piece.size].flatten(1)

    def _buffers(self, rows: int, empty: Callable[..., torch.Tensor]) -> Buffers:
        config, patches = self._config, rows * self._merged
        area = config.temporal_patch_size * config.patch_size**2
        return Buffers(
            empty((rows, self._merged, 3, area), dtype=torch.uint8),
            empty((patches, config.hidden_size), dtype=self._dtype),
            empty((patches, 3, config.num_heads, config.head_dim), dtype=self._dtype),
            empty((rows, len(self._tower.mergers()), config.out_hidden_size), dtype=self._dtype),
        )

    def _lay_out(self, pieces: Sequence[Piece]) -> _Layout:
        merge, window = self._config.spatial_merge_size, self._tower.window_rows
        corners = np.indices((merge, merge)).reshape(2, -1).T
        parts = [
            _Layout(np.zeros(0, int), np.zeros((0, 2)), np.zeros((0, 2)), np.zeros(0, int), np.zeros(0, int))
        ]
        for piece, span in zip(pieces, _spans(pieces), strict=True):
            grid = np.array(piece.data.shape[1:3]) // self._config.row_side
            cells = np.indices(tuple(grid)).reshape(2, -1).T
            owners = (cells // window) @ [-(-grid[1] // window), 1] if window else np.zeros(piece.size, int)
            order = owners.argsort(kind="stable")
            places = (merge * cells[order, None] + corners).reshape(-1, 2)
            grids, windows = np.broadcast_to(merge * grid, places.shape), np.bincount(owners) * self._merged
            parts.append(_Layout(span.start + order, places, grids, np.array([len(places)]), windows))
        return _Layout(*map(np.concatenate, zip(*parts, strict=True)))

    def _index_counts(self, rows: int) -> list[int]:
        """The integers that describe a run: room for the tiles of images and of windows, then its rows. In
        this order tiles are always aligned, so their kernel is never compiled anew."""
        image_tiles = min(rows, rows * self._merged // TILE + self.max_pieces)
        return [4 * image_tiles, 4 * rows * bool(self._tower.window_rows), rows]

    def _describe(self, layout: _Layout, start: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """What `_run` reads for `count` rows from `start`, as integers and floats. Padding may follow."""
        rows, span = (
            layout.rows[start : start + count],
            slice(start * self._merged, (start + count) * self._merged),
        )
        indices = []
        for lengths, room in zip((layout.images, layout.windows), self._index_counts(count)[:2], strict=True):
            if room:
                tiles = cut_tiles(lengths.cumsum() - lengths, lengths, span).ravel()
                indices += [tiles, np.zeros(room - len(tiles), np.int64)]
        places = np.zeros((2, count * self._merged, 2), np.float32)
        places[:, : len(rows) * self._merged] = layout.places[span], layout.grids[span]
        return np.concatenate([*indices, rows, np.arange(len(rows), count)]), places.ravel()

    def _run(self, indices: torch.Tensor, places: torch.Tensor, start: int, count: int) -> Patches:
        counts, patches = self._index_counts(count), count * self._merged
        images, windows, rows = indices[: sum(counts)].split(counts)
        own, grids = places[: 4 * patches].view(2, patches, 2)
        span = slice(start * self._merged, start * self._merged + patches)
        return Patches(span, rows, own, grids, images.view(-1, 4), windows.view(counts[1] // 4, 4))


def cut_patches(config: VisionConfig, frames: torch.Tensor, out: torch.Tensor) -> None:
    """Copy uint8 `[frames, height, width, 3]` to `Buffers.pixels`. The last frame repeats to fill a patch."""
    depth, merge, side = config.temporal_patch_size, config.spatial_merge_size, config.patch_size
    height, width = (size // config.row_side for size in frames.shape[1:3])
    patches = out.view(height, width, merge, merge, 3, depth, side, side)
    for n in range(depth):
        frame = frames[min(n, len(frames) - 1)].view(height, merge, side, width, merge, side, 3)
        patches.select(5, n).copy_(frame.permute(0, 3, 1, 4, 6, 2, 5))


def _spans(pieces: Sequence[Piece]) -> list[slice]:
    ends = np.cumsum([0, *(piece.size for piece in pieces)]).tolist()
    return list(map(slice, ends, ends[1:]))
