"""Admission control for the frontends, where encoding a stream may take longer than making it."""

from collections.abc import Hashable
from dataclasses import dataclass

from omni_core.orchestrator.requests.admission import (
    AMPLE_SECONDS,
    CUSHION_SECONDS,
    SAFE_DEADLINE_USE,
    Admission,
    Limit,
)

FIRST_LIMIT = 64
"""Where the limits begin. From 1, they would hold back the workers' limits, which are learnt sooner."""
FEW = 16
"""With fewer requests, slow chunks are put down to other work, such as a video that is being resized."""
VERY_SLOW_SECONDS = 0.12
MEMORY_SECONDS = 0.2
"""How long a slow chunk counts as a sign that the frontends are behind."""
FORGET_SECONDS = 60
"""For a caller that never ends its request."""


@dataclass(slots=True)
class _Reader:
    live: bool
    clock: float | None = None
    """When its last chunk would have been ready to send, had it waited for no worker and no client."""
    silence: float = 0.0


class FrontendLoad:
    """The frontends as one more worker, whose limits are learnt from the time that they take over each chunk.

    A request is their load until its reply ends, which may be long after the workers are done with it.
    A change of format can multiply that load faster than limits may fall, so a slow chunk also acts at once:
    new streams are held back, and after a very slow one new requests wait.
    """

    def __init__(self) -> None:
        self._admission = admission = Admission()
        admission.low_latency_limit = Limit(FIRST_LIMIT)
        admission.capacity_limit = Limit(FIRST_LIMIT, least=FEW)
        self._readers: dict[Hashable, _Reader] = {}
        self._hold_left = self._wait_left = 0.0
        self._waited = 0.0
        """For how many seconds in a row slow chunks have made new requests wait."""

    def cushion(self, live: bool) -> float:
        return CUSHION_SECONDS if self._hold_left > 0 else self._admission.cushion(live)

    def has_room(self, live: bool) -> bool:
        return self._wait_left <= 0 and self._admission.has_room(live)

    def enter(self, key: Hashable, live: bool, cushion: float) -> None:
        self._admission.leave(key)  # It may be a retry.
        self._admission.enter(key, live, cushion)
        self._readers[key] = _Reader(live)

    def encoded(self, key: Hashable, audio_seconds: float, seconds: float, now: float) -> None:
        """Record that a frontend took `seconds` over a chunk, from when it could have begun."""
        if (reader := self._readers.get(key)) is None:
            return
        # A first chunk has no deadline, and may have had to open a codec.
        if reader.live and reader.clock is not None and seconds > SAFE_DEADLINE_USE * audio_seconds > 0:
            self._hold_left = MEMORY_SECONDS
            if seconds > VERY_SLOW_SECONDS:
                self._wait_left = MEMORY_SECONDS
        reader.clock, reader.silence = now if reader.clock is None else reader.clock + seconds, 0.0
        self._admission.set_idle(key, False)
        if reader.live:  # Others do not say how long they take to encode.
            self._admission.made(key, audio_seconds, reader.clock)

    def tick(self, seconds: float, now: float) -> None:
        self._hold_left, self._wait_left = self._hold_left - seconds, self._wait_left - seconds
        self._waited = (self._waited + seconds) * (self._wait_left > 0)
        if self._waited > MEMORY_SECONDS and self._admission.load >= FEW:  # It is more than a hiccup.
            self._admission.lower_limits(now)
        for key, reader in list(self._readers.items()):
            reader.silence += seconds
            if reader.silence > FORGET_SECONDS:
                self.leave(key)
            elif reader.silence > AMPLE_SECONDS:  # It waits for its client or its worker, and is no load.
                self._admission.set_idle(key, True)

    def leave(self, key: Hashable) -> None:
        if self._readers.pop(key, None):
            self._admission.leave(key)
