"""vLLM's helpers for reading a script's own media files, on Omni's decoders."""

import os
from typing import BinaryIO

import numpy as np
import soxr
from PIL import Image

from omni_entrypoints.inputs.media import audio as decode
from omni_entrypoints.inputs.media.container import open_container
from omni_entrypoints.inputs.media.video_sampling import MAX_SECONDS


def load_audio(
    path: str | os.PathLike[str] | BinaryIO, *, sr: float | None = 22050, mono: bool = True
) -> tuple[np.ndarray, int]:
    """The float32 samples of an audio or video file, and their rate: `sr`, or with None the file's own."""
    if not mono:
        raise ValueError("load_audio gives only mono, which is what the models hear. Leave mono out.")
    if isinstance(path, str | os.PathLike):
        with open(path, "rb") as file:
            return load_audio(file, sr=sr)
    try:
        clip = decode.decode(path, MAX_SECONDS)
    except ValueError as error:
        raise ValueError(f"Cannot load {getattr(path, 'name', 'the audio')}: {error}.") from None
    rate = int(sr or clip.rate)
    return clip.samples if rate == clip.rate else soxr.resample(clip.samples, clip.rate, rate), rate


class AudioResampler:
    """Resamples mono audio to `target_sr`."""

    def __init__(self, target_sr: float) -> None:
        self.target_sr = target_sr

    def resample(self, audio: np.ndarray, *, orig_sr: float) -> np.ndarray:
        return soxr.resample(audio, orig_sr, self.target_sr)


def video_to_ndarrays(path: str | os.PathLike[str], num_frames: int = -1) -> np.ndarray:
    """RGB uint8 `[frames, height, width, 3]`: at most `num_frames` evenly spaced ones, or with -1 all."""
    from av.video.reformatter import VideoReformatter

    # Not PyAV's shared one. That keeps its threads, and a later fork hangs as it waits for them.
    converter = VideoReformatter()
    with open(path, "rb") as file:
        with open_container(file) as container:
            total = sum(1 for _ in container.decode(video=0)) if container.streams.video else 0
        if not total:
            raise ValueError(f"Cannot load {path}: it has no video frames.")
        wanted = set(np.linspace(0, total - 1, num_frames if num_frames > 0 else total, dtype=int).tolist())
        with open_container(file) as container:
            frames = (frame for index, frame in enumerate(container.decode(video=0)) if index in wanted)
            return np.stack(
                [
                    np.rot90(
                        converter.reformat(frame, format="rgb24").to_ndarray(), round(frame.rotation / 90)
                    )
                    for frame in frames
                ]
            )


def convert_image_mode(image: Image.Image, to_mode: str) -> Image.Image:
    """The image in another PIL mode. Transparent parts become white in RGB."""
    if to_mode == "RGB" and image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == to_mode else image.convert(to_mode)
