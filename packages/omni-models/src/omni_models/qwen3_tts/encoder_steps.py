"""Steps of the two networks that encode a clip. Clips lie one after another in time, so a step's shape is its
length alone."""

from abc import abstractmethod
from collections.abc import Generator, Sequence

import numpy as np
import torch

from omni_core.device.device import Device, bucket_for
from omni_core.runners.encoder.model import Network, Piece
from omni_models.qwen3_tts.cloning import MAX_SECONDS, SAMPLE_RATE
from omni_models.qwen3_tts.mimi import Mimi
from omni_models.qwen3_tts.speaker import FFT, HOP, MARGIN, SpeakerEncoder

GRAPH_SECONDS = (3, 5, 8, 10, 12, 16, 21, 25, MAX_SECONDS)
"""The clip that just fits each graph. No step is larger than the longest clip's, which bounds the memory."""


class ClipSteps(Network):
    """Sizes and shapes count frames of `hop` samples. A clip's size includes the gap to its neighbours."""

    max_pieces = 4

    def __init__(self, device: Device, hop: int) -> None:
        self._device, self._hop = device, hop
        # Resampling may round a length up.
        self._sizes = [self._size(seconds * SAMPLE_RATE + 1) for seconds in GRAPH_SECONDS]
        self.limit = self._sizes[-1]
        self._samples = device.memory.zeros("state", (self.limit * hop,), torch.float32)
        self._spans = device.memory.zeros("state", (self.max_pieces, 2), torch.int64)

    @abstractmethod
    def _size(self, samples: int) -> int: ...

    @abstractmethod
    def _place(self, clip: np.ndarray, start: int, into: np.ndarray) -> tuple[int, int]:
        """Write a clip into the step's samples, from the frame `start` on. Gives its span."""

    def piece(self, clip: np.ndarray, digest: bytes) -> Piece:
        return Piece(self, self._size(len(clip)), digest, clip)

    def shapes(self) -> list[int]:
        return self._sizes[::-1]

    def shape_for(self, pieces: Sequence[Piece], padded: bool) -> int:
        return bucket_for(sum(piece.size for piece in pieces), self._sizes if padded else [])

    def upload(self, pieces: Sequence[Piece], shape: int) -> None:
        samples, spans = np.zeros(shape * self._hop, np.float32), np.zeros((self.max_pieces, 2), np.int64)
        spans[1:, 0] = 2 * self.limit  # A place without a clip is empty, and lies past the end.
        for row, (piece, start) in enumerate(zip(pieces, _starts(pieces), strict=True)):
            spans[row] = self._place(piece.data, start, samples)
        self._device.upload(samples, self._samples[: len(samples)])
        self._device.upload(spans, self._spans)

    def compute_large(self, piece: Piece) -> Generator[None, None, torch.Tensor]:
        """No clip is large. Such a piece is other work on the weights, and its data does it."""
        return piece.data()


class CodecSteps(ClipSteps):
    def __init__(self, codec: Mimi, device: Device) -> None:
        self._codec = codec
        super().__init__(device, codec.samples_per_frame)
        self._codes = device.memory.zeros("state", (self.limit, codec.codebooks), torch.int64)

    def _size(self, samples: int) -> int:
        return -(-samples // self._hop) + self._codec.gap

    def _place(self, clip: np.ndarray, start: int, into: np.ndarray) -> tuple[int, int]:
        into[start * self._hop :][: len(clip)] = clip
        return start, len(clip)

    def compute(self, shape: int) -> None:
        self._codes[:shape] = self._codec.packed(self._samples[: shape * self._hop], self._spans)

    def output(self, pieces: Sequence[Piece], shape: int) -> tuple[torch.Tensor, list[slice]]:
        pairs = zip(_starts(pieces), pieces, strict=True)
        return self._codes[:shape], [slice(at, at + piece.size - self._codec.gap) for at, piece in pairs]


class SpeakerSteps(ClipSteps):
    def __init__(self, speaker: SpeakerEncoder, device: Device) -> None:
        self._speaker = speaker
        super().__init__(device, HOP)
        self._vectors = device.memory.zeros("state", (self.max_pieces, speaker.config.enc_dim), torch.float32)

    def _size(self, samples: int) -> int:
        return samples // HOP + 2 * self._speaker.reach + FFT // HOP

    def _place(self, clip: np.ndarray, start: int, into: np.ndarray) -> tuple[int, int]:
        start += self._speaker.reach
        into[start * HOP :][: len(clip) + 2 * MARGIN] = np.pad(clip, MARGIN, mode="reflect")
        return start, len(clip) // HOP

    def compute(self, shape: int) -> None:
        mel = self._speaker.log_mel(self._samples[: shape * HOP])
        self._vectors.copy_(self._speaker.packed(mel, self._spans))

    def output(self, pieces: Sequence[Piece], shape: int) -> tuple[torch.Tensor, list[slice]]:
        return self._vectors, [slice(row, row + 1) for row in range(len(pieces))]


def _starts(pieces: Sequence[Piece]) -> list[int]:
    """Each piece's first frame."""
    return np.cumsum([0, *(piece.size for piece in pieces)])[:-1].tolist()
