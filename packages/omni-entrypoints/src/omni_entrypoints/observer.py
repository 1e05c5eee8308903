"""Watches every request, for the metrics, the log and the trace."""

import itertools
import logging
import time
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from starlette.websockets import WebSocketDisconnect

from omni_core import errors
from omni_core.orchestrator import Orchestrator, Stream
from omni_core.outputs import Audio, Output
from omni_entrypoints import stats
from omni_entrypoints.options import FrontOptions
from omni_entrypoints.origin import ORIGIN
from omni_entrypoints.playback import Player
from omni_entrypoints.prometheus import Metrics
from omni_entrypoints.timeline import Span, Timeline
from omni_entrypoints.trace import Trace

if TYPE_CHECKING:
    from omni_entrypoints.call import Call

REMEMBERED = 1024
FAILURES = {
    errors.StageError: "stage_error",
    errors.WorkerDiedError: "worker_died",
    errors.RequestTimeoutError: "timeout",
    errors.OverloadedError: "overloaded",
    errors.ListenerStalledError: "listener_stalled",
}
log = logging.getLogger("omni.requests")


@dataclass(slots=True)
class _Sample:
    timeline: Timeline
    player: Player
    is_first: bool
    stream: Stream | None = None


class Observer:
    """Its calls may come from several threads, but those for one request come from one."""

    def __init__(self, orchestrator: Orchestrator, options: FrontOptions) -> None:
        self._options, self._pipeline = options, orchestrator.pipeline
        self._samples: dict[Call, _Sample] = {}
        self._open: dict[str, Timeline] = {}
        self._recent: deque[Timeline] = deque(maxlen=REMEMBERED)
        self._metrics = Metrics(orchestrator)
        self._trace = None if options.trace is None else Trace(options.trace)
        if self._trace:
            orchestrator.trace(self._trace.steps)

    def began(self, call: "Call") -> None:
        if origin := ORIGIN.get():
            origin.ran(call.id)
        self._open[call.id] = timeline = Timeline(call.id, origin.arrival if origin else time.monotonic())
        self._recent.append(timeline)
        self._follow(call, timeline)

    def submitted(self, call: "Call", stream: Stream) -> None:
        """Once for each sample, and for each piece of a long text."""
        sample = self._samples.get(call) or self._follow(call, self._open[call.id])
        self._catch_up(sample)
        sample.stream = stream
        for stage in stream.stages:
            sample.timeline.stages.setdefault(stage, Span())

    def saw(self, call: "Call", stage: str, chunk: Output) -> None:
        if type(chunk) is Audio and (sample := self._samples.get(call)):
            sample.player.play(len(chunk.samples), time.monotonic())

    def ended(self, call: "Call", error: BaseException | None) -> None:
        samples = [self._samples.pop(one) for one in call.samples if one in self._samples]
        timeline, outcome = samples[0].timeline, _outcome(call, error)
        timeline.end = time.monotonic()
        if self._open.get(call.id) is timeline:  # The id of an aborted request is free at once.
            del self._open[call.id]
        for sample in samples:
            self._catch_up(sample)
            if sample.stream and sample.stream.route and sample.player.samples:
                stage, worker = list(sample.stream.route.items())[-1]
                self._metrics.audio_ended(
                    timeline, sample.player, stage, worker, outcome in ("stop", "length")
                )
        speaks = any(
            spec.output == "audio" and spec.name in timeline.stages for spec in self._pipeline.stages
        )
        self._metrics.request_ended(timeline, outcome, speaks)
        if self._trace:
            self._trace.spans(call.id, [("request", timeline.arrival, timeline.end, {"outcome": outcome})])
        if log.isEnabledFor(logging.INFO):
            _log(timeline, outcome, error)
        if call.complete and self._options.log_stats:
            stats.write(stats.request_record(timeline, call.numbered, self._pipeline))

    def turned_away(self) -> None:
        """A server had no place for a request, which so never became a call."""
        self._metrics.failed("queue_full")

    def record(self, call: "Call") -> stats.Record:
        for one in call.samples:
            if sample := self._samples.get(one):
                self._catch_up(sample)
        own = self._samples.get(call)
        timeline = (
            own.timeline if own else self._find(call.id) or Timeline(call.id, time.monotonic() - call.age)
        )
        return stats.request_record(timeline, call.numbered, self._pipeline)

    def timeline(self, request_id: str) -> dict[str, Any] | None:
        found = self._find(request_id)
        return found.describe() if found else None

    def scrape(self, model_name: str) -> bytes:
        samples = list(self._samples.values())
        running = {
            one.timeline
            for one in samples
            if one.timeline.dispatched or (one.stream and one.stream.dispatched)
        }
        return self._metrics.render(
            model_name, len(running), sum(one.is_first for one in samples) - len(running)
        )

    def close(self) -> None:
        if self._trace:
            self._trace.close()

    def _find(self, request_id: str) -> Timeline | None:
        recent = (one for one in reversed(list(self._recent)) if one.id == request_id)
        return self._open.get(request_id) or next(recent, None)

    def _follow(self, call: "Call", timeline: Timeline) -> _Sample:
        sample = self._samples[call] = _Sample(
            timeline, Player(self._pipeline.sample_rate), not timeline.players
        )
        timeline.players.append(sample.player)
        return sample

    def _catch_up(self, sample: _Sample) -> None:
        """Take in the ends of stages that have arrived."""
        stream, timeline = sample.stream, sample.timeline
        if stream is None or stream.dispatched is None:
            return
        if timeline.dispatched is None:
            timeline.dispatched = timeline.stages[stream.stages[0]].start = stream.dispatched
        before = {stage: earlier for earlier, stage in itertools.pairwise(stream.stages)}
        after = dict(itertools.pairwise(stream.stages))
        for stage in stream.stages:
            if (ended := stream.ends.pop(stage, None)) is None:
                continue
            at, end = ended
            start = timeline.add(stage, end, at, sample.is_first)
            self._metrics.stage_ended(stage, end, sample.is_first)
            if self._trace:
                spans = [(stage, start, at, {"tokens_in": end.tokens_in, "tokens_out": end.tokens_out})]
                for sent, began, seconds, size in end.passage.transfers:
                    name = f"send {stage} > {after[stage]}" if sent else f"receive {before[stage]} > {stage}"
                    began += at - end.seconds
                    spans.append((name, began, began + seconds, {"bytes": size}))
                self._trace.spans(timeline.id, spans)


def _outcome(call: "Call", error: BaseException | None) -> str:
    """One of a few fixed words, since it becomes a label."""
    if all(sample.complete for sample in call.samples):
        return call.finished[call.plan.legs[-1].stage].reason
    if call.aborted or not isinstance(error, Exception) or isinstance(error, WebSocketDisconnect):
        return "abort"
    if not isinstance(error, errors.OmniError):
        return "unknown"
    general = "invalid_request" if error.status_code < 500 else "unavailable"
    return FAILURES.get(type(error), general)


def _log(timeline: Timeline, outcome: str, error: BaseException | None) -> None:
    fields: dict[str, Any] = {"request_id": timeline.id}
    if origin := ORIGIN.get():
        fields = {"request_id": origin.id, **origin.fields}
        if origin.id != timeline.id:
            fields["part_id"] = timeline.id
    fields |= {"outcome": outcome, **timeline.totals()}
    if isinstance(error, errors.OmniError):
        fields |= {"code": error.status_code, "error": str(error)[:1000]}
    log.info("Request %s ended: %s", timeline.id, outcome, extra={"fields": fields})
