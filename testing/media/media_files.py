"""Images, audio and videos as files."""

import io
import struct

import av
import numpy as np
from PIL import Image

from testing.harness.serving import tones


def noise(height=32, width=32, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def image_bytes(image, format="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, format, **options)
    return file.getvalue()


def video_bytes(count, fps, *, height=32, width=32, sound=False, format="mp4", codec="libx264", turn=0):
    """Frame n is a flat grey of level 4n."""
    file = io.BytesIO()
    with av.open(file, "w", format=format) as container:
        video = container.add_stream(codec, rate=fps)
        video.height, video.width = height, width
        if turn:
            video.set_display_rotation(turn)
        if sound:
            audio = container.add_stream("aac", rate=16000, layout="mono")
            frame = av.AudioFrame.from_ndarray(
                tones(count / fps, 16000).T.copy(), format="s16", layout="mono"
            )
            frame.sample_rate = 16000
            container.mux([*audio.encode(frame), *audio.encode(None)])
        for number in range(count):
            pixels = np.full((height, width, 3), 4 * number % 256, np.uint8)
            container.mux(video.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(video.encode(None))
    return file.getvalue()


def audio_bytes(samples, rate, format, codec, layout=None):
    """`samples` is int16 `[samples, channels]`."""
    file, layout = io.BytesIO(), layout or {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}[samples.shape[1]]
    with av.open(file, "w", format) as container:
        stream = container.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), format="s16", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


def encoded(frames, fps=2, format="mp4", codec="libx264", options=None, prepare=None, **settings):
    """A video of RGB `frames`. `settings` are the encoder's, and `prepare` may change the video stream."""
    file = io.BytesIO()
    with av.open(file, "w", format=format) as container:
        stream = container.add_stream(codec, rate=fps, options=options or {})
        stream.height, stream.width, _ = frames[0].shape
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        if prepare:
            prepare(stream)
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode(None))
    return file.getvalue()


def heic_bytes(pixels, tile=64, turns=0):
    """A grid of HEVC tiles, as phones write it, to be shown `turns` quarter turns anticlockwise."""

    def box(name, *parts):
        return struct.pack(">I4s", 8 + sum(map(len, parts)), name) + b"".join(parts)

    height, width, _ = pixels.shape
    rows, columns = -(-height // tile), -(-width // tile)
    padded = np.pad(pixels, ((0, rows * tile - height), (0, columns * tile - width), (0, 0)), "edge")
    tiles = padded.reshape(rows, tile, columns, tile, 3).swapaxes(1, 2).reshape(-1, tile, tile, 3)
    movie = encoded(tiles, codec="libx265", options={"x265-params": "keyint=1:qp=10:log-level=none"})
    with av.open(io.BytesIO(movie)) as container:
        configuration = container.streams.video[0].codec_context.extradata
        items = [bytes(packet) for packet in container.demux() if packet.size]
    items.append(struct.pack(">2xBBHH", rows - 1, columns - 1, width, height))
    grid, ids = len(items), range(1, len(items) + 1)
    head = box(b"ftyp", b"heic", bytes(4), b"mif1heic")
    starts = len(head) + 8 + np.cumsum([0, *map(len, items)])
    places = [struct.pack(">H2xHII", n, 1, starts[n - 1], len(items[n - 1])) for n in ids]
    types = [box(b"infe", struct.pack(">B3xH2x4sx", 2, n, b"grid" if n == grid else b"hvc1")) for n in ids]
    sizes = [box(b"ispe", struct.pack(">4xII", *size)) for size in ((tile, tile), (width, height))]
    uses = [struct.pack(">HBBB", n, 2, *((3, 0x84) if n == grid else (0x81, 2))) for n in ids]
    properties = box(b"ipco", box(b"hvcC", configuration), *sizes, box(b"irot", bytes([turns])))
    index = [
        box(b"hdlr", bytes(8), b"pict", bytes(13)),
        box(b"pitm", struct.pack(">4xH", grid)),
        box(b"iloc", struct.pack(">4xBxH", 0x44, grid), *places),
        box(b"iinf", struct.pack(">4xH", grid), *types),
        box(b"iref", bytes(4), box(b"dimg", struct.pack(f">{grid + 1}H", grid, grid - 1, *ids[:-1]))),
        box(b"iprp", properties, box(b"ipma", struct.pack(">4xI", grid), *uses)),
    ]
    return head + box(b"mdat", *items) + box(b"meta", bytes(4), *index)
