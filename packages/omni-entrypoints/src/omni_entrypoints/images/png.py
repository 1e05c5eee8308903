"""PNG, compressed in strips on several threads. Pillow would add half to a fast model's time."""

import asyncio
import struct
import zlib

import numpy as np

from omni_entrypoints.threads import PER_BYTE, offload

STRIP_BYTES = 1 << 18
COLOR_TYPES = {1: 0, 3: 2, 4: 6}
"""By the number of channels."""
UP = 2
"""The filter that stores a row as its difference from the row above."""


async def png_file(pixels: np.ndarray) -> bytes:
    """`pixels` is uint8 `[height, width, channels]`."""
    height, width, channels = pixels.shape
    data, checksum = await offload(pixels.nbytes * PER_BYTE / 20, _filter, pixels.reshape(height, -1))
    starts = range(0, len(data), STRIP_BYTES)
    strips = [offload(STRIP_BYTES * PER_BYTE, _deflate, data[at : at + STRIP_BYTES]) for at in starts]
    return b"".join(
        [
            b"\x89PNG\r\n\x1a\n",
            _chunk(b"IHDR", struct.pack(">IIBB3x", width, height, 8, COLOR_TYPES[channels])),
            _chunk(b"IDAT", b"\x78\x01"),  # zlib's header.
            *await asyncio.gather(*strips),
            _chunk(b"IDAT", b"\x03\x00" + struct.pack(">I", checksum)),  # An empty last block.
            _chunk(b"IEND", b""),
        ]
    )


def _filter(rows: np.ndarray) -> tuple[memoryview, int]:
    filtered = np.full((len(rows), 1 + rows.shape[1]), UP, np.uint8)
    filtered[0, 1:] = rows[0]
    np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
    return (data := filtered.reshape(-1).data), zlib.adler32(data)


def _deflate(strip: memoryview) -> bytes:
    """It ends on a whole byte and leaves the stream open, so that the next strip can follow."""
    packer = zlib.compressobj(1, wbits=-15, strategy=zlib.Z_HUFFMAN_ONLY)
    return _chunk(b"IDAT", packer.compress(strip) + packer.flush(zlib.Z_SYNC_FLUSH))


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(data, zlib.crc32(kind)))
