"""Cuts clips into windows, and packs the windows of many requests into a step of the audio tower."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from omni_core.device.device import Device, bucket_for, buckets
from omni_core.device.precision import with_range
from omni_core.kernels.encoder.attention import TILE, cut_tiles
from omni_core.runners.encoder.model import Network, Piece
from omni_models.qwen_thinker.messages import Spectrogram
from omni_models.qwen_thinker.towers.audio import AudioTower

GPU_TOKENS, CPU_TOKENS = 1024, 256
"""The tower's tokens in a step, unless one window has more."""


class Window(NamedTuple):
    features: np.ndarray
    """Float32 `[mel bins, frames]`."""
    width: int
    """`AudioTower.width`."""
    tokens: int


class AudioSteps(Network):
    """Sizes and shapes count chunks. A window begins at a chunk, so padding follows its tokens."""

    def __init__(self, tower: AudioTower, device: Device) -> None:
        self._tower, self._device, self._dtype = tower, device, with_range(device.dtype)
        tokens, config = GPU_TOKENS if device.is_gpu else CPU_TOKENS, tower.config
        self.limit = max(tokens // tower.chunk_tokens, tower.window_chunks)
        self._sizes, self._chunk_tiles = buckets(self.limit), -(-tower.chunk_tokens // TILE)
        self._chunk_rows, zeros = tower.chunk_tokens // tower.tokens_per_row, device.memory.zeros
        self._features = zeros("state", (self.limit, config.num_mel_bins, tower.chunk_frames), torch.float32)
        # For each chunk, its tiles; then for each, its width.
        self._layout = zeros("state", (self.limit * (4 * self._chunk_tiles + 1),), torch.int64)
        self._rows = zeros("state", (self.limit * self._chunk_rows, config.output_dim), self._dtype)

    def pieces(self, clip: Spectrogram) -> Iterator[Piece]:
        """Each window goes by its own content, so a clip that has grown costs only its new windows."""
        tower, length = self._tower, self._tower.window_chunks * self._tower.chunk_frames
        for start in range(0, clip.frames, length):
            features = np.ascontiguousarray(clip.features[:, start : min(start + length, clip.frames)])
            frames = features.shape[1]
            window = Window(features, tower.width(frames, clip.features.shape[1]), tower.tokens(frames))
            if window.tokens >= tower.tokens_per_row:
                digest = hashlib.sha256(b"audio %d %d " % (frames, window.width))
                digest.update(features.data)
                yield Piece(self, -(-frames // tower.chunk_frames), digest.digest(), window)

    def shapes(self) -> list[int]:
        return self._sizes[::-1]

    def shape_for(self, pieces: Sequence[Piece], padded: bool) -> int:
        return bucket_for(sum(piece.size for piece in pieces), self._sizes if padded else [])

    def upload(self, pieces: Sequence[Piece], shape: int) -> None:
        starts, frames = _starts(pieces), self._tower.chunk_frames
        features = np.zeros((shape, *self._features.shape[1:]), np.float32)
        layout = np.zeros(shape * (4 * self._chunk_tiles + 1), np.int64)
        for start, piece in zip(starts.tolist(), pieces, strict=True):
            for n in range(piece.size):
                chunk = piece.data.features[:, n * frames : (n + 1) * frames]
                features[start + n, :, : chunk.shape[1]] = chunk
            layout[-shape:][start : start + piece.size] = piece.data.width
        tokens, chunk_tokens = (
            np.array([piece.data.tokens for piece in pieces], int),
            self._tower.chunk_tokens,
        )
        tiles = cut_tiles(starts * chunk_tokens, tokens, slice(0, shape * chunk_tokens))
        layout[: tiles.size] = tiles.ravel()
        self._device.upload(features, self._features[:shape])
        self._device.upload(layout, self._layout[: len(layout)])

    def compute(self, shape: int) -> None:
        count = 4 * self._chunk_tiles * shape
        tiles, widths = self._layout[:count].view(-1, 4), self._layout[count : count + shape]
        features = self._features[:shape].to(self._dtype)
        self._rows[: shape * self._chunk_rows] = self._tower(features, widths, tiles)

    def output(self, pieces: Sequence[Piece], shape: int) -> tuple[torch.Tensor, list[slice]]:
        spans = [
            slice(start, start + piece.data.tokens // self._tower.tokens_per_row)
            for start, piece in zip((_starts(pieces) * self._chunk_rows).tolist(), pieces, strict=True)
        ]
        return self._rows[: shape * self._chunk_rows], spans


def _starts(pieces: Sequence[Piece]) -> np.ndarray:
    """Each piece's first chunk."""
    return np.cumsum([0, *(piece.size for piece in pieces)])[:-1]
