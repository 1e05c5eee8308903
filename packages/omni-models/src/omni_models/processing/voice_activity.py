"""Voice activity detection with Silero, for live turn detection and for trimming a clip to its speech."""

import functools
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view

from omni_core.request import Clip

RATE = 16000
FRAME, OVERLAP = 512, 64
"""Silero scores this many samples (32 ms) at a time, together with the end of the frame before."""
SECOND = 32
"""Frames in about a second."""
CERTAIN, DOUBTFUL = 0.5, 0.3
"""Score thresholds. Doubtful frames are kept beside certain ones, so a sentence keeps its soft parts."""
REACH = 3 * SECOND
WARM_UP = 8
"""Frames that a fresh state hears first. Its first scores take any note for speech."""
MIN_FRAMES = 3
"""The frames that a score must last to count. Anything shorter is a click."""
PEAK, NOISE_FLOOR = 0.1, 1e-3
"""Quieter audio is amplified to this peak before it is scored, but no more than audio at the floor is."""


def onnx_session(path: os.PathLike[str], threads: int = 1) -> Any:
    """With one thread, the model runs on its caller's. With more, a fork cannot use it."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


@functools.cache
def load_model() -> Any:
    # Found, not imported: the package sets torch's thread count.
    package = find_spec("silero_vad")
    assert package and package.origin, "silero-vad is not installed"
    return onnx_session(Path(package.origin).with_name("data") / "silero_vad_16k_sequence.onnx")


class Silero:
    """The probability of speech in each `FRAME` of one stream at `RATE`."""

    def __init__(self) -> None:
        self._window = np.zeros(OVERLAP + FRAME, np.float32)
        self._hidden = self._cell = np.zeros((1, 1, 128), np.float32)

    def __call__(self, frame: np.ndarray) -> float:
        self._window = np.concatenate([self._window[-OVERLAP:], frame])
        return float(self.score(self._window[None])[0])

    def score(self, frames: np.ndarray) -> np.ndarray:
        """Probabilities `[frames]` for the stream's next `[frames, OVERLAP + FRAME]`."""
        inputs = {"input": frames, "h": self._hidden, "c": self._cell}
        probabilities, self._hidden, self._cell = load_model().run(["speech_probs", "hn", "cn"], inputs)
        return probabilities.ravel()


def trim_to_speech(clip: Clip) -> Clip:
    """The clip's speech with its margins, joined. It has no samples if nobody speaks."""
    kept = with_margins(is_voiced(speech_scores(soxr.resample(clip.samples, clip.rate, RATE))))
    spans = (clip.samples[start:end] for start, end in runs(kept) * FRAME * clip.rate // RATE)
    return Clip(np.concatenate([clip.samples[:0], *spans]), clip.rate)


def has_speech(samples: np.ndarray) -> bool:
    """Whether `speech_scores` finds any. This is far quicker if it comes early."""
    frames, stream, scores = _frames(samples), Silero(), []
    for at in range(0, min(len(frames), 3 * SECOND), WARM_UP):
        scores.append(stream.score(frames[at : at + WARM_UP]))
        if _sustained(scores).max() > CERTAIN:
            return True
    return bool(speech_scores(samples).max() > CERTAIN)


def speech_scores(samples: np.ndarray) -> np.ndarray:
    """The probability that speech begins or goes on in each `FRAME` of samples at `RATE`, and in a few
    frames of silence after them."""
    frames = _frames(samples)
    scores = _sustained([Silero().score(frames)])
    # With its state carried on, Silero tells music from speech well, but misses a short word in music or
    # loud noise. Started afresh each second it finds that word. A lost word is the worse error.
    for at in range(0, len(frames), SECOND):
        if (second := scores[at : at + SECOND]).max() <= CERTAIN:
            fresh = Silero().score(frames[max(at - WARM_UP, 0) : at + SECOND + MIN_FRAMES - 1])
            np.maximum(second, _sustained([fresh[min(at, WARM_UP) :]])[: len(second)], out=second)
    return scores


def is_voiced(scores: np.ndarray, threshold: float = CERTAIN) -> np.ndarray:
    """Which frames hold speech: the certain ones, and the doubtful ones within `REACH` of those."""
    is_near = _rolling_max(scores > threshold, REACH, REACH)
    return _rolling_max(is_near & (scores > threshold * DOUBTFUL / CERTAIN), MIN_FRAMES - 1, 0)


def with_margins(voiced: np.ndarray, lead: int = SECOND) -> np.ndarray:
    """The voiced frames, with `lead` frames before them and a second after: soft sounds score low."""
    return _rolling_max(voiced, SECOND, lead)


def runs(marked: np.ndarray) -> np.ndarray:
    """The start and end `[runs, 2]` of each run of true values."""
    return np.flatnonzero(np.diff(marked, prepend=False, append=False)).reshape(-1, 2)


def _frames(samples: np.ndarray) -> np.ndarray:
    """Silero's input `[frames, OVERLAP + FRAME]`."""
    # The score lags behind a word, so a word at the very end needs some frames after it.
    padded = np.pad(samples, (OVERLAP, -len(samples) % FRAME + (MIN_FRAMES + 1) * FRAME))
    frames = sliding_window_view(padded, OVERLAP + FRAME)[::FRAME]
    frames = frames - frames.mean(axis=1, keepdims=True)
    # Silero misses quiet speech. The gain is local, so that a loud sound elsewhere hides none.
    peaks = _rolling_max(np.abs(frames).max(axis=1), 2 * SECOND, 2 * SECOND)
    return frames * (PEAK / peaks.clip(NOISE_FLOOR, PEAK))[:, None]


def _sustained(scores: list[np.ndarray]) -> np.ndarray:
    """For each frame, the lowest score of the `MIN_FRAMES` that begin with it."""
    padded = np.concatenate([*scores, np.zeros(MIN_FRAMES - 1, np.float32)])
    return np.minimum.reduce([padded[at : len(padded) - MIN_FRAMES + 1 + at] for at in range(MIN_FRAMES)])


def _rolling_max(values: np.ndarray, back: int, ahead: int) -> np.ndarray:
    return sliding_window_view(np.pad(values, (back, ahead)), back + ahead + 1).max(axis=1)
