"""How much audio a stream holds so far, read from its framing. Decoding would make the client the limit."""

import struct
from functools import lru_cache
from typing import ClassVar


class BadReplyError(Exception):
    pass


class Meter:
    """Counts the samples that a player could play, in bytes that are cut anywhere."""

    name: ClassVar[str]
    media_types: ClassVar[set[str]]
    padding: ClassVar[int] = 0
    """The most samples that an encoder adds, as its delay and to fill its last frame."""

    def __init__(self, rate: int) -> None:
        self.rate, self.samples = rate, 0

    def add(self, data: bytes) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """Raise if the stream cannot end here."""


class Pcm(Meter):
    name = "raw pcm"
    media_types: ClassVar = {
        *("audio/pcm", "audio/x-pcm", "audio/raw", "audio/x-raw", "audio/l16", "application/octet-stream")
    }
    _size, _head = 0, b""

    def add(self, data: bytes) -> None:
        if self._size < 4:
            self._head += data[:4]
        self._size += len(data)
        self.samples = self._size // 2

    def finish(self) -> None:
        if self._head.startswith(b"RIFF"):
            raise BadReplyError("the reply is a WAV file, not raw pcm")
        if self._size % 2:
            raise BadReplyError("the reply ends in the middle of a sample")


class MuLaw(Meter):
    name = "mu-law"
    media_types: ClassVar = {"audio/pcmu", "audio/basic", "application/octet-stream"}

    def add(self, data: bytes) -> None:
        self.samples += len(data)


class _Framed(Meter):
    """A frame counts once it has arrived whole."""

    _rest = b""

    def add(self, data: bytes) -> None:
        data, start = self._rest + data, 0
        while size := self._take(data, start):
            start += size
        self._rest = data[start:]

    def finish(self) -> None:
        if self._rest:
            raise BadReplyError("the reply ends in the middle of a frame")

    def _take(self, data: bytes, start: int) -> int:
        """Count the frame at `start` and return its size, or 0 if it is not all there."""
        raise NotImplementedError


class Mp3(_Framed):
    name = "mp3"
    media_types: ClassVar = {"audio/mpeg", "audio/mp3"}
    padding = 3 * 1152

    def _take(self, data: bytes, start: int) -> int:
        if len(data) - start < 10:
            return 0
        if (header := data[start : start + 3]) == b"ID3":
            size = 10 + sum(byte << 7 * n for n, byte in enumerate(reversed(data[start + 6 : start + 10])))
            return size if start + size <= len(data) else 0
        size, samples, self.rate = _mp3_frame(header)
        if start + size > len(data):
            return 0
        # A first frame may hold a tag in place of audio.
        if self.samples or not any(tag in data[start : start + min(size, 40)] for tag in (b"Xing", b"Info")):
            self.samples += samples
        return size


@lru_cache(256)
def _mp3_frame(header: bytes) -> tuple[int, int, int]:
    """The bytes, samples and sample rate of a Layer III frame."""
    version, speed, rate_index = header[1] >> 3 & 3, header[2] >> 4, header[2] >> 2 & 3
    if header[0] != 0xFF or header[1] & 0xE6 != 0xE2 or version == 1 or speed in (0, 15) or rate_index == 3:
        raise BadReplyError("the reply is not a series of mp3 frames")
    rate = (44100, 48000, 32000)[rate_index] // {3: 1, 2: 2, 0: 4}[version]
    if version == 3:
        samples, kilobits = 1152, (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
    else:
        samples, kilobits = 576, (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
    return samples * 125 * kilobits[speed - 1] // rate + (header[2] >> 1 & 1), samples, rate


class Opus(_Framed):
    """Each Ogg page states the samples up to its end, always at 48 kHz."""

    name = "Ogg Opus"
    media_types: ClassVar = {"audio/ogg", "audio/opus"}
    padding = 960
    _PAGE = struct.Struct("<4s2xq12xB")
    _skipped: int | None = None

    def _take(self, data: bytes, start: int) -> int:
        if (table := start + self._PAGE.size) > len(data):
            return 0
        magic, position, segments = self._PAGE.unpack_from(data, start)
        if magic != b"OggS":
            raise BadReplyError("the reply is not a series of Ogg pages")
        body = table + segments
        if (end := body + sum(data[table:body])) > len(data):
            return 0
        if self._skipped is None:
            if not data.startswith(b"OpusHead", body):
                raise BadReplyError("the reply is Ogg, but not Opus")
            self.rate, self._skipped = 48000, int.from_bytes(data[body + 10 : body + 12], "little")
        self.samples = max(self.samples, position - self._skipped)
        return end - start


METERS: dict[str, type[Meter]] = {"pcm": Pcm, "mp3": Mp3, "opus": Opus, "mulaw": MuLaw}
