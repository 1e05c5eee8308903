"""Opens audio and video files with FFmpeg, and reads past damage as its player does."""

import re
import time
from collections.abc import Iterator
from io import BytesIO
from itertools import pairwise
from typing import TYPE_CHECKING, Any, BinaryIO

if TYPE_CHECKING:
    from av import Packet
    from av.container import InputContainer
    from av.stream import Stream

SEALED = {"protocol_whitelist": "none"}
"""Options that stop FFmpeg from opening the files and URLs that a playlist names."""
BOUNDED = {"max_pixels": str(20_000_000)}
"""A limit on frame size: opening a file may decode a frame, and its header may understate the size."""
MAX_READ_ERRORS = 100
"""The most consecutive read errors. A demuxer either recovers from an error or repeats it for ever."""


def open_container(file: BinaryIO) -> "InputContainer":
    import av

    file.seek(0)
    return av.open(file, "r", options=BOUNDED, container_options=SEALED, metadata_errors="ignore")


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._end = seconds, time.monotonic() + seconds

    def check(self) -> None:
        if time.monotonic() > self._end:
            raise ValueError(f"decoding it took over {self._seconds:g} s")


def packets(container: "InputContainer", stream: "Stream", deadline: Deadline) -> Iterator["Packet[Any]"]:
    """The stream's packets that can be read, without the empty ones that would flush a decoder."""
    import av

    errors = 0
    while errors < MAX_READ_ERRORS:
        try:
            for packet in container.demux(stream):
                deadline.check()
                if packet.size:
                    errors = 0
                    yield packet
            return
        except av.FFmpegError:
            deadline.check()
            errors += 1


def frames(stream: "Stream", packet: "Packet[Any] | None") -> list[Any]:
    """What a packet decodes to, which is nothing if it is damaged. None flushes the decoder."""
    import av

    try:
        return stream.decode(packet)  # type: ignore[attr-defined]
    except av.FFmpegError:
        return []


def chained_oggs(file: BinaryIO) -> list[BinaryIO]:
    """The Ogg files that were joined to make this one. FFmpeg reads on only while their formats match."""
    file.seek(0)
    data = file.read()
    pages = [(page.start(), bool(page[1][0] & 2)) for page in re.finditer(rb"OggS\0([\0-\7])", data)]
    # A file opens with one "beginning of stream" page for each of its tracks.
    starts = [at for (_, before), (at, begins) in pairwise(pages) if begins and not before]
    return [BytesIO(data[start:end]) for start, end in pairwise([0, *starts, len(data)])]
