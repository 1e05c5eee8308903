"""Changes the speed of audio without its pitch, and its sample rate, chunk by chunk."""

from fractions import Fraction

import numpy as np

TAIL_SECONDS = 0.5
"""Silence that pushes the last audio out of the filters."""
BLOCK = 480
"""Samples in a frame. atempo holds back as much as its last frame."""


class Tempo:
    """A speed and rate converter. `n` samples give exactly `round(n * ratio)`, however they are chunked."""

    def __init__(self, rate: int, speed: float, new_rate: int) -> None:
        import av

        self.ratio = new_rate / rate / speed
        self._rate, self._frame = rate, av.AudioFrame.from_ndarray
        self._taken = self._given = 0
        # One atempo goes no lower than 0.5, and skips audio above 2.
        steps = [] if speed == 1 else [speed] if 0.5 <= speed <= 2 else [speed**0.5] * 2
        self._graph = graph = av.filter.Graph()
        graph.threads = 1  # It would start one for each core, and these filters use none.
        self._block = BLOCK if steps else None
        graph.link_nodes(
            graph.add_abuffer(sample_rate=rate, format="flt", layout="mono", time_base=Fraction(1, rate)),
            *(graph.add("atempo", repr(step)) for step in steps),
            graph.add("aformat", f"sample_fmts=flt:sample_rates={new_rate}"),
            graph.add("abuffersink"),
        ).configure()

    def change(self, samples: np.ndarray) -> np.ndarray:
        made = self._filter(samples)
        self._taken += len(samples)
        self._given += len(made)
        return made

    def finish(self) -> np.ndarray:
        rest = self._filter(np.zeros(int(TAIL_SECONDS * self._rate), np.float32))
        return rest[: max(0, round(self._taken * self.ratio) - self._given)]

    def _filter(self, samples: np.ndarray) -> np.ndarray:
        made = [np.zeros(0, np.float32)]
        samples = np.ascontiguousarray(samples, np.float32)
        for start in range(0, len(samples), step := self._block or max(len(samples), 1)):
            frame = self._frame(samples[None, start : start + step], format="flt", layout="mono")
            frame.sample_rate, frame.pts = self._rate, self._taken + start
            self._graph.push(frame)
        try:
            while True:
                made.append(self._graph.pull().to_ndarray()[0])
        except BlockingIOError:
            return np.concatenate(made)
