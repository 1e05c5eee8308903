"""Files and arrays to mono `Clip`s at their own rate. Errors are `ValueError`s that name no field."""

import time
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from omni_core.request import Clip

if TYPE_CHECKING:
    from av.container import InputContainer

RATES = range(4_000, 384_001)
MAX_CHANNELS = 16
DECODE_SECONDS = 20
SLACK = 0.5
"""Seconds. Containers round a length up, and encoders pad the sound."""
PADDING = 4096
"""Samples that a lossy codec may add to a sound. One that only they take over the limit is cut to it."""
MEDIA_TYPES = {"mp3": "mpeg", "matroska": "webm", "mov": "mp4"}
"""Where they differ from FFmpeg's name for the format."""
GUESSED = ("mp3", "aac")
"""Formats whose length FFmpeg may guess from the first frames' bit rate, several times too high."""
SEALED = {"protocol_whitelist": "none"}
"""A playlist is a container too, and would have FFmpeg open the files and URLs it names."""
BOUNDED = {"max_pixels": str(20_000_000)}
"""For a video track: opening a file may decode a frame, and its header may understate the size."""


def decode(file: BinaryIO, max_seconds: float) -> Clip:
    """Read the first audio track of any container, unless its header or its samples prove it too long."""
    import av

    deadline = time.monotonic() + DECODE_SECONDS
    pieces, count, rate = [], 0, 0
    try:
        with open_container(file) as container:
            if not container.streams.audio:
                raise ValueError("it has no audio track")
            stream = container.streams.audio[0]
            stated = (stream.duration or 0) * (stream.time_base or 0) or (
                container.duration or 0
            ) / av.time_base
            if stated > max_seconds + SLACK and container.format.name not in GUESSED:
                raise ValueError(
                    f"it lasts {float(stated):.0f} s, longer than the limit of {max_seconds:g} s"
                )
            padding = 0 if not stream.codec_context or stream.codec_context.codec.lossless else PADDING
            to_float = av.AudioResampler(format="flt")
            for packet in container.demux(stream):
                if time.monotonic() > deadline:
                    raise ValueError(f"decoding it took over {DECODE_SECONDS} s")
                for frame in packet.decode():
                    rate, count = rate or frame.sample_rate, count + frame.samples
                    if frame.sample_rate != rate:
                        raise ValueError("its sample rate changes part-way")
                    _check(count - padding, frame.layout.nb_channels, rate, max_seconds)
                    for floats in to_float.resample(frame):
                        pieces.append(floats.to_ndarray().reshape(floats.samples, -1).mean(axis=1))
    except av.FFmpegError as error:
        raise ValueError(f"it is not readable audio ({error.strerror}); try WAV, MP3 or FLAC") from None
    return _clip(np.concatenate(pieces)[: int(max_seconds * rate)] if pieces else np.zeros(0), rate)


def media_type(file: BinaryIO) -> str:
    """Of a file that `decode` has read."""
    with open_container(file) as container:
        name = container.format.name.partition(",")[0]
    return f"audio/{MEDIA_TYPES.get(name, name)}"


def from_array(array: Any, rate: Any, max_seconds: float) -> Clip:
    """`array` is `[samples]`, `[samples, channels]` or `[channels, samples]`: floats, or integer PCM."""
    samples, rate = as_array(array), rate.item() if hasattr(rate, "item") else rate
    pcm = samples.dtype in (np.int16, np.int32)
    if samples.ndim not in (1, 2) or not (pcm or samples.dtype.kind == "f"):
        raise ValueError(
            f"it is {samples.dtype} of shape {samples.shape}, not 1-D or 2-D floats, int16 or int32"
        )
    if not samples.size:
        raise ValueError("it holds no samples")
    if samples.ndim == 1:
        samples = samples[:, None]
    elif samples.shape[0] < samples.shape[1]:
        samples = samples.T
    _check(len(samples), samples.shape[1], rate, max_seconds)
    full_scale = np.iinfo(samples.dtype).max + 1 if pcm else 1
    return _clip(samples.astype(np.float32).mean(axis=1) / full_scale, int(rate))


def as_array(array: Any) -> np.ndarray:
    if hasattr(array, "detach"):  # A tensor, perhaps of a dtype that NumPy lacks.
        array = (array.float() if array.is_floating_point() else array).detach().cpu()
    return np.asarray(array)


def open_container(file: BinaryIO) -> "InputContainer":
    import av

    return av.open(file, "r", options=BOUNDED, container_options=SEALED, metadata_errors="ignore")


def _check(count: int, channels: int, rate: Any, max_seconds: float) -> None:
    if not isinstance(rate, int | float) or not RATES[0] <= rate <= RATES[-1] or rate % 1:
        raise ValueError(f"its sample rate is {rate!r:.40}, not a whole {RATES[0]} to {RATES[-1]} Hz")
    if channels > MAX_CHANNELS:
        raise ValueError(f"it has {channels} channels, and the limit is {MAX_CHANNELS}")
    if count > max_seconds * rate:
        raise ValueError(f"it is longer than the limit of {max_seconds:g} s")


def _clip(samples: np.ndarray, rate: int) -> Clip:
    if not len(samples):
        raise ValueError("it holds no samples")
    if not np.isfinite(samples).all():
        raise ValueError("it holds samples that are NaN or infinite")
    return Clip(samples.astype(np.float32, copy=False), rate)
