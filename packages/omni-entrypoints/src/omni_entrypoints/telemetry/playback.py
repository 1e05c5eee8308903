"""What an underrun is, for the server's metrics and for `omni bench` alike."""

import math


class Player:
    """A simulated audio player. It starts with the first chunk, and stalls whenever the next is late."""

    __slots__ = ("due", "first", "longest_gap", "rate", "samples", "underruns")

    def __init__(self, rate: int) -> None:
        self.rate, self.due = rate, -math.inf
        self.first = self.longest_gap = self.samples = 0.0
        self.underruns = 0

    def play(self, samples: float, now: float) -> float:
        """Queue a chunk, and return the seconds of silence before it."""
        gap = 0.0
        if now > self.due and samples:
            if self.samples:
                gap = now - self.due
                self.underruns += 1
                self.longest_gap = max(self.longest_gap, gap)
            else:
                self.first = now
            self.due = now
        self.samples += samples
        self.due += samples / self.rate
        return gap
