"""Random media for requests, each different, so that no cache holds them."""

import base64
import wave
from io import BytesIO
from typing import Any

import numpy as np

from omni_entrypoints.bench.texts import text
from omni_entrypoints.bench.workload import Chat

RATE = 16000
VIDEO_BITS = 2.7
"""Bits a second for each pixel of a video: 2.5 Mbit/s at 720p."""
PAN = 60
"""Pixels that a video's picture moves in a second."""
CELL = 8
"""Pixels are drawn in squares of this side, which keeps a request near the size of one with a photo."""


def messages(chat: Chat, words: int, seed: int, index: int) -> list[dict[str, Any]]:
    draw = _generator(seed, index)
    parts: list[dict[str, Any]] = []
    for kind in draw.choice(chat.media, chat.items).tolist() if chat.media else ():
        media_type, make = _MAKERS[kind]
        url = _url(media_type, make(chat, draw))
        parts.append({"type": f"{kind}_url", f"{kind}_url": {"url": url}})
    if words:
        parts.append({"type": "text", "text": f"{text(seed, index, words)} What happens next?"})
    return [{"role": "user", "content": parts}]


def voice_to_clone(seconds: int, seed: int, index: int) -> dict[str, str]:
    """The `ref_audio` and `ref_text` fields of a speech request."""
    return {"ref_audio": _url("audio/wav", noise(seconds, seed, index)), "ref_text": text(~seed, index)}


def noise(seconds: int, seed: int, index: int) -> bytes:
    """A WAV file of random noise."""
    return _noise(seconds, _generator(seed, index))


def _generator(seed: int, index: int) -> np.random.Generator:
    return np.random.default_rng([seed % 2**64, index % 2**64])


def _url(media_type: str, file: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(file).decode()}"


def _pixels(width: int, height: int, draw: np.random.Generator, *channels: int) -> np.ndarray:
    cells = draw.integers(0, 256, (height // CELL + 1, width // CELL + 1, *channels), np.uint8)
    return cells.repeat(CELL, 0).repeat(CELL, 1)[:height, :width].copy()


def _image(chat: Chat, draw: np.random.Generator) -> bytes:
    from PIL import Image

    file = BytesIO()
    Image.fromarray(_pixels(*chat.size, draw, 3)).save(file, "PNG")
    return file.getvalue()


def _audio(chat: Chat, draw: np.random.Generator) -> bytes:
    return _noise(draw.uniform(*chat.seconds), draw)


def _noise(seconds: float, draw: np.random.Generator) -> bytes:
    file = BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, RATE, 0, "NONE", ""))
        writer.writeframes(draw.integers(-8000, 8000, round(seconds * RATE), np.int16).tobytes())
    return file.getvalue()


def _video(chat: Chat, draw: np.random.Generator) -> bytes:
    """H.264 of a picture that pans. One corner is new in each frame, which uses up the bit rate."""
    import av

    # Its chroma has one sample for each 2 x 2 pixels.
    (width, height), seconds = (side - side % 2 for side in chat.size), draw.uniform(*chat.seconds)
    luma = _pixels(width + round(PAN * seconds), height, draw)
    chroma = _pixels(luma.shape[1] // 2 + 1, height, draw)
    file = BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("h264", chat.fps, {"preset": "veryfast", "g": str(2 * chat.fps)})
        stream.width, stream.height, stream.bit_rate = (
            width,
            height,
            round(VIDEO_BITS * width * height) + 50_000,
        )
        stream.codec_context.thread_type = "FRAME"  # Slices would show in the file.
        for number in range(max(round(seconds * chat.fps), 1)):
            left = number * PAN // chat.fps // 2
            colours = chroma[:, left : left + width // 2].reshape(-1, width)
            planes = np.concatenate([luma[:, 2 * left : 2 * left + width], colours])
            planes[: height // 4, : width // 4] = _pixels(width // 4, height // 4, draw)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, format="yuv420p")))
        container.mux(stream.encode(None))
    return file.getvalue()


_MAKERS = {"image": ("image/png", _image), "audio": ("audio/wav", _audio), "video": ("video/mp4", _video)}
