"""Ogg pages (RFC 3533). FFmpeg's muxer would hold each page back until the next is full."""

import struct
import zlib

FIRST, LAST = 2, 4
_HEADER = struct.Struct("<4sxBqIIIB")
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def page(packet: bytes, number: int, position: int, flags: int = 0) -> bytes:
    """The page of one packet. Its serial number is fixed, so the same audio gives the same bytes."""
    full, rest = divmod(len(packet), 255)
    data = (
        _HEADER.pack(b"OggS", flags, position, 0, number, 0, full + 1) + bytes([*[255] * full, rest]) + packet
    )
    # Ogg's checksum is zlib's with the bits in the other order, and without its two inversions.
    checksum = zlib.crc32(data.translate(_MIRRORED), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return data[:22] + checksum.to_bytes(4).translate(_MIRRORED) + data[26:]
