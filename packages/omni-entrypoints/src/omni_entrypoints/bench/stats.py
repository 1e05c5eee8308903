"""Computes a run's statistics from chunk arrival times, which are in seconds, and renders them as a table."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from omni_entrypoints.telemetry.playback import Player

_CAUSES_SHOWN = 10
_BUSY_CLIENT = 0.8  # of a core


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
    turn_ended: float | None = None  # when a server with turn detection said that the speech had stopped
    cut_off: bool = False  # such a server also ended the turn while the caller was still speaking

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


def summarize_turns(records: Sequence[Record]) -> dict[str, Any]:
    """What a run of calls adds to `summarize`."""
    good = [record for record in records if record.succeeded]
    ends = [1000 * (record.turn_ended - record.sent) for record in good if record.turn_ended]
    texts = [1000 * (record.texts[0] - record.sent) for record in good if record.texts]
    return {
        "turn_end_ms": _spread(ends),
        "first_text_ms": _spread(texts),
        "cut_off": sum(record.cut_off for record in good),
    }


def _spread(values: Sequence[float]) -> dict[str, float] | None:
    if not values:
        return None
    return {"median": percentile(values, 0.5), "p95": percentile(values, 0.95), "max": max(values)}


def render(report: dict[str, Any]) -> str:
    settings, underruns = report["settings"], report["underruns"]
    load = (
        f"{settings['rate']:g} requests/s" if settings["rate"] else f"concurrency {settings['concurrency']}"
    )
    is_call = "turns" in settings
    rows = [
        ("server", settings["url"]),
        ("load", f"{load}, processes {settings['processes']}, seed {settings['seed']}"),
        ("turns" if is_call else "requests", f"{report['succeeded']} succeeded, {report['failed']} failed"),
    ]
    if report["refusals"]:
        fate = "each turned a request away" if settings["rate"] else "each request was sent again"
        rows.append(("refusals", f"{report['refusals']} × HTTP 429: {fate}"))
    if end := report.get("turn_end_ms"):
        rows += [
            ("end of turn", f"median {end['median']:.1f} ms, p95 {end['p95']:.1f} ms after the last word"),
            ("cut off", f"{report['cut_off']} of {report['succeeded']} turns were also ended before it"),
        ]
    if text := report.get("first_text_ms"):
        rows.append(("first text", f"median {text['median']:.1f} ms, p95 {text['p95']:.1f} ms"))
    if text and not is_call:
        if gap := report["token_ms"]:
            rows.append(("each token", f"median {gap['median']:.2f} ms, p95 {gap['p95']:.2f} ms"))
        rows.append(
            ("text", f"{report['token_throughput']:.1f} tokens/s over {report['duration_seconds']:.2f} s")
        )
    if report["rtf"]:
        first, rtf = report["first_audio_ms"], report["rtf"]
        steady = "the run is too short to tell"
        if report["steady_throughput"] is not None:
            steady = f"{report['steady_throughput']:.1f} audio s/s over {report['steady_seconds']:.2f} s"
        rows += [
            ("first audio", f"median {first['median']:.1f} ms, p95 {first['p95']:.1f} ms"),
            ("first chunk", f"holds {report['first_chunk_ms']['median']:.0f} ms of sound (median)"),
            ("RTF", f"median {rtf['median']:.3f}, p95 {rtf['p95']:.3f}"),
            ("throughput", f"{report['throughput']:.1f} audio s/s over {report['duration_seconds']:.2f} s"),
            ("steady part", steady),
            (
                "underruns",
                f"{underruns['streams']} of {report['succeeded']} streams, {underruns['chunks']} of "
                f"{report['chunks']} chunks, {underruns['seconds']:.2f} s of silence",
            ),
        ]
    if report["succeeded"]:
        rows.append(("client CPU", f"{report['client_cpu']:.0%} of a core in the busiest process"))
        if settings["rate"] or is_call:
            rows.append(("send lag", f"at most {report['max_send_lag_ms']:.1f} ms"))
        if report["client_cpu"] > _BUSY_CLIENT:
            rows.append(("warning", "the client may be the limit: raise --processes"))
    for label, causes in (("warm-up failed", report["warmup_failures"]), ("failed", report["failures"])):
        rows += [(label, f"{count} × {cause}") for cause, count in list(causes.items())[:_CAUSES_SHOWN]]
        if len(causes) > _CAUSES_SHOWN:
            rows.append((label, f"{len(causes) - _CAUSES_SHOWN} more causes: --json lists them"))
    return "\n".join(f"{label:<16}{_printable(value)}" for label, value in rows)


def _printable(value: str) -> str:
    # Causes quote the server, which must not be able to steer the terminal.
    return "".join(character if character.isprintable() else " " for character in value)
