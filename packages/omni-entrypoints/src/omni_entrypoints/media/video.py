"""Files and arrays to `Video`s. Errors are `ValueError`s that name no field."""

import math
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from omni_core.request import Video
from omni_entrypoints.audio import decode as audio
from omni_entrypoints.audio.decode import BOUNDED, SLACK
from omni_entrypoints.media import image

if TYPE_CHECKING:
    from av import VideoFrame
    from av.container import InputContainer

FPS = 2
MAX_SECONDS = 120
MAX_FRAMES = 240
MAX_PIXELS = 4096 * 2304
KEPT_PIXELS = 1280 * 720
"""A file's larger frames are scaled down to this area, which bounds the memory that a video takes."""
DECODE_SECONDS = 60
_TOO_LONG = f"it is longer than the limit of {MAX_SECONDS} s"


def decode(file: BinaryIO, fps: Any = FPS) -> Video:
    """The first video track at `fps` frames a second, at least two of them, and the first sound track."""
    import av

    _check_rate(fps)
    try:
        with audio.open_container(file) as container:
            if not container.streams.video:
                raise ValueError("it has no video track")
            if (container.duration or 0) > (MAX_SECONDS + SLACK) * av.time_base:
                raise ValueError(_TOO_LONG)
            has_sound = bool(container.streams.audio)
            frames: list[np.ndarray] = []
            for frame in _sampled(container, fps):
                if len(frames) == MAX_FRAMES:
                    raise ValueError(f"at an fps of {fps:g}, it is over the limit of {MAX_FRAMES} frames")
                if not frames:
                    scale = min(1, math.sqrt(KEPT_PIXELS / (frame.width * frame.height)))
                    width, height = int(frame.width * scale) or 1, int(frame.height * scale) or 1
                    turns = round(frame.rotation / 90)
                frames.append(np.rot90(frame.reformat(width, height, "rgb24").to_ndarray(), turns))
    except av.FFmpegError as error:
        raise ValueError(
            f"it is not a readable video ({error.strerror}); try MP4 or WebM, with frames of up to "
            f"{MAX_PIXELS:,} pixels"
        ) from None
    file.seek(0)
    sound = audio.decode(file, MAX_SECONDS + SLACK) if has_sound else None
    return Video(np.ascontiguousarray(np.stack(frames)), float(fps), sound)


def _sampled(container: "InputContainer", fps: float) -> Iterator["VideoFrame"]:
    """The frame that is on the screen at each tick."""
    stream = container.streams.video[0]
    if stream.codec_context is None:
        raise ValueError("its codec is unknown; try H.264 or VP9")
    _check_size(stream.codec_context.width, stream.codec_context.height)
    stream.codec_context.options = dict(BOUNDED)
    deadline = time.monotonic() + DECODE_SECONDS
    period = 1 / float(stream.guessed_rate or 25)
    shown, ticks, start, moment = None, 0, 0.0, 0.0
    for packet in container.demux(stream):
        if time.monotonic() > deadline:
            raise ValueError(f"decoding it took over {DECODE_SECONDS} s")
        for frame in packet.decode():
            _check_size(frame.width, frame.height)
            if shown is None:
                start = frame.time or 0.0
            else:
                moment = moment + period if frame.time is None else frame.time - start
                if moment > MAX_SECONDS + SLACK:
                    raise ValueError(_TOO_LONG)
                while ticks < min(moment, MAX_SECONDS) * fps - 1e-3:
                    ticks += 1
                    yield shown
            shown = frame
    if shown is None:
        raise ValueError("it holds no frames")
    # The models read frames in pairs.
    for _ in range(ticks, max(math.ceil(min(moment + period, MAX_SECONDS) * fps - 1e-2), 2)):
        yield shown


def from_object(source: Any) -> Video:
    """Frames as `image.from_object` takes them, or `(frames, {"fps": their rate})`. All are kept."""
    fps: Any = FPS
    if isinstance(source, tuple) and len(source) == 2 and isinstance(source[1], Mapping):
        if source[1].keys() != {"fps"}:
            raise ValueError("its metadata must hold only fps, the rate of the frames given")
        source, fps = source[0], source[1]["fps"]
    _check_rate(fps)
    if not isinstance(source, list | tuple) and getattr(source, "ndim", 0) != 4:
        raise ValueError("it is not an array [frames, height, width, 3], a list of images, a path or a URL")
    if not 1 <= len(source) <= MAX_FRAMES:
        raise ValueError(f"it has {len(source)} frames, and may have 1 to {MAX_FRAMES}")
    frames: list[np.ndarray] = []
    for frame in source:
        frames.append(image.from_object(frame).pixels)
        _check_size(frames[-1].shape[1], frames[-1].shape[0])
        if frames[-1].shape != frames[0].shape:
            raise ValueError("its frames differ in size")
    return Video(np.stack(frames), float(fps))


def _check_rate(fps: object) -> None:
    if not isinstance(fps, int | float) or not 0.01 <= fps <= 1000:
        raise ValueError(f"its fps is {fps!r:.40}, not a number from 0.01 to 1000")


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"its frames have {width}x{height} pixels, and the limit is {MAX_PIXELS:,}")
