"""An encoder process. It converts chunks in the order in which they come, until its socket closes."""

import contextlib
import signal
import socket
import struct
import traceback

import msgspec
import numpy as np

from omni_entrypoints.audio.convert import Conversion, Converted, Converter

SIZE = struct.Struct("<I")
"""What comes before each message."""


class Convert(msgspec.Struct, tag=True, array_like=True):
    """Answered with a `Converted`, or with a traceback. A stream's first opens it."""

    stream: int
    conversion: Conversion
    samples: memoryview
    last: bool


class Drop(msgspec.Struct, tag=True, array_like=True):
    """Forget a stream that will not be finished. It gets no answer."""

    stream: int


def framed(message: Convert | Drop | Converted | str) -> bytearray:
    data = bytearray(SIZE.size)
    _encoder.encode_into(message, data, SIZE.size)
    SIZE.pack_into(data, 0, len(data) - SIZE.size)
    return data


_encoder = msgspec.msgpack.Encoder()


def serve(link: socket.socket) -> None:
    streams: dict[int, Converter] = {}
    decoder = msgspec.msgpack.Decoder(Convert | Drop)
    with link.makefile("rb") as incoming, contextlib.suppress(ConnectionError):
        while len(header := incoming.read(SIZE.size)) == SIZE.size:
            (size,) = SIZE.unpack(header)
            if len(data := incoming.read(size)) < size:
                return
            job = decoder.decode(data)
            converter = streams.pop(job.stream, None)
            if isinstance(job, Convert):
                try:
                    converter = converter or Converter(job.conversion)
                    answer = framed(converter.convert(np.frombuffer(job.samples, np.float32), job.last))
                    if not job.last:
                        streams[job.stream] = converter
                except Exception:
                    answer = framed(traceback.format_exc())
                link.sendall(answer)


if __name__ == "__main__":
    # A service manager may signal every process, and the streams have yet to drain.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    serve(socket.socket(fileno=0))
