"""Pictures and videos as files."""

import io

import av
import numpy as np
from PIL import Image

from serving import tones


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
