"""Mixes any number of channels to mono, at the level at which they are heard."""

import numpy as np

WINDOW = 4096
"""Samples over which the loudest channel is found."""
BLOCK = 16 * WINDOW
OPPOSED = -0.5
"""A channel whose correlation with the loudest one is below this is inverted before it is mixed."""
TOLERATED_LOSS = 1.8
"""The level loss that is not corrected, so that ordinary stereo keeps its plain mean, as in the models'
reference code. Unrelated channels lose √2, or a
little more if their levels vary. Audio in one channel at a time loses 2."""


class Downmix:
    """The mean of the channels, corrected where that would cancel or dilute the audio.

    The channel layout is not consulted: arrays have none, and files often state a wrong one. Samples are
    mixed as they arrive, so memory does not grow with the number of channels.
    """

    def __init__(self, channels: int) -> None:
        self._signs = np.ones(channels, np.float32)
        self._covariance = np.zeros((channels, channels))
        self._loudest_energy = self._mixed_energy = self._peak = 0.0
        self._pending: list[np.ndarray] = []
        self._pending_samples = 0
        self._mixed: list[np.ndarray] = []

    def add(self, samples: np.ndarray) -> None:
        """Add float32 `[samples, channels]`."""
        self._pending.append(samples)
        self._pending_samples += len(samples)
        if self._pending_samples >= BLOCK:
            self._mix_pending()

    def finish(self) -> np.ndarray:
        """The mono mix, float32 `[samples]`."""
        self._mix_pending()
        mono = np.concatenate([np.zeros(0, np.float32), *self._mixed])
        if 0 < self._mixed_energy * TOLERATED_LOSS**2 < self._loudest_energy:
            headroom = max(self._peak, 1) / float(np.abs(mono).max())
            mono *= min((self._loudest_energy / self._mixed_energy) ** 0.5, headroom)
        return mono

    def _mix_pending(self) -> None:
        if not self._pending_samples:
            return
        block = np.ascontiguousarray(np.concatenate(self._pending).T)
        self._pending, self._pending_samples = [], 0
        if not np.isfinite(block).all():
            raise ValueError("it holds samples that are NaN or infinite")
        if len(block) == 1:
            self._mixed.append(block[0])
            return
        centred = block - block.mean(axis=1, keepdims=True, dtype=np.float64)
        self._align_polarity(centred)
        self._mixed.append((block * self._signs[:, None]).mean(axis=0))
        # Window by window, because speakers on separate channels take turns.
        energies = np.add.reduceat(centred**2, np.arange(0, block.shape[1], WINDOW), axis=1)
        self._loudest_energy += float(energies.max(axis=0).sum())
        self._mixed_energy += float(self._mixed[-1].var(dtype=np.float64)) * block.shape[1]
        self._peak = max(self._peak, float(np.abs(block).max()))

    def _align_polarity(self, centred: np.ndarray) -> None:
        """Flip inverted channels, judged on all samples so far. `centred` is `[channels, samples]`."""
        self._covariance += np.einsum("is,js->ij", centred, centred)
        levels = np.sqrt(self._covariance.diagonal())
        loudest = levels.argmax()
        agreement = self._covariance[loudest] * self._signs * self._signs[loudest]
        self._signs[agreement < OPPOSED * levels * levels[loudest]] *= -1
