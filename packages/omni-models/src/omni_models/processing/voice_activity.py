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
WARM_UP = 8
"""Frames that a fresh state hears first. Its first scores take any note for speech."""
MIN_FRAMES = 3
"""The frames that a score must last to count. Anything shorter is a click."""
PEAK, NOISE_FLOOR = 0.1, 1e-3
"""Quieter audio is amplified to this peak before it is scored, but no more than audio at the floor is."""


@functools.cache
def load_model() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    # Found, not imported: the package sets torch's thread count.
    package = find_spec("silero_vad")
    assert package and package.origin, "silero-vad is not installed"
    path = Path(package.origin).with_name("data") / "silero_vad_16k_sequence.onnx"
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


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
    """The clip's spans of speech, joined. It has no samples if nobody speaks."""
    spans = (clip.samples[span] for span in speech_spans(clip))
    return Clip(np.concatenate([clip.samples[:0], *spans]), clip.rate)


def speech_spans(clip: Clip) -> list[slice]:
    """Where in the clip's samples someone speaks, with up to a second on either side."""
    frames = _frames(soxr.resample(clip.samples, clip.rate, RATE))
    # With its state carried on, Silero tells music from speech well, but misses a short word in music or
    # loud noise. Started afresh each second it finds that word. A lost word is the worse error.
    stream, starts = Silero(), range(0, len(frames), SECOND)
    carried = _sustained([stream.score(frames[at : at + SECOND]) for at in starts])
    fresh = _sustained(
        [Silero().score(frames[max(at - WARM_UP, 0) : at + SECOND])[min(at, WARM_UP) :] for at in starts]
    )
    scores = np.maximum(carried, fresh)
    is_near = _rolling_max(scores > DOUBTFUL, SECOND)
    spans = np.flatnonzero(np.diff(is_near, prepend=False, append=False)).reshape(-1, 2)
    kept = (span * FRAME * clip.rate // RATE for span in spans if scores[slice(*span)].max() > CERTAIN)
    return [slice(int(start), int(end)) for start, end in kept]


def _frames(samples: np.ndarray) -> np.ndarray:
    """Silero's input `[frames, OVERLAP + FRAME]`."""
    # The score lags behind a word, so a word at the very end needs some frames after it.
    padded = np.pad(samples, (OVERLAP, -len(samples) % FRAME + (MIN_FRAMES + 1) * FRAME))
    frames = sliding_window_view(padded, OVERLAP + FRAME)[::FRAME]
    frames = frames - frames.mean(axis=1, keepdims=True)
    # Silero misses quiet speech. The gain is local, so that a loud sound elsewhere hides none.
    peaks = _rolling_max(np.abs(frames).max(axis=1), 2 * SECOND)
    return frames * (PEAK / peaks.clip(NOISE_FLOOR, PEAK))[:, None]


def _sustained(scores: list[np.ndarray]) -> np.ndarray:
    """For each frame, the lowest score of the `MIN_FRAMES` that begin with it."""
    return sliding_window_view(np.pad(np.concatenate(scores), (0, MIN_FRAMES - 1)), MIN_FRAMES).min(axis=1)


def _rolling_max(values: np.ndarray, reach: int) -> np.ndarray:
    return sliding_window_view(np.pad(values, reach), 2 * reach + 1).max(axis=1)
