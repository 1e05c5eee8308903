"""Computes a run's statistics from chunk arrival times, which are in seconds."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from omni_entrypoints.telemetry.playback import Player


class Chunk(NamedTuple):
    arrived: float
    seconds: float  # of audio


@dataclass(frozen=True)
class Record:
    """One request. If it succeeded, it has at least one chunk or one text."""

    sent: float
    ended: float
    chunks: list[Chunk]
    failure: str | None = None
    lag: float = 0.0  # how long after its scheduled time it was sent
    texts: list[float] = field(default_factory=list)  # when each piece of text arrived
    tokens: int = 0
    refusals: int = 0  # how often it got 429
    turned_away: bool = False  # it got 429, and was not sent again

    @property
    def succeeded(self) -> bool:
        return self.failure is None and not self.turned_away

    @property
    def audio_seconds(self) -> float:
        return math.fsum(chunk.seconds for chunk in self.chunks)


def percentile(values: Sequence[float], fraction: float) -> float:
    """A percentile, interpolated linearly between the two nearest ranks as in NumPy."""
    ordered = sorted(values)
    rank = fraction * (len(ordered) - 1)
    below, above = ordered[math.floor(rank)], ordered[math.ceil(rank)]
    return below + (above - below) * (rank % 1)


def stalls(chunks: Sequence[Chunk]) -> list[float]:
    """The silences of a player that starts at the first chunk, and resumes as soon as a late one comes."""
    player = Player(rate=1)
    return [gap for chunk in chunks if (gap := player.play(chunk.seconds, chunk.arrived))]


def audio_between(record: Record, start: float, end: float) -> float:
    """Seconds of audio made in a window, taking each chunk as made evenly since the one before.

    Counting chunks whole would credit a window with work done before it: a batch's chunks arrive together.
    """
    total, previous = 0.0, record.sent
    for arrived, seconds in record.chunks:
        if arrived > previous:
            total += seconds * max(0.0, min(arrived, end) - max(previous, start)) / (arrived - previous)
        elif start < arrived <= end:
            total += seconds
        previous = arrived
    return total


def failures(records: Sequence[Record]) -> dict[str, int]:
    """How often each cause occurred, the commonest first."""
    return dict(Counter(record.failure for record in records if record.failure is not None).most_common())


def summarize(records: Sequence[Record]) -> dict[str, Any]:
    """The figures of a run. A request that did not succeed adds its time, but no audio and no latency."""
    good = [record for record in records if record.succeeded]
    spoken = [record for record in good if record.chunks]
    duration = max(r.ended for r in records) - min(r.sent for r in records) if records else 0.0
    audio = math.fsum(record.audio_seconds for record in good)
    silences = [stalls(record.chunks) for record in spoken]
    # Ramp-up is over once a request has been served, and the tail begins when none is left to send.
    start = min((record.ended for record in good), default=math.inf)
    end = max((record.sent for record in records), default=0.0)
    # A window shorter than a request would see only one phase of it.
    steady = bool(good) and end - start >= percentile([r.ended - r.sent for r in good], 0.5) > 0
    return {
        "requests": len(records),
        "succeeded": len(good),
        "failed": sum(record.failure is not None for record in records),
        "turned_away": sum(record.turned_away for record in records),
        "refusals": sum(record.refusals for record in records),
        "failures": failures(records),
        "first_audio_ms": _spread([1000 * (record.chunks[0].arrived - record.sent) for record in spoken]),
        "first_chunk_ms": _spread([1000 * record.chunks[0].seconds for record in spoken]),
        "rtf": _spread([(record.ended - record.sent) / record.audio_seconds for record in spoken]),
        "audio_seconds": audio,
        "duration_seconds": duration,
        "throughput": audio / duration if duration else None,
        "steady_seconds": end - start if steady else None,
        "steady_throughput": sum(audio_between(r, start, end) for r in good) / (end - start)
        if steady
        else None,
        "chunks": sum(len(record.chunks) for record in good),
        "underruns": {
            "streams": sum(map(bool, silences)),
            "chunks": sum(map(len, silences)),
            "seconds": math.fsum(map(math.fsum, silences)),
        },
        "max_send_lag_ms": 1000 * max((record.lag for record in records), default=0.0),
    }


def summarize_text(records: Sequence[Record], duration: float) -> dict[str, Any]:
    """What a chat run adds to `summarize`."""
    good = [record for record in records if record.succeeded]
    tokens = sum(record.tokens for record in good)
    gaps = [(r.texts[-1] - r.texts[0]) / (r.tokens - 1) for r in good if r.tokens > 1]
    return {
        "first_text_ms": _spread([1000 * (record.texts[0] - record.sent) for record in good]),
        "last_text_ms": _spread([1000 * (record.texts[-1] - record.sent) for record in good]),
        "token_ms": _spread([1000 * gap for gap in gaps]),
        "request_ms": _spread([1000 * (record.ended - record.sent) for record in good]),
        "tokens": tokens,
        "token_throughput": tokens / duration if duration else None,
    }


def _spread(values: Sequence[float]) -> dict[str, float] | None:
    if not values:
        return None
    return {"median": percentile(values, 0.5), "p95": percentile(values, 0.95), "max": max(values)}
