"""Random media for requests, each different, so that no cache holds them."""

import base64
import wave
from io import BytesIO
from typing import Any

import numpy as np

from omni_entrypoints.bench.texts import text
from omni_entrypoints.bench.workload import Chat

RATE = 16000
FPS = 2
CELL = 8
"""Pixels are drawn in squares of this side, which keeps a request near the size of one with a photo."""


def messages(chat: Chat, seed: int, index: int) -> list[dict[str, Any]]:
    draw = _generator(seed, index)
    parts: list[dict[str, Any]] = []
    for kind in draw.choice(chat.media, chat.items).tolist() if chat.media else ():
        media_type, make = _MAKERS[kind]
        url = _url(media_type, make(chat, draw))
        parts.append({"type": f"{kind}_url", f"{kind}_url": {"url": url}})
    parts.append({"type": "text", "text": f"{text(seed, index)} What happens next?"})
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


def _pixels(side: int, draw: np.random.Generator) -> np.ndarray:
    cells = draw.integers(0, 256, (side // CELL + 1, side // CELL + 1, 3), np.uint8)
    return cells.repeat(CELL, 0).repeat(CELL, 1)[:side, :side].copy()


def _image(chat: Chat, draw: np.random.Generator) -> bytes:
    from PIL import Image

    file = BytesIO()
    Image.fromarray(_pixels(chat.size, draw)).save(file, "PNG")
    return file.getvalue()


def _audio(chat: Chat, draw: np.random.Generator) -> bytes:
    return _noise(chat.seconds, draw)


def _noise(seconds: int, draw: np.random.Generator) -> bytes:
    file = BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, RATE, 0, "NONE", ""))
        writer.writeframes(draw.integers(-8000, 8000, seconds * RATE, np.int16).tobytes())
    return file.getvalue()


def _video(chat: Chat, draw: np.random.Generator) -> bytes:
    import av

    file = BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=FPS)
        stream.width = stream.height = chat.size
        for _ in range(chat.seconds * FPS):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(_pixels(chat.size, draw), format="rgb24")))
        container.mux(stream.encode(None))
    return file.getvalue()


_MAKERS = {"image": ("image/png", _image), "audio": ("audio/wav", _audio), "video": ("video/mp4", _video)}
