"""The check that numbers are read as a person would read them.

Whisper cannot judge that: it writes "$3.50" for "dollar three point five zero" too. wav2vec2 writes letters
only.
"""

import re

import numpy as np
import soxr

from omni_core import ConfigError
from omni_core.hub import fetch

SENTENCE = "The ticket cost $3.50 in 1984."
READINGS = [
    f"the ticket cost three {price} in nineteen eighty four"
    for price in ("dollars and fifty cents", "dollars fifty cents", "dollars fifty", "fifty")
]
WRONG_LETTERS = 5
"""How many letters the recogniser may mishear. A wrong reading of either number costs more."""
RATE = 16000


class Speller:
    """A wav2vec2 model with a CTC head, on the CPU."""

    def __init__(self, model: str) -> None:
        from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor

        folder = fetch(model, ["*.json", "model.safetensors"])
        try:
            self._processor = Wav2Vec2Processor.from_pretrained(folder)
            # The mask is for training. Its weight is not published, and Transformers would warn of that.
            self._model = Wav2Vec2ForCTC.from_pretrained(folder, mask_time_prob=0.0).requires_grad_(False)
        except (OSError, TypeError, ValueError) as error:
            raise ConfigError(f"--wav2vec2 needs a wav2vec2 CTC model, and {model!r} is none.") from error

    def hear(self, samples: np.ndarray, rate: int) -> str:
        """The words in lower case, spelled as they sound."""
        # The silence gives the first word a lead-in, and the convolutions enough samples.
        sound = np.pad(soxr.resample(samples, rate, RATE), RATE // 4)
        inputs = self._processor(sound, sampling_rate=RATE, return_tensors="pt")
        return self._processor.decode(self._model(**inputs).logits[0].argmax(-1)).lower()


def letters(text: str) -> str:
    return re.sub("[^a-z]", "", text.lower())
