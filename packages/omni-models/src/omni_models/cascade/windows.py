"""Checks a request's clips, and cuts their speech into the windows that Whisper hears at once."""

from collections.abc import Iterator, Sequence

import numpy as np
import soxr

from omni_core.errors import InvalidRequestError
from omni_core.request import Clip
from omni_models.cascade.messages import LISTENER_RATE, ListenerInput
from omni_models.processing.voice_activity import speech_spans

MAX_CLIPS = 8
MAX_SECONDS = 300
WINDOW = 30 * LISTENER_RATE
PAUSE = LISTENER_RATE // 5


def listener_input(clips: Sequence[Clip], language: str | None = None) -> ListenerInput:
    if len(clips) > MAX_CLIPS:
        raise InvalidRequestError(f"The request has {len(clips)} clips; the limit is {MAX_CLIPS}.", "audio")
    if (seconds := sum(clip.seconds for clip in clips)) > MAX_SECONDS:
        raise InvalidRequestError(
            f"The audio lasts {seconds:.1f} s; the limit is {MAX_SECONDS} s. Send a shorter clip.", "audio"
        )
    found = [(number, window) for number, clip in enumerate(clips) for window in windows(clip)]
    return ListenerInput([window for _, window in found], language, [number for number, _ in found])


def windows(clip: Clip) -> list[np.ndarray]:
    """The clip's windows, or none if nobody speaks. Given silence or noise, Whisper would invent words."""
    samples = soxr.resample(clip.samples, clip.rate, LISTENER_RATE)
    return [window for passage in _passages(samples) for window in cut(passage)]


def _passages(samples: np.ndarray) -> list[np.ndarray]:
    """Spans of speech, joined only where they lie close: Whisper takes a window to be in one language."""
    groups: list[list[slice]] = []
    for span in speech_spans(Clip(samples, LISTENER_RATE)):
        if not groups or min(span.stop, len(samples)) - groups[-1][0].start > WINDOW:
            groups.append([])
        groups[-1].append(span)
    return [np.concatenate([samples[span] for span in group]) for group in groups]


def cut(samples: np.ndarray) -> Iterator[np.ndarray]:
    while len(samples) > WINDOW:
        # The rest gets a few seconds at least: alone, the quiet after the last word would be given words.
        at = find_pause(samples, WINDOW * 2 // 3, min(WINDOW, len(samples) - WINDOW // 10))
        yield samples[:at]
        samples = samples[at:]
    if len(samples):
        yield samples


def find_pause(samples: np.ndarray, start: int, end: int) -> int:
    """The quietest moment from `start` to `end`, where a cut splits no word."""
    energy = np.cumsum(np.square(samples[start:end], dtype=np.float64))
    return start + int(np.argmin(energy[PAUSE:] - energy[:-PAUSE])) + PAUSE // 2
