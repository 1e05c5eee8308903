"""Decodes a PNG in strips. Pillow decodes only whole images, and a small file can hold a huge one."""

import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
from PIL import Image

from omni_entrypoints.inputs.media.strips import strip_height

COLOR_MODES = {2: "RGB", 4: "LA", 6: "RGBA"}
"""Pillow's modes by PNG colour type. The other types have one channel, and are cheap to decode whole."""
READ_BYTES = 1 << 16


def can_stream(file: BinaryIO) -> bool:
    file.seek(8)
    _, name, _, _, _, color_type, _, _, interlaced = struct.unpack(">I4sIIBBBBB", file.read(21))
    return name == b"IHDR" and color_type in COLOR_MODES and not interlaced


def strips(file: BinaryIO, header: Image.Image) -> Iterator[Image.Image]:
    """The rows that the file holds, from the top. `header` is the file as Pillow opened it."""
    file.seek(24)
    depth, color_type = file.read(2)
    mode, width, rows_left = COLOR_MODES[color_type], header.width, header.height
    stride = 1 + width * len(mode) * depth // 8
    above = bytes(width * len(mode))
    for data in _inflated(file, stride * strip_height(width)):
        if not (count := min(len(data) // stride, rows_left)):
            return
        rows_left -= count
        rows = np.frombuffer(data, np.uint8, count * stride).reshape(count, stride)
        if depth == 16:  # Filters work on bytes, so the high bytes alone are an 8-bit image.
            rows = np.hstack([rows[:, :1], rows[:, 1::2]])
        # A row's filter refers to the row above, so that goes first, with the filter "none".
        stream = zlib.compress(b"\0" + above + rows.tobytes(), level=0)
        decoded = Image.frombytes(mode, (width, count + 1), stream, "zip", mode)
        above = decoded.crop((0, count, width, count + 1)).tobytes()
        strip = decoded.crop((0, 1, width, count + 1))
        if depth == 8 and "transparency" in header.info:
            strip.info["transparency"] = header.info["transparency"]
        yield strip


def _inflated(file: BinaryIO, size: int) -> Iterator[bytearray]:
    """The filtered rows, `size` bytes at a time."""
    inflater, data = zlib.decompressobj(), bytearray()
    for compressed in _image_data(file):
        while more := inflater.decompress(compressed, size - len(data)):
            data += more
            compressed = inflater.unconsumed_tail
            if len(data) == size:
                yield data
                data = bytearray()
        if inflater.eof:
            break
    yield data


def _image_data(file: BinaryIO) -> Iterator[bytes]:
    file.seek(8)
    while len(head := file.read(8)) == 8:
        left, name = struct.unpack(">I4s", head)
        while name == b"IDAT" and (piece := file.read(min(left, READ_BYTES))):
            left -= len(piece)
            yield piece
        file.seek(left + 4, 1)  # And the checksum.
