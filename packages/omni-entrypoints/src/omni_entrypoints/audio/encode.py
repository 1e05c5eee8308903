"""Float samples to the bytes of one wav, pcm or mp3 file, all at once or chunk by chunk."""

import struct
from typing import ClassVar

import numpy as np

UNKNOWN_SIZE = 0xFFFFFFFF


def _int16(samples: np.ndarray) -> np.ndarray:
    return np.rint(samples.clip(-1, 1) * 32767).astype("<i2")


class Encoder:
    """Bare 16-bit samples, and the base of the other formats. What `encode` returns, followed by
    what `finish` returns, is one file."""

    media_type: ClassVar[str] = "audio/pcm"
    slow: ClassVar[bool] = False
    """Whether its calls take long enough to be kept off an event loop."""

    def __init__(self, rate: int) -> None:
        self.rate = rate

    def encode(self, samples: np.ndarray) -> bytes:
        return _int16(samples).tobytes()

    def finish(self) -> bytes:
        return b""

    def whole(self, samples: np.ndarray) -> bytes:
        return self.encode(samples) + self.finish()


class WavEncoder(Encoder):
    media_type = "audio/wav"

    def __init__(self, rate: int) -> None:
        super().__init__(rate)
        self._unsent = self._header(UNKNOWN_SIZE)

    def encode(self, samples: np.ndarray) -> bytes:
        return self.finish() + super().encode(samples)

    def finish(self) -> bytes:
        header, self._unsent = self._unsent, b""
        return header

    def whole(self, samples: np.ndarray) -> bytes:
        self._unsent = self._header(2 * len(samples))
        return self.encode(samples)

    def _header(self, size: int) -> bytes:
        # Written here because the `wave` module cannot leave the size open.
        riff = struct.pack("<4sI4s", b"RIFF", min(size + 36, UNKNOWN_SIZE), b"WAVE")
        layout = struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, 1, self.rate, 2 * self.rate, 2, 16)
        return riff + layout + struct.pack("<4sI", b"data", size)


class Mp3Encoder(Encoder):
    """Bare frames at a constant bit rate, which need no header to be played or measured."""

    media_type = "audio/mpeg"
    slow = True

    def __init__(self, rate: int) -> None:
        import av

        super().__init__(rate)
        self._frame = av.AudioFrame.from_ndarray
        self._codec = av.CodecContext.create("libmp3lame", "w")
        self._codec.sample_rate = rate
        self._codec.layout = "mono"
        self._codec.format = "s16p"
        self._codec.bit_rate = 96_000

    def encode(self, samples: np.ndarray) -> bytes:
        if not len(samples):
            return b""
        frame = self._frame(_int16(samples)[None], format="s16p", layout="mono")
        frame.sample_rate = self.rate
        return b"".join(map(bytes, self._codec.encode(frame)))

    def finish(self) -> bytes:
        return b"".join(map(bytes, self._codec.encode(None)))


ENCODERS: dict[str, type[Encoder]] = {"wav": WavEncoder, "pcm": Encoder, "mp3": Mp3Encoder}
