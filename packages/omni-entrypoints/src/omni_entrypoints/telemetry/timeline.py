"""When each part of one request happened, by the frontend's clock."""

import time
from dataclasses import dataclass, field
from typing import Any

from omni_core.outputs import Finished, Traffic
from omni_entrypoints.telemetry.playback import Player


@dataclass(slots=True)
class Span:
    """A stage's work, over all samples and all segments of a long text."""

    start: float | None = None
    first_output: float | None = None
    end: float | None = None
    work: list[tuple[float, float]] = field(default_factory=list)
    tokens_in: int = 0
    tokens_out: int = 0
    sent: Traffic = field(default_factory=Traffic)
    received: Traffic = field(default_factory=Traffic)


class Timeline:
    def __init__(self, request_id: str, arrival: float) -> None:
        self.id, self.arrival = request_id, arrival
        self.dispatched: float | None = None
        self.end: float | None = None
        self.outcome: str | None = None
        self.stages: dict[str, Span] = {}
        """The stages' spans, in pipeline order."""
        self.players: list[Player] = []

    def add(self, stage: str, end: Finished, at: float, first_sample: bool) -> float:
        """Note a stage's end, which came `at` that time. Gives the time when its work began."""
        timing, arrival = end.timing, at - end.seconds
        output = None if timing.first_output is None else arrival + timing.first_output
        start, span = arrival + (timing.first_input or 0.0), self.stages[stage]
        span.start = _earliest(span.start, start)
        span.first_output = _earliest(span.first_output, output)
        span.end = max(span.end or at, at)
        # A stage that steps by itself, as vLLM does, tells of no periods.
        for began, ended in timing.work or [(0.0, end.seconds)]:
            if (until := min(arrival + ended, at)) > start:
                span.work.append((max(arrival + began, start), until))
        span.tokens_in += end.tokens_in * first_sample
        span.tokens_out += end.tokens_out
        for total, part in ((span.sent, timing.sent), (span.received, timing.received)):
            total.add(part.chunks, part.size, part.seconds, part.in_flight)
        return start

    @property
    def seconds(self) -> float:
        return (self.end or time.monotonic()) - self.arrival

    def totals(self) -> dict[str, Any]:
        heard = [player for player in self.players if player.samples]
        return {
            "e2e_time_ms": self.seconds * 1e3,
            "first_audio_ms": self._ms(min((player.first for player in heard), default=None)),
            "audio_seconds": sum((player.samples / player.rate for player in heard), 0.0),
            "underruns": sum(player.underruns for player in heard),
        }

    def describe(self) -> dict[str, Any]:
        stages = [
            {
                "stage": name,
                "start_ms": self._ms(span.start),
                "first_output_ms": self._ms(span.first_output),
                "end_ms": self._ms(span.end),
                "work_ms": [[*map(self._ms, period)] for period in _joined(span.work)],
                "tokens_in": span.tokens_in,
                "tokens_out": span.tokens_out,
            }
            for name, span in list(self.stages.items())
        ]
        return {"request_id": self.id, "outcome": self.outcome, **self.totals(), "stages": stages}

    def _ms(self, moment: float | None) -> float | None:
        return None if moment is None else (moment - self.arrival) * 1e3


def _joined(periods: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """In order and without overlaps, which samples and segments that run side by side would give."""
    joined: list[tuple[float, float]] = []
    for began, ended in sorted(periods):
        if joined and began <= joined[-1][1]:
            began, ended = joined[-1][0], max(ended, joined.pop()[1])
        joined.append((began, ended))
    return joined


def _earliest(*moments: float | None) -> float | None:
    return min((moment for moment in moments if moment is not None), default=None)
