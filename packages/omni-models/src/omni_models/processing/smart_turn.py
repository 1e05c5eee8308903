"""Smart Turn v3, which judges from the words and the tone whether a speaker who pauses has finished."""

import os
from pathlib import Path

import numpy as np

from omni_core.errors import ConfigError, first_line
from omni_core.hub import fetch
from omni_models.processing.voice_activity import RATE, onnx_session

REPOSITORY, FILE = "pipecat-ai/smart-turn-v3", "smart-turn-v3.2-cpu.onnx"
SAMPLES = 8 * RATE
"""It hears this much of a turn's end."""
FINISHED = 0.5
"""A higher probability means that the turn is finished."""


def download() -> Path:
    return Path(fetch(REPOSITORY, [FILE]), FILE)


class SmartTurn:
    """Any thread may call it. Its results do not depend on `threads`."""

    def __init__(self, path: os.PathLike[str], threads: int = 1) -> None:
        from omni_models.processing.mel import LogMel  # Transformers would delay every server's start.

        self._mel = LogMel(bins=80, rate=RATE, n_fft=400, hop=160)
        try:
            self._session = onnx_session(path, threads)
            self.probability(np.zeros(1, np.float32))
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            raise ConfigError(
                f"{path} is no Smart Turn v3 model ({first_line(error):.200}). Give {FILE} from {REPOSITORY}."
            ) from None

    def probability(self, turn: np.ndarray) -> float:
        """That the turn is finished, given its float32 samples at `RATE` up to the start of the pause."""
        heard = np.pad(turn[-SAMPLES:], (max(SAMPLES - len(turn), 0), 0))
        features = self._mel((heard - heard.mean()) / np.sqrt(heard.var() + 1e-7))
        [probabilities] = self._session.run(None, {"input_features": features[None]})
        return float(probabilities.item())
