"""Checks a request's clips, and cuts them into the windows that Whisper hears at once."""

from collections.abc import Iterator, Sequence

import numpy as np
import soxr

from omni_core.errors import InvalidRequestError
from omni_core.request import Clip
from omni_models.cascade.messages import LISTENER_RATE

MAX_CLIPS = 8
MAX_SECONDS = 300
SILENCE = 1e-3
"""A swing of this much is 60 dB below full scale."""
WINDOW = 30 * LISTENER_RATE
SEARCHED = 10 * LISTENER_RATE
PAUSE = LISTENER_RATE // 5


def windows(clips: Sequence[Clip]) -> list[np.ndarray]:
    if len(clips) > MAX_CLIPS:
        raise InvalidRequestError(f"The request has {len(clips)} clips; the limit is {MAX_CLIPS}.", "audio")
    if (seconds := sum(clip.seconds for clip in clips)) > MAX_SECONDS:
        raise InvalidRequestError(
            f"The audio lasts {seconds:.1f} s; the limit is {MAX_SECONDS} s. Send a shorter clip.", "audio"
        )
    if any(_is_silent(clip.samples) for clip in clips):
        raise InvalidRequestError("The audio is silent. Check the microphone, and record it again.", "audio")
    resampled = (soxr.resample(clip.samples, clip.rate, LISTENER_RATE) for clip in clips)
    return [window for samples in resampled for window in _cut(samples) if not _is_silent(window)]


def _is_silent(samples: np.ndarray) -> bool:
    return len(samples) == 0 or bool(np.ptp(samples) < SILENCE)


def _cut(samples: np.ndarray) -> Iterator[np.ndarray]:
    """Each cut falls in the quietest moment near the window's end, so that it splits no word."""
    while len(samples) > WINDOW:
        energy = np.cumsum(np.square(samples[WINDOW - SEARCHED : WINDOW], dtype=np.float64))
        cut = WINDOW - SEARCHED + int(np.argmin(energy[PAUSE:] - energy[:-PAUSE])) + PAUSE // 2
        yield samples[:cut]
        samples = samples[cut:]
    yield samples
