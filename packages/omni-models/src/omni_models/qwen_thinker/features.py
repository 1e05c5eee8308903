"""Turns measured media into what the encoder takes, and caches that by content."""

import hashlib

import numpy as np
import soxr
import torch
from transformers import WhisperFeatureExtractor
from transformers.image_transforms import resize
from transformers.image_utils import PILImageResampling

from omni_core.cache import ByteCache
from omni_models.processing.validate import checked_samples
from omni_models.qwen_thinker.config import Config
from omni_models.qwen_thinker.media import Sight, Sound
from omni_models.qwen_thinker.messages import Pixels, Spectrogram


class Features:
    def __init__(self, config: Config, cache_bytes: int) -> None:
        settings = config.preprocessor
        self._rate = settings.sampling_rate
        self._extractor = WhisperFeatureExtractor(
            settings.feature_size, self._rate, settings.hop_length, n_fft=settings.n_fft
        )
        self.cache = ByteCache(cache_bytes)

    def of(self, item: Sound | Sight) -> Spectrogram | Pixels:
        if isinstance(item, Sound):
            clip, hop, n_fft = item.clip, self._extractor.hop_length, self._extractor.n_fft
            # Silence after silence changes no feature, so such a clip is the same beside any other.
            settled = clip.rate == self._rate and not (item.samples % hop or clip.samples[-n_fft:].any())
            digest = _digest([clip.samples], clip.rate, 0 if settled else item.silence, item.width)
        else:
            digest = _digest(item.kept, item.kind, item.size)
        if (result := self.cache.get(digest)) is None:
            if isinstance(item, Sound):
                result = Spectrogram(digest, self._spectrogram(item), item.frames)
            else:
                result = Pixels(digest, _resized(item))
            self.cache.put(digest, result)
        return result

    def _spectrogram(self, sound: Sound) -> np.ndarray:
        samples = checked_samples(sound.clip, sound.name, "audio")
        if sound.clip.rate != self._rate:
            samples = soxr.resample(samples, sound.clip.rate, self._rate, quality="HQ")[: sound.samples]
        samples = np.pad(samples, (0, sound.samples + sound.silence - len(samples)))
        batch = self._extractor(samples, sampling_rate=self._rate, padding=False, truncation=False)
        features = batch["input_features"][0][:, : sound.frames]
        return np.pad(features, ((0, 0), (0, sound.width - sound.frames)))


def _digest(arrays: list[np.ndarray], *settings: object) -> bytes:
    """The arrays share a shape and a type."""
    digest = hashlib.sha256(repr((len(arrays), arrays[0].shape, arrays[0].dtype, settings)).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.digest()


def _resized(sight: Sight) -> np.ndarray:
    """Always a new array: the caller may go on to write in its own."""
    result = np.empty((sight.kept_frames, *sight.size, 3), np.uint8)
    for frame, into in zip(sight.kept, result, strict=True):
        if sight.kind == "image":
            into[:] = resize(frame, sight.size, PILImageResampling.BICUBIC, input_data_format="channels_last")
        else:
            # Transformers resizes a video with torchvision, which makes this call.
            planes = torch.from_numpy(frame.copy()).permute(2, 0, 1)[None]
            planes = torch.nn.functional.interpolate(planes, sight.size, mode="bicubic", antialias=True)
            into[:] = planes[0].permute(1, 2, 0).numpy()
    return result
