"""One stream's conversion, from the model's samples to the bytes of a file."""

from typing import NamedTuple

import numpy as np

from omni_entrypoints.audio.encode import ENCODERS
from omni_entrypoints.audio.tempo import Tempo

START_SECONDS, START_SHARE = 0.06, 0.75
"""A stream's first bytes wait until they play this long, or hold this share of the audio so far. A codec or a
change of speed keeps back most of a short first chunk, and a player that began on the rest would run dry."""


class Conversion(NamedTuple):
    format: str
    rate: int
    new_rate: int
    speed: float

    @property
    def has_tempo(self) -> bool:
        return self.speed != 1 or self.rate != self.new_rate

    @property
    def is_slow(self) -> bool:
        """Whether it takes long enough to be kept off an event loop."""
        return self.has_tempo or ENCODERS[self.format].slow


class Converted(NamedTuple):
    data: bytes
    head: bytes = b""
    """At the end: what to write over the file's first bytes, so that they state its length."""


class Converter:
    def __init__(self, conversion: Conversion) -> None:
        name, rate, new_rate, speed = conversion
        self._encoder = ENCODERS[name](new_rate)
        self._tempo = Tempo(rate, speed, new_rate) if conversion.has_tempo else None
        self._rate, self._seconds = rate * speed, 0.0
        self._held: bytes | None = b""
        """None once the stream has begun."""

    def convert(self, samples: np.ndarray, last: bool) -> Converted:
        encoder, tempo, data = self._encoder, self._tempo, self._held or b""
        if len(samples):
            self._seconds += len(samples) / self._rate
            data += encoder.encode(tempo.change(samples) if tempo else samples)
        if last:
            data += (encoder.encode(tempo.finish()) if tempo else b"") + encoder.finish()
            return Converted(data, encoder.head())
        if self._held is not None:
            playable = encoder.written / encoder.rate
            if not playable or playable < min(START_SECONDS, START_SHARE * self._seconds):
                self._held = data
                return Converted(b"")
            self._held = None
        return Converted(data)
