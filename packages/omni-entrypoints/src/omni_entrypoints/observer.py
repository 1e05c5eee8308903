"""Watches every request, for the metrics, the log and the trace."""

import time
from collections import deque
from typing import TYPE_CHECKING, Any

from omni_core.orchestrator import Orchestrator, Stream
from omni_core.outputs import Audio, Finished, Output
from omni_entrypoints import stats
from omni_entrypoints.options import FrontOptions
from omni_entrypoints.origin import ORIGIN
from omni_entrypoints.timeline import Player, Span, Timeline

if TYPE_CHECKING:
    from omni_entrypoints.call import Call

REMEMBERED = 1024


class Observer:
    def __init__(self, orchestrator: Orchestrator, options: FrontOptions) -> None:
        self._options, self._rate = options, orchestrator.pipeline.sample_rate
        self._open: dict[Call, Timeline] = {}
        self._recent: deque[Timeline] = deque(maxlen=REMEMBERED)

    def began(self, call: "Call") -> None:
        if origin := ORIGIN.get():
            origin.ran(call.id)
        self._open[call] = timeline = Timeline(call.id, origin.arrival if origin else time.monotonic())
        timeline.players.append(Player(self._rate))
        self._recent.append(timeline)

    def submitted(self, call: "Call", stream: Stream) -> None:
        """Once for each sample, and for each piece of a long text."""
        if timeline := self._open.get(call):
            for stage in stream.stages:
                timeline.stages.setdefault(stage, Span())

    def saw(self, call: "Call", stage: str, chunk: Output) -> None:
        if timeline := self._open.get(call):
            if isinstance(chunk, Audio):
                timeline.players[0].play(len(chunk.samples), time.monotonic())
            elif isinstance(chunk, Finished):
                timeline.add(stage, chunk, time.monotonic(), True)

    def ended(self, call: "Call", error: BaseException | None) -> None:
        self._open.pop(call).end = time.monotonic()
        if call.complete and self._options.log_stats:
            stats.write(call.record())

    def record(self, call: "Call") -> stats.Record:
        return stats.request_record(call.id, call.age, call.numbered)

    def timeline(self, request_id: str) -> dict[str, Any] | None:
        return next((one.describe() for one in reversed(list(self._recent)) if one.id == request_id), None)

    def close(self) -> None:
        pass
