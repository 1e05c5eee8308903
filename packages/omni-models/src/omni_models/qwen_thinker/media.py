"""Checks a clip, image or video, counts its rows from its size alone, and later makes the encoder's input."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import soxr
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from omni_core.cache import ByteCache
from omni_core.errors import InvalidRequestError
from omni_core.request import Clip, RgbImage, Video
from omni_models.processing.mel import LogMel
from omni_models.processing.validate import checked_samples
from omni_models.qwen_thinker.config import Config, Kind
from omni_models.qwen_thinker.messages import Pixels, Spectrogram
from omni_models.qwen_thinker.options import MAX_FPS, MIN_FPS, Options
from omni_models.qwen_thinker.resize import in_parallel, resized

MAX_ASPECT = 200


@dataclass(frozen=True)
class AudioItem:
    name: str
    clip: Clip
    samples: int
    """The clip's length at the model's sample rate."""
    silence: int
    """Samples of silence added after the clip, as the reference pads it."""
    frames: int
    width: int
    """The spectrogram's columns: `frames`, or more where the reference pads a short one."""
    rows: int
    kind: Kind = "audio"


@dataclass(frozen=True)
class VisualItem:
    name: str
    kind: Kind
    frames: np.ndarray
    """The frames before resizing: RGB uint8 `[frames, height, width, 3]`. An image has one."""
    full_size: tuple[int, int]
    """The height and width that a frame stands for. Its decoder may have scaled it down."""
    min_pixels: int
    size: tuple[int, int]
    """The height and width to resize to."""
    kept_frames: int
    frames_per_step: int
    grid: tuple[int, int, int]
    """Steps in time, and rows along the height and the width."""
    seconds_per_grid: float
    digest: bytes | None = None
    """A hash that stands for `frames`."""

    @property
    def rows(self) -> int:
        return math.prod(self.grid)

    @property
    def kept(self) -> list[np.ndarray]:
        """The frames that the model sees, evenly spaced."""
        return [self.frames[n * len(self.frames) // self.kept_frames] for n in range(self.kept_frames)]


def measure_audio(config: Config, name: str, clip: Clip, beside: Sequence[Clip]) -> AudioItem:
    """`beside` are all the clips of the prompt. Qwen3-Omni's reference pads each to the longest of them, and
    Qwen2.5-Omni's to a fixed length. Only the padding next to the audio changes its features."""
    settings, per_chunk = config.preprocessor, config.variant.audio_rows_per_chunk
    rate, hop = settings.sampling_rate, settings.hop_length
    samples, longest = _samples(clip, rate), max(_samples(other, rate) for other in beside)
    if samples < settings.n_fft:
        raise InvalidRequestError(
            f"{name} lasts {clip.seconds:g} s. Send at least {settings.n_fft / rate:g} s of audio.", "audio"
        )
    if per_chunk is None and samples > (longest := settings.chunk_length * rate):
        raise InvalidRequestError(
            f"{name} lasts {clip.seconds:g} s, and this model takes {longest / rate:g} s. Cut it into parts.",
            "audio",
        )
    silence = min(longest - samples, 2 * settings.n_fft)
    frames = min(-(-samples // hop), (samples + silence) // hop)
    if per_chunk is None:
        return AudioItem(name, clip, samples, silence, frames, frames, (frames + 1) // 4)
    chunk = 2 * config.thinker.audio_config.n_window
    rows = frames // chunk * per_chunk + -(-(frames % chunk) // config.variant.frames_per_audio_row)
    return AudioItem(name, clip, samples, silence, frames, max(frames, min(chunk, longest // hop)), rows)


def measure_image(config: Config, options: Options, name: str, image: RgbImage) -> VisualItem:
    areas = options.areas(config.preprocessor.min_pixels, config.preprocessor.max_pixels)
    item = _measure_visual(config, name, "image", image.pixels[None], image.full_size, areas, 0.0)
    return replace(item, digest=image.digest)


def measure_video(config: Config, options: Options, name: str, video: Video) -> VisualItem:
    fps = options.fps or video.fps
    if not MIN_FPS <= fps <= MAX_FPS:
        raise InvalidRequestError(
            f"{name} has {fps:g} frames a second. Give {MIN_FPS} to {MAX_FPS}.", "video"
        )
    square = config.variant.video_row_pixels  # The checkpoint's own bounds are for images.
    seconds = config.thinker.vision_config.temporal_patch_size / fps
    areas = options.areas(128 * square, 768 * square)
    item = _measure_visual(config, name, "video", video.frames, video.full_size, areas, seconds)
    return replace(item, digest=video.digest)


def _samples(clip: Clip, rate: int) -> int:
    return -(-len(clip.samples) * rate // clip.rate)


def _measure_visual(
    config: Config,
    name: str,
    kind: Kind,
    frames: np.ndarray,
    full_size: tuple[int, int] | None,
    areas: tuple[int, int],
    seconds: float,
) -> VisualItem:
    if not frames.size:
        raise InvalidRequestError(f"{name} is empty. Send at least one pixel.", kind)
    if frames.dtype != np.uint8 or frames.shape[3:] != (3,):
        raise InvalidRequestError(f"{name} must be RGB with 8 bits a channel, the channels last.", kind)
    count, (height, width) = len(frames), full_size or frames.shape[1:3]
    if max(height, width) > MAX_ASPECT * min(height, width):
        raise InvalidRequestError(
            f"{name} is {width}x{height}. Crop it until neither side is over {MAX_ASPECT} times the other.",
            kind,
        )
    vision = config.thinker.vision_config
    size, depth = smart_resize(height, width, vision.row_side, *areas), vision.temporal_patch_size
    grid = -(-count // depth), size[0] // vision.row_side, size[1] // vision.row_side
    return VisualItem(name, kind, frames, (height, width), areas[0], size, count, depth, grid, seconds)


class Features:
    """Turns measured media into the encoder's input, and caches that by content."""

    def __init__(self, config: Config, cache_bytes: int) -> None:
        settings = config.preprocessor
        self._rate, self._hop, self._n_fft = settings.sampling_rate, settings.hop_length, settings.n_fft
        self._log_mel = LogMel(settings.feature_size, self._rate, self._n_fft, self._hop)
        self.cache = ByteCache(cache_bytes)

    def of(self, item: AudioItem | VisualItem) -> Spectrogram | Pixels:
        if isinstance(item, AudioItem):
            clip, hop, n_fft = item.clip, self._hop, self._n_fft
            # Silence after silence changes no feature, so such a clip is the same beside any other.
            settled = clip.rate == self._rate and not (item.samples % hop or clip.samples[-n_fft:].any())
            content = np.frombuffer(clip.digest, np.uint8) if clip.digest else clip.samples
            digest = _digest([content], clip.rate, 0 if settled else item.silence, item.width)
        else:
            contents = [np.frombuffer(item.digest, np.uint8)] if item.digest else item.kept
            digest = _digest(contents, item.kind, item.size, item.kept_frames)
        if (result := self.cache.get(digest)) is None:
            if isinstance(item, AudioItem):
                result = Spectrogram(digest, self._spectrogram(item), item.frames)
            else:
                result = Pixels(digest, resized(item.kept, item.size, is_video=item.kind == "video"))
            self.cache.put(digest, result)
        return result

    def _spectrogram(self, audio: AudioItem) -> np.ndarray:
        samples = checked_samples(audio.clip, audio.name, "audio")
        if audio.clip.rate != self._rate:
            samples = soxr.resample(samples, audio.clip.rate, self._rate, quality="HQ")[: audio.samples]
        samples = np.pad(samples, (0, audio.samples + audio.silence - len(samples)))
        features = self._log_mel(samples)[:, : audio.frames]
        return np.pad(features, ((0, 0), (0, audio.width - audio.frames)))


def _digest(arrays: list[np.ndarray], *settings: object) -> bytes:
    """A hash of settings, and of arrays that share a shape and a dtype."""
    parts = in_parallel(lambda n: hashlib.sha256(np.ascontiguousarray(arrays[n]).data).digest(), len(arrays))
    described = repr((len(arrays), arrays[0].shape, arrays[0].dtype, settings))
    return hashlib.sha256(b"".join([described.encode(), *parts])).digest()
