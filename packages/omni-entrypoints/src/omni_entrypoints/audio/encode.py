"""Float samples to the bytes of one audio file, all at once or chunk by chunk."""

import struct
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from omni_entrypoints.audio import g711

UNKNOWN_SIZE = 0xFFFFFFFF
SPEECH_RATE = 24000
"""The models' output sample rate. A higher rate adds no information, so it gets no higher bit rate."""


def _int16(samples: np.ndarray) -> np.ndarray:
    scaled = samples.clip(-1, 1)
    scaled *= 32767
    return np.rint(scaled, out=scaled).astype("<i2")


class Encoder:
    """Bare 16-bit samples, and the base of the other formats. What `encode` returns, followed by
    what `finish` returns, is one file."""

    media_type: ClassVar[str] = "audio/pcm"
    slow: ClassVar[bool] = False
    """Whether its calls take long enough to be kept off an event loop."""

    def __init__(self, rate: int) -> None:
        self.rate = rate

    @classmethod
    def rate_for(cls, asked: int | None, given: int) -> int:
        """The rate to encode at, for audio that the model makes at the rate `given`."""
        return asked or given

    def encode(self, samples: np.ndarray) -> bytes:
        return _int16(samples).tobytes()

    def finish(self) -> bytes:
        return b""

    def head(self) -> bytes:
        """After `finish`: what to write over the file's first bytes, so that they state its length."""
        return b""

    def whole(self, samples: np.ndarray) -> bytes:
        data = self.encode(samples) + self.finish()
        head = self.head()
        return head + data[len(head) :]


class MuLawEncoder(Encoder):
    """G.711 mu-law: one byte per sample, with no header."""

    media_type = "audio/pcmu"
    law = g711.MU_LAW

    @classmethod
    def rate_for(cls, asked: int | None, given: int) -> int:
        return asked or g711.RATE

    def encode(self, samples: np.ndarray) -> bytes:
        return self.law.encode(samples)


class ALawEncoder(MuLawEncoder):
    media_type = "audio/pcma"
    law = g711.A_LAW


class WavEncoder(Encoder):
    media_type = "audio/wav"

    def __init__(self, rate: int) -> None:
        super().__init__(rate)
        self._unsent = self._header(UNKNOWN_SIZE)
        self._count = 0

    def encode(self, samples: np.ndarray) -> bytes:
        self._count += len(samples)
        return self.finish() + super().encode(samples)

    def finish(self) -> bytes:
        header, self._unsent = self._unsent, b""
        return header

    def head(self) -> bytes:
        return self._header(min(2 * self._count, UNKNOWN_SIZE))

    def _header(self, size: int) -> bytes:
        # Written here because the `wave` module cannot leave the size open.
        riff = struct.pack("<4sI4s", b"RIFF", min(size + 36, UNKNOWN_SIZE), b"WAVE")
        layout = struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, 1, self.rate, 2 * self.rate, 2, 16)
        return riff + layout + struct.pack("<4sI", b"data", size)


class _Compressed(Encoder):
    """An FFmpeg encoder that writes as if to a pipe, so its output can be streamed."""

    slow = True
    codec: ClassVar[str]
    container: ClassVar[str]
    bits_per_sample: ClassVar[int] = 0
    codec_options: ClassVar[dict[str, str]] = {}
    container_options: ClassVar[dict[str, str]] = {}

    def __init__(self, rate: int) -> None:
        import av

        super().__init__(rate)
        self._frame = av.AudioFrame.from_ndarray
        self._count = 0
        self._opening = b""
        self._unsent = bytearray()
        pipe: Any = SimpleNamespace(write=self._unsent.extend)
        # Without bitexact, Ogg picks a random serial number, and the same audio would give other bytes.
        options = {"flush_packets": "1", "fflags": "+bitexact", **self.container_options}
        self._file = av.open(pipe, "w", self.container, container_options=options)
        bit_rate = self.bits_per_sample * min(rate, SPEECH_RATE)
        self._track: Any = self._file.add_stream(
            self.codec, rate, dict(self.codec_options), layout="mono", bit_rate=bit_rate
        )
        self._file.start_encoding()

    def encode(self, samples: np.ndarray) -> bytes:
        if not len(samples):
            return b""
        frame = self._frame(_int16(samples)[None], format="s16", layout="mono")
        frame.sample_rate, frame.pts = self.rate, self._count
        self._count += len(samples)
        self._file.mux(self._track.encode(frame))
        return self._take()

    def finish(self) -> bytes:
        self._file.mux(self._track.encode(None))
        self._file.close()
        return self._take()

    def _take(self) -> bytes:
        data = bytes(self._unsent)
        self._unsent.clear()
        self._opening = self._opening or data[:26]
        return data


class Mp3Encoder(_Compressed):
    """Bare frames at a constant bit rate, which need no header to be played or measured."""

    media_type, codec, container, bits_per_sample = "audio/mpeg", "libmp3lame", "mp3", 4
    container_options: ClassVar = {"id3v2_version": "0", "write_xing": "0"}


class FlacEncoder(_Compressed):
    media_type, codec, container = "audio/flac", "flac", "flac"
    codec_options: ClassVar = {"frame_size": "576"}  # The default is longer than a first chunk.
    container_options: ClassVar = {"metadata_header_padding": "0"}

    def head(self) -> bytes:
        # The count of samples is the 36 bits that end with the file's 26th byte.
        return (int.from_bytes(self._opening) | self._count).to_bytes(26)


class AacEncoder(_Compressed):
    media_type, codec, container, bits_per_sample = "audio/aac", "aac", "adts", 3
    codec_options: ClassVar = {"aac_coder": "fast"}


class OpusEncoder(_Compressed):
    media_type, codec, container, bits_per_sample = "audio/ogg", "libopus", "ogg", 2
    container_options: ClassVar = {"page_duration": "20000"}  # The default would hold back a second.

    @classmethod
    def rate_for(cls, asked: int | None, given: int) -> int:
        """Opus codes five rates only. The next higher loses nothing, and decoders give 48 kHz of any."""
        return min((rate for rate in (8000, 12000, 16000, 24000) if rate >= (asked or given)), default=48000)


G711_ENCODERS: dict[str, type[Encoder]] = {
    **dict.fromkeys(("mulaw", "ulaw", "pcmu", "g711_ulaw"), MuLawEncoder),
    **dict.fromkeys(("alaw", "pcma", "g711_alaw"), ALawEncoder),
}
"""The G.711 encoders, under the names that telephony programs use."""
ENCODERS: dict[str, type[Encoder]] = {
    "wav": WavEncoder,
    "pcm": Encoder,
    "mp3": Mp3Encoder,
    "flac": FlacEncoder,
    "aac": AacEncoder,
    "opus": OpusEncoder,
    **G711_ENCODERS,
}
