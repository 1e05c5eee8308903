"""The segments of long texts: which is being read, and which run ahead of their readers.

A text's open segments are a queue. The first is being read, and is scheduled like any request. The others
are *ahead*: they start in order, only on spare capacity, and need no credit. So each of them ends without
its reader, and none can keep a slot from a segment that is being waited for.
"""

from collections import deque
from collections.abc import Collection
from dataclasses import replace

from omni_core.orchestrator.requests.balancer import Balancer
from omni_core.orchestrator.requests.gate import Gate
from omni_core.orchestrator.requests.state import Status, StreamState, Version
from omni_core.request import Plan

MAX_AHEAD = 128
"""Segments that one text may have ahead. One of 25 s takes 2.4 MB until it is read."""
MAX_AHEAD_LIVE = 2
"""The same for a live stream, whose client may read no faster than it plays."""
MAX_AHEAD_TOTAL = 256
"""The same for all texts together, which share it evenly."""
GRACE_SECONDS = 5.0
"""A worker serves a segment that is ahead after the requests with less audio than this buffered."""
GAP_SECONDS = 1
"""How long a segment that has ended still counts as load, which keeps room for the next one."""

Segments = deque[StreamState]
Routed = tuple[StreamState, dict[str, int]]
"""A segment, and the worker for each of its stages."""


def segment_after(before: StreamState, plan: Plan, has_more: bool, version: Version) -> StreamState:
    """The next segment of a text. Its reply has begun, so it is never refused."""
    stream = StreamState(
        plan, before.rank, replace(before.policy, refusable=False, continuation=True), version
    )
    stream.is_first_segment, stream.first_version, stream.has_more = False, before.first_version, has_more
    stream.lora = before.lora
    return stream


def _is_read_out(segment: StreamState) -> bool:
    return not segment.is_ahead and segment.ended and not segment.unread.total()


class Lookahead:
    """The request table calls it under its lock, and alone starts and ends a segment."""

    def __init__(self, balancer: Balancer, stall_timeout: float) -> None:
        self._balancer, self._stall_timeout = balancer, stall_timeout
        self.texts: dict[StreamState, Segments] = {}
        """The open segments of each text that has more than one to go, by each of them."""
        self.waiting: dict[StreamState, None] = {}
        """The segments that are ahead and have not started. Each is the newest of its text."""
        self._started: set[StreamState] = set()
        """Those that have started, including those that have ended."""

    def heads(self) -> list[StreamState]:
        """The segments that are being read."""
        return [stream for stream in self.texts if not stream.is_ahead]

    def unfinished(self) -> list[StreamState]:
        """The newest segments of the texts whose rest is with neither the workers nor the queue."""
        return [*self.waiting, *(stream for stream in self.texts if stream.status is Status.PREPARING)]

    def awaited(self) -> list[StreamState]:
        """Those of `unfinished` that are expected to go on, since their callers are still reading."""
        return [one for one in self.unfinished() if (head := self.head_of(one)).ended and self._is_read(head)]

    def head_of(self, stream: StreamState) -> StreamState:
        return self.texts.get(stream, [stream])[0]

    def awaits_next(self, stream: StreamState) -> bool:
        """Whether a segment follows this one, and has not been submitted."""
        return stream.has_more and self.texts[stream][-1] is stream

    def begin(self, segments: Segments) -> None:
        """Take a text that has only its first segment so far."""
        segments[0].has_more, self.texts[segments[0]] = True, segments

    def add(self, segments: Segments, stream: StreamState) -> None:
        before = segments[-1]
        assert before.status is not Status.QUEUED, "A segment is submitted once the last has started."
        if before.ended:
            before.status = Status.DONE
        stream.is_ahead = True
        segments.append(stream)
        self.texts[stream], self.waiting[stream] = segments, None

    def start_next(self) -> Routed | None:
        """The next segment to run ahead, if memory allows one and workers have room to spare for it."""
        if not self.waiting or not self._balancer.up - (full := self._balancer.without_spare_room()):
            return None
        if not ((stream := self._choose()) and (route := self._balancer.choose(stream.stages, full))):
            return None
        del self.waiting[stream]
        self._started.add(stream)
        return stream, route

    def advance(self, head: StreamState, gate: Gate) -> Routed | None:
        """Move on from segments that have been read to their end. Gives the one that takes their place if it
        has not started. That has a route if it is to pass the queue: a pause that waits for requests lets
        their texts go on."""
        while (segments := self.texts.get(head)) and len(segments) > 1 and _is_read_out(head):
            del self.texts[segments.popleft()]
            self._arrive(stream := segments[0])
            head.stop_counting()
            self._balancer.frontends.leave(head)
            if stream.status is Status.QUEUED:
                passes = stream.needs(gate.queued_stages) and not gate.paused_stages and self._is_read(head)
                return stream, self._balancer.choose(stream.stages, ()) if passes else {}
            for admission in stream.admissions if stream.policy.live else ():
                admission.leave(stream)
                admission.enter(stream, live=True, continuation=True, speed=stream.policy.speed)
            head = stream
        return None

    def age(self, seconds: float, paused_stages: Collection[str]) -> list[StreamState]:
        """Move on the clocks of the segments that wait only for their readers. Gives the segments behind them
        whose audio has lain unread for too long."""
        stalled = []
        for head in [head for head in self.heads() if head.ended]:
            head.stalled += seconds * (not head.needs(paused_stages))
            if head.stalled > GAP_SECONDS:
                head.stop_counting()
            segments = self.texts[head]
            holds_audio = len(segments) > 1 and segments[1].dispatched is not None and not segments[1].error
            if holds_audio and not self._is_read(head):
                stalled.append(segments[1])
        return stalled

    def cut(self, stream: StreamState) -> list[StreamState]:
        """End a text with this segment. Gives those that followed it."""
        stream.has_more, dropped = False, []
        if segments := self.texts.get(stream):
            while segments[-1] is not stream:
                dropped.append(later := segments.pop())
                later.has_more = False
                self._arrive(later)
            self.waiting.pop(stream, None)
            if not stream.is_ahead:
                del self.texts[stream]
        return dropped

    def _choose(self) -> StreamState | None:
        """By priority, then of the text with the fewest."""
        if len(self._started) >= MAX_AHEAD_TOTAL:
            return None
        share = max(MAX_AHEAD_TOTAL // max(len(self.heads()), 1), 1)
        most = {False: min(share, MAX_AHEAD), True: min(share, MAX_AHEAD_LIVE)}
        allowed = (one for one in self.waiting if len(self.texts[one]) - 1 <= most[one.policy.live])
        return min(allowed, key=lambda one: (one.rank[0], len(self.texts[one]), one.rank), default=None)

    def _is_read(self, head: StreamState) -> bool:
        """Whether its caller is still reading."""
        return head.stalled <= self._stall_timeout

    def _arrive(self, stream: StreamState) -> None:
        """The segment is no longer ahead."""
        stream.is_ahead = False
        self.waiting.pop(stream, None)
        self._started.discard(stream)
        if not stream.has_more:
            del self.texts[stream]
