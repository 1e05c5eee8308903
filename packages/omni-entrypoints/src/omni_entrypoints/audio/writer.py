"""Speech as a file: at its speed and sample rate, in its format, and never all in memory."""

from collections.abc import AsyncGenerator, AsyncIterable
from dataclasses import dataclass
from typing import IO

import numpy as np

from omni_core import InvalidRequestError
from omni_entrypoints.audio.encode import ENCODERS, G711_ENCODERS
from omni_entrypoints.audio.tempo import BLOCK, Tempo
from omni_entrypoints.threads import PER_SAMPLE, offload

MIN_SPEED, MAX_SPEED = 0.25, 4
SAMPLE_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000)
SLICE = 100 * BLOCK
"""Samples encoded in one job. A long chunk becomes short jobs, so a stream never waits behind long work."""


@dataclass(frozen=True)
class AudioFormat:
    """The format of an output file. None keeps the model's own speed or sample rate."""

    format: str
    speed: float | None = None
    sample_rate: int | None = None

    def __post_init__(self) -> None:
        if self.format not in ENCODERS:
            raise InvalidRequestError(
                f"response_format must be one of {', '.join(ENCODERS)}.", "response_format"
            )
        if self.speed is not None and not MIN_SPEED <= self.speed <= MAX_SPEED:
            raise InvalidRequestError(f"speed must be from {MIN_SPEED} to {MAX_SPEED}.", "speed")
        if self.sample_rate not in (None, *SAMPLE_RATES):
            raise InvalidRequestError(
                f"sample_rate must be one of {', '.join(map(str, SAMPLE_RATES))}.", "sample_rate"
            )

    @property
    def media_type(self) -> str:
        return ENCODERS[self.format].media_type

    @property
    def is_raw(self) -> bool:
        """Whether the bytes are bare samples, which can be played from any chunk on."""
        return self.format == "pcm" or self.format in G711_ENCODERS

    def rate(self, given: int) -> int:
        """The file's sample rate, for audio that the model makes at the rate `given`."""
        return ENCODERS[self.format].rate_for(self.sample_rate, given)


class Writer:
    """Makes one file of chunks of samples at `rate`."""

    def __init__(self, form: AudioFormat, rate: int) -> None:
        self._kind, self._speed = ENCODERS[form.format], form.speed or 1
        self._rates = rate, form.rate(rate)
        self._changes = self._speed != 1 or self._rates[0] != self._rates[1]

    def length(self, samples: int) -> int:
        """The number of output samples for this many input samples."""
        return round(samples * (self._rates[1] / self._rates[0] / self._speed))

    async def stream(self, chunks: AsyncIterable[np.ndarray]) -> AsyncGenerator[bytes, None]:
        """Yield the file's bytes as they are encoded. No chunk is empty."""
        slow = self._kind.slow or self._changes
        await offload(0, self._open) if slow else self._open()
        async for samples in chunks:
            is_quick = not slow and len(samples) <= SLICE
            if data := self._encode(samples) if is_quick else await self._encode_slices(samples):
                yield data
        if data := await offload(0, self._finish) if slow else self._finish():
            yield data

    async def save(self, chunks: AsyncIterable[np.ndarray], file: IO[bytes]) -> int:
        """Write the whole file, with its length in its header. Gives its size, and leaves it at its start."""
        async for data in self.stream(chunks):
            file.write(data)
        size = file.tell()
        file.seek(0)
        file.write(self._encoder.head())
        file.seek(0)
        return size

    def _open(self) -> None:
        self._encoder = self._kind(self._rates[1])
        self._tempo = Tempo(self._rates[0], self._speed, self._rates[1]) if self._changes else None

    async def _encode_slices(self, samples: np.ndarray) -> bytes:
        slices = (samples[start : start + SLICE] for start in range(0, len(samples), SLICE))
        return b"".join([await offload(len(one) * PER_SAMPLE, self._encode, one) for one in slices])

    def _encode(self, samples: np.ndarray) -> bytes:
        samples = self._tempo.change(samples) if self._tempo else samples
        return self._encoder.encode(samples) if len(samples) else b""

    def _finish(self) -> bytes:
        return (self._encoder.encode(self._tempo.finish()) if self._tempo else b"") + self._encoder.finish()
