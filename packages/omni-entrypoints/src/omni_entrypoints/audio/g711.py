"""G.711, the telephone network's two 8-bit codings: mu-law and A-law."""

import numpy as np

RATE = 8000


class Law:
    def __init__(self, levels: np.ndarray) -> None:
        self._levels = (levels / 32768).astype(np.float32)
        self._codes = np.argsort(levels).astype(np.uint8)
        rising = levels[self._codes] / 32768
        self._bounds = (rising[1:] + rising[:-1]) / 2

    def decode(self, data: bytes) -> np.ndarray:
        return self._levels[np.frombuffer(data, np.uint8)]

    def encode(self, samples: np.ndarray) -> bytes:
        """Each sample becomes the code of the nearest level."""
        return self._codes[np.searchsorted(self._bounds, samples)].tobytes()


def _mu_law_levels() -> np.ndarray:
    code = np.arange(256) ^ 0xFF
    size = ((8 * (code & 15) + 132) << (code >> 4 & 7)) - 132
    return np.where(code & 128, -size, size)


def _a_law_levels() -> np.ndarray:
    code = np.arange(256) ^ 0x55
    step, segment = 16 * (code & 15) + 8, code >> 4 & 7
    size = np.where(segment, (step + 256) << segment >> 1, step)
    return np.where(code & 128, size, -size)


MU_LAW, A_LAW = Law(_mu_law_levels()), Law(_a_law_levels())
