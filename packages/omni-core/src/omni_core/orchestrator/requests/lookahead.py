"""Which segments of long texts run ahead of their readers.

A text's open segments are a queue. The first is being read, and is scheduled like any request. The others
are *ahead*: they start in order, only on spare capacity, and need no credit. So each of them ends without
its reader, and none can keep a slot from a segment that is being waited for.
"""

from collections import deque

from omni_core.orchestrator.requests.state import Status, StreamState

MAX_AHEAD = 128
"""Segments that one text may have ahead. One of 25 s takes 2.4 MB until it is read."""
MAX_AHEAD_LIVE = 2
"""The same for a live stream, whose client may read no faster than it plays."""
MAX_AHEAD_TOTAL = 256
"""The same for all texts together, which share it evenly."""
GRACE_SECONDS = 5.0
"""A worker serves a segment that is ahead after the requests with less audio than this buffered."""

Segments = deque[StreamState]


class Lookahead:
    def __init__(self) -> None:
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

    def add(self, segments: Segments, stream: StreamState) -> None:
        stream.is_ahead = True
        segments.append(stream)
        self.texts[stream], self.waiting[stream] = segments, None

    def choose(self) -> StreamState | None:
        """The segment to start next, if memory allows one: by priority, then of the text with the fewest."""
        if len(self._started) >= MAX_AHEAD_TOTAL:
            return None
        share = max(MAX_AHEAD_TOTAL // max(len(self.heads()), 1), 1)
        most = {False: min(share, MAX_AHEAD), True: min(share, MAX_AHEAD_LIVE)}
        allowed = (one for one in self.waiting if len(self.texts[one]) - 1 <= most[one.policy.live])
        return min(allowed, key=lambda one: (one.rank[0], len(self.texts[one]), one.rank), default=None)

    def start(self, stream: StreamState) -> None:
        del self.waiting[stream]
        self._started.add(stream)

    def advance(self, head: StreamState) -> StreamState | None:
        """If `head` has been read to its end, give the segment that takes its place."""
        segments = self.texts.get(head)
        if not segments or head.is_ahead or len(segments) < 2 or not head.ended or head.unread.total():
            return None
        del self.texts[segments.popleft()]
        self._arrive(segments[0])
        return segments[0]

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

    def _arrive(self, stream: StreamState) -> None:
        """The segment is no longer ahead."""
        stream.is_ahead = False
        self.waiting.pop(stream, None)
        self._started.discard(stream)
        if not stream.has_more:
            del self.texts[stream]
