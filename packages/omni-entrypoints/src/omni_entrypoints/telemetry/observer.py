"""Watches every request, for the metrics, the log and the trace."""

import itertools
import logging
import time
from collections import deque
from typing import Any
from weakref import WeakValueDictionary

from starlette.websockets import WebSocketDisconnect

from omni_core import errors
from omni_core.ipc.rpc import RpcPeer
from omni_core.orchestrator import Orchestrator, Stream
from omni_core.outputs import Audio, Finished, Output
from omni_entrypoints.config.options import FrontendOptions
from omni_entrypoints.telemetry import stats
from omni_entrypoints.telemetry.origin import ORIGIN
from omni_entrypoints.telemetry.playback import Player
from omni_entrypoints.telemetry.prometheus import Metrics, Played
from omni_entrypoints.telemetry.timeline import Span, Timeline
from omni_entrypoints.telemetry.trace import Trace

REMEMBERED = 1024
FAILURES = {
    errors.StageError: "stage_error",
    errors.WorkerDiedError: "worker_died",
    errors.RequestTimeoutError: "timeout",
    errors.OverloadedError: "overloaded",
    errors.ListenerStalledError: "listener_stalled",
}
log = logging.getLogger("omni.requests")


class Observer:
    """The engine's metrics, trace and recent timelines. Any thread may call it."""

    def __init__(self, orchestrator: Orchestrator, options: FrontendOptions) -> None:
        self.pipeline, self.log_stats = orchestrator.pipeline, options.log_stats
        self.metrics = Metrics(orchestrator)
        self.trace = None if options.trace is None else Trace(options.trace)
        self._recent: deque[Timeline] = deque(maxlen=REMEMBERED)
        self._timelines: WeakValueDictionary[str, Timeline] = WeakValueDictionary()
        """The timelines of recent requests, and of older ones that are still open."""
        if self.trace:
            orchestrator.trace(self.trace.steps)

    def watch(self, request_id: str) -> "RequestObserver":
        if origin := ORIGIN.get():
            origin.ran(request_id)
        timeline = Timeline(request_id, origin.arrival if origin else time.monotonic())
        self._timelines[request_id] = timeline
        self._recent.append(timeline)
        return RequestObserver(self, timeline)

    def turned_away(self) -> None:
        """Count a request that the server had no slot for, and so never opened."""
        self.metrics.failed("queue_full")

    def timeline(self, request_id: str) -> dict[str, Any] | None:
        found = self._timelines.get(request_id)
        return found.describe() if found else None

    def host_frontend(self, peer: RpcPeer) -> None:
        peer.serve(*filter(None, (self.metrics, self.trace)))

    def become_frontend(self, peer: RpcPeer) -> None:
        """Count and trace in the process at the other end. The timelines stay here."""
        self.metrics = peer.proxy(Metrics, batched=True)
        self.trace = self.trace and peer.proxy(Trace, batched=True)

    def close(self) -> None:
        if self.trace:
            self.trace.close()


class RequestObserver:
    """Follows one request. Its calls come from one thread."""

    def __init__(self, engine: Observer, timeline: Timeline) -> None:
        self._engine, self._timeline = engine, timeline
        self._streams: dict[int, tuple[Stream, set[str]]] = {}
        """By sample: its newest stream, and the stages whose ends have been counted."""

    def submitted(self, sample: int, stream: Stream) -> None:
        """Record a submission: once for each sample, and for each segment of a long text."""
        if sample in self._streams:
            self._catch_up(sample)
        else:
            self._timeline.players.append(Player(self._engine.pipeline.sample_rate))
        self._streams[sample] = stream, set()
        for stage in stream.stages:
            self._timeline.stages.setdefault(stage, Span())

    def saw(self, sample: int, chunk: Output) -> None:
        if type(chunk) is Audio:
            self._timeline.players[sample].play(len(chunk.samples), time.monotonic())

    def record(self, ends: dict[int, Finished]) -> stats.Record:
        for sample in self._streams:
            self._catch_up(sample)
        return stats.request_record(self._timeline, ends, self._engine.pipeline)

    def completed(self, reason: str, ends: dict[int, Finished], error: BaseException | None) -> None:
        """Every sample has finished. An `error` arose afterwards, while the reply was sent."""
        self._end(reason, error)
        if self._engine.log_stats:
            stats.write(self.record(ends))

    def broke_off(self, aborted: bool, error: BaseException | None) -> None:
        if aborted or not isinstance(error, Exception) or isinstance(error, WebSocketDisconnect):
            outcome = "abort"
        elif isinstance(error, errors.OmniError):
            outcome = FAILURES.get(
                type(error), "invalid_request" if error.status_code < 500 else "unavailable"
            )
        else:
            outcome = "unknown"
        self._end(outcome, error)

    def _end(self, outcome: str, error: BaseException | None) -> None:
        """Record the request's end. `outcome` is one of a few fixed words, since it becomes a label."""
        engine, timeline = self._engine, self._timeline
        timeline.end = time.monotonic()
        for sample, (stream, _) in self._streams.items():
            self._catch_up(sample)
            if stream.route and (player := timeline.players[sample]).samples:
                stage, worker = list(stream.route.items())[-1]
                first = player.first - timeline.arrival
                played = Played(first, player.samples, player.longest_gap, player.underruns)
                engine.metrics.audio_ended(outcome, timeline.seconds, played, stage, worker)
        timeline.outcome = outcome
        speaks = any(
            spec.output == "audio" and spec.name in timeline.stages for spec in engine.pipeline.stages
        )
        wait = timeline.dispatched and timeline.dispatched - timeline.arrival
        engine.metrics.request_ended(outcome, timeline.seconds, wait, speaks)
        if engine.trace:
            engine.trace.spans(
                timeline.id, [("request", timeline.arrival, timeline.end, {"outcome": outcome})]
            )
        if log.isEnabledFor(logging.INFO):
            _log(timeline, outcome, error)

    def _catch_up(self, sample: int) -> None:
        """Count the ends of stages that have arrived."""
        (stream, counted), timeline = self._streams[sample], self._timeline
        if stream.dispatched is None:
            return
        if timeline.dispatched is None:
            timeline.dispatched = timeline.stages[stream.stages[0]].start = stream.dispatched
        before = {stage: earlier for earlier, stage in itertools.pairwise(stream.stages)}
        after = dict(itertools.pairwise(stream.stages))
        for stage in stream.stages:
            if stage in counted or (ended := stream.ends.get(stage)) is None:
                continue
            counted.add(stage)
            at, end = ended
            start = timeline.add(stage, end, at, sample == 0)
            self._engine.metrics.stage_ended(stage, end, sample == 0)
            if trace := self._engine.trace:
                spans = [(stage, start, at, {"tokens_in": end.tokens_in, "tokens_out": end.tokens_out})]
                for sent, began, seconds, size in end.timing.transfers:
                    name = f"send {stage} > {after[stage]}" if sent else f"receive {before[stage]} > {stage}"
                    began += at - end.seconds
                    spans.append((name, began, began + seconds, {"bytes": size}))
                trace.spans(timeline.id, spans)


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
