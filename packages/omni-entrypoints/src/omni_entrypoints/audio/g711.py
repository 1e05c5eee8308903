"""G.711, the telephone network's two 8-bit codings: mu-law and A-law."""

import numpy as np

RATE = 8000
FULL = 32768


class Law:
    def __init__(self, levels: np.ndarray) -> None:
        self._levels = (levels / FULL).astype(np.float32)
        codes = np.argsort(levels).astype(np.uint8)
        # The bounds between levels are whole numbers, so a table of 16-bit samples is exact.
        bounds = (levels[codes[1:]] + levels[codes[:-1]]) // 2
        self._codes = codes[np.searchsorted(bounds, np.arange(-FULL, FULL + 1))]

    def decode(self, data: bytes) -> np.ndarray:
        return self._levels[np.frombuffer(data, np.uint8)]

    def encode(self, samples: np.ndarray) -> bytes:
        """Each sample becomes the code of the nearest level."""
        whole = np.ceil(samples.clip(-1, 1) * FULL).astype(np.intp)
        return self._codes.take(whole + FULL, mode="clip").tobytes()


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
