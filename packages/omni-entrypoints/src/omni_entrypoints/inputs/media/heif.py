"""Reads HEIC photos (ISO/IEC 23008-12). FFmpeg decodes their HEVC tiles, but PyAV does not say how the
tiles form the image, so the file's index is parsed here."""

import struct
from collections import defaultdict
from collections.abc import Iterator
from io import BytesIO
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from omni_entrypoints.inputs.media.color import frame_to_rgb
from omni_entrypoints.inputs.media.container import Deadline

if TYPE_CHECKING:
    from av import VideoFrame

BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")
ALPHA_TYPES = (b"urn:mpeg:hevc:2015:auxid:1", b"urn:mpeg:mpegB:cicp:systems:auxiliary:alpha")
MAX_INDEX_BYTES = 1 << 20
MAX_TILE_PIXELS = 64_000_000
DECODE_SECONDS = 20


def is_heic(prefix: bytes) -> bool:
    brands = prefix[8 : int.from_bytes(prefix[:4])]
    return prefix[4:8] == b"ftyp" and any(brand in brands for brand in BRANDS)


class _Fields(BytesIO):
    def number(self, size: int) -> int:
        if len(data := self.read(size)) < size:
            raise EOFError("its index is cut short")
        return int.from_bytes(data)

    def version(self) -> int:
        return self.number(4) >> 24


def _boxes(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    at = 0
    while at + 8 <= len(data):
        (size, name), header = struct.unpack_from(">I4s", data, at), 8
        if size == 1:
            size, header = int.from_bytes(data[at + 8 : at + 16]), 16
        end = at + max(size, header) if size else len(data)
        yield name, data[at + header : end]
        at = end


class Heic:
    """The primary image of a file. `height`, `width` and `strips` are cropped, but not yet `upright`."""

    def __init__(self, data: bytes) -> None:
        meta = next((body for name, body in _boxes(data) if name == b"meta"), b"")
        if not 0 < len(meta) <= MAX_INDEX_BYTES:
            raise ValueError("it is a HEIC file without a usable index")
        index = dict(_boxes(meta[4:]))
        self._sources = data, index.get(b"idat", b"")
        self._types = _item_types(index[b"iinf"])
        self._locations = _locations(index[b"iloc"])
        self._references = _references(index.get(b"iref", bytes(4)))
        self._properties = _properties(index[b"iprp"])
        self._primary = int.from_bytes(index[b"pitm"][4:])
        self._deadline = Deadline(DECODE_SECONDS)
        self.coded_width, self.coded_height = self._size(self._primary)
        self._left, self._top, self.width, self.height = self._crop()

    def strips(self) -> Iterator[Image.Image]:
        """Yield one strip for each row of tiles."""
        alpha = self._alpha()
        masks = None if alpha is None else self._tile_rows(alpha, is_alpha=True)
        top = -self._top
        for row in self._tile_rows(self._primary):
            if masks:
                row.putalpha(next(masks).getchannel(0))
            first, last = max(-top, 0), min(row.height, self.height - top)
            if first < last:
                yield row.crop((self._left, first, self._left + self.width, last))
            top += row.height

    def upright(self, pixels: np.ndarray) -> np.ndarray:
        """Rotate and mirror by the file's own properties. Its EXIF orientation only repeats them."""
        for name, body in self._properties[self._primary]:
            if name == b"irot":
                pixels = np.rot90(pixels, body[0] & 3)
            elif name == b"imir":
                pixels = np.flip(pixels, body[0] & 1)
        return pixels

    @property
    def is_sideways(self) -> bool:
        return self.upright(np.zeros((1, 2))).shape != (1, 2)

    def _property(self, item: int, name: bytes, prefix: bytes = b"") -> bytes | None:
        found = (body for key, body in self._properties[item] if key == name and body.startswith(prefix))
        return next(found, None)

    def _size(self, item: int) -> tuple[int, int]:
        return struct.unpack(">4xII", self._property(item, b"ispe") or b"")

    def _crop(self) -> tuple[int, int, int, int]:
        """The crop's left, top, width and height. The file gives fractions, and offsets from the centre."""
        full_width, full_height = self.coded_width, self.coded_height
        if (aperture := self._property(self._primary, b"clap")) is None:
            return 0, 0, full_width, full_height
        width, height, x, y = (above / below for above, below in struct.iter_unpack(">iI", aperture))
        if not (1 <= width <= full_width and 1 <= height <= full_height):
            return 0, 0, full_width, full_height
        left = min(max(x + (full_width - width) / 2, 0), full_width - width)
        top = min(max(y + (full_height - height) / 2, 0), full_height - height)
        return int(left), int(top), int(width), int(height)

    def _alpha(self) -> int | None:
        for (kind, item), targets in self._references.items():
            purpose = (self._property(item, b"auxC") or b"")[4:]
            if kind == b"auxl" and self._primary in targets and purpose.startswith(ALPHA_TYPES):
                return item if self._size(item) == self._size(self._primary) else None
        return None

    def _content(self, item: int) -> bytes:
        method, extents = self._locations[item]
        source = self._sources[method]
        if sum(length or len(source) for _, length in extents) > len(source):
            raise EOFError("the file is cut short")
        return b"".join(source[start : start + length if length else None] for start, length in extents)

    def _tile_rows(self, item: int, is_alpha: bool = False) -> Iterator[Image.Image]:
        from av.video.reformatter import VideoReformatter

        tiles, columns, scaler = [item], 1, VideoReformatter()
        if self._types[item] == b"grid":
            tiles, columns = self._references[b"dimg", item], self._content(item)[3] + 1
        (width, height), (tile_width, tile_height) = self._size(item), self._size(tiles[0])
        if not 0 < max(width, tile_width) * tile_height <= MAX_TILE_PIXELS:
            raise ValueError(f"a row of its tiles must have 1 to {MAX_TILE_PIXELS:,} pixels")
        for y, top in enumerate(range(0, height, tile_height)):
            row = Image.new("RGB", (width, min(tile_height, height - top)))
            for x, left in enumerate(range(0, width, tile_width)):
                frame = self._decode(tiles[y * columns + x], item)
                if is_alpha:
                    frame.color_range = 2  # Full.
                row.paste(Image.fromarray(frame_to_rgb(frame, frame.height, frame.width, scaler)), (left, 0))
            yield row

    def _decode(self, tile: int, parent: int) -> "VideoFrame":
        import av

        self._deadline.check()
        if self._types[tile] != b"hvc1":
            raise ValueError("it is a HEIF file that is not coded with HEVC; send it as JPEG")
        decoder = av.CodecContext.create("hevc", "r")
        decoder.extradata = self._property(tile, b"hvcC")
        decoder.options, decoder.thread_count = {"max_pixels": str(MAX_TILE_PIXELS)}, 1
        frame, *_ = decoder.decode(av.Packet(self._content(tile))) + decoder.decode(None)
        # The file's colour description overrules the bitstream's.
        if color := self._property(parent, b"colr", b"nclx") or self._property(tile, b"colr", b"nclx"):
            primaries, transfer, matrix, flags = struct.unpack_from(">4xHHHB", color)
            frame.color_primaries, frame.color_trc, frame.colorspace = primaries, transfer, matrix
            frame.color_range = 2 if flags & 0x80 else 1
        return frame


def _item_types(iinf: bytes) -> dict[int, bytes]:
    types = {}
    for _, body in _boxes(iinf[8 if iinf[0] else 6 :]):
        fields = _Fields(body)
        item = fields.number(4 if fields.version() > 2 else 2)
        types[item] = fields.read(6)[2:]
    return types


def _locations(iloc: bytes) -> dict[int, tuple[int, list[tuple[int, int]]]]:
    """Each item's source (0 for the file, 1 for the index), and the start and length of its extents."""
    fields, locations = _Fields(iloc), {}
    version = fields.version()
    (offset_size, length_size), (base_size, index_size) = (divmod(fields.number(1), 16) for _ in range(2))
    id_size = 4 if version > 1 else 2
    for _ in range(fields.number(id_size)):
        item, method = fields.number(id_size), fields.number(2) & 15 if version else 0
        fields.number(2)
        base, count, extents = fields.number(base_size), fields.number(2), []
        # Extents without fields take no bytes, so the index's size would not bound their number.
        for _ in range(count if offset_size or length_size else 1):
            fields.number(index_size if version else 0)
            extents.append((base + fields.number(offset_size), fields.number(length_size)))
        locations[item] = method, extents
    return locations


def _references(iref: bytes) -> dict[tuple[bytes, int], list[int]]:
    """The referenced items, by the kind of reference and the item that makes it."""
    id_size, references = 4 if iref[0] else 2, {}
    for kind, body in _boxes(iref[4:]):
        fields = _Fields(body)
        item = fields.number(id_size)
        references[kind, item] = [fields.number(id_size) for _ in range(fields.number(2))]
    return references


def _properties(iprp: bytes) -> dict[int, list[tuple[bytes, bytes]]]:
    """Each item's properties, in the order in which they apply."""
    listed = list(_boxes(dict(_boxes(iprp))[b"ipco"]))
    properties: dict[int, list[tuple[bytes, bytes]]] = defaultdict(list)
    for body in (body for name, body in _boxes(iprp) if name == b"ipma"):
        fields = _Fields(body)
        id_size = 4 if fields.version() else 2
        size, mask = (2, 0x7FFF) if body[3] & 1 else (1, 0x7F)
        for _ in range(fields.number(4)):
            item = fields.number(id_size)
            numbers = [fields.number(size) & mask for _ in range(fields.number(1))]
            properties[item] += [listed[number - 1] for number in numbers if number]
    return properties
