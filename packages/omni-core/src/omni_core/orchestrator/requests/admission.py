"""Whether a worker can take another request without making a listener run out of sound.

A stream is at risk in its first second, when its chunks are small and it has no lead. So there are two limits
on the requests at work. Up to the *prompt* one, a stream is heard from its first chunk. Up to the *full* one,
its first second is held back and given at once, and it is started only while every listener has a lead.

Both begin at 1 and are learnt from the chunks that come. A step for twice the requests takes at most twice as
long, so a stream that used a third of its time as one of n shows that 3n would just have been in time. No
figure here belongs to a device or a model.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass

CUSHION_SECONDS = 1.0
AMPLE_SECONDS = 2.0
"""While every listener has this lead, one request may pass the limits: else no higher load is ever tried."""
SAFE_STRAIN = 0.6
"""The share of its time that a start may use at the prompt limit. The rest is for chance."""
SAFE_PACE = 2.0
"""Seconds of sound that a stream gets each second at the full limit. Chunks double, so 1 is too few."""
MOST_GROWTH = 8
"""Chunks that were held up come together, and then seem to have taken no time."""
REGROWTH_SECONDS = 20
"""After a cut, a limit takes this long to double: that it is too high shows only afterwards."""


class Limit:
    def __init__(self) -> None:
        self.value = 1.0
        self.cut = math.inf
        """What it was last lowered to."""
        self._cut_at, self._floor = -math.inf, 1.0

    def learn(self, loads: tuple[int, int], use: float, now: float) -> None:
        """A stream took `use` times the time that is safe, while the load went between `loads`."""
        if use <= 1:
            ceiling = self.cut * 2 ** min((now - self._cut_at) / REGROWTH_SECONDS, 20)
            self.value = max(self.value, min(min(loads) / max(use, 1 / MOST_GROWTH), ceiling))
        elif (fits := max(loads) / use) < self.value:
            # At most by half each second: one hiccup makes many chunks late, and says nothing of the load.
            if now - self._cut_at > 1:
                self._cut_at, self._floor = now, max(self.value / 2, 1.0)
            self.value = self.cut = max(fits, self._floor)


@dataclass(slots=True)
class _Request:
    load: int
    """When it came, itself included."""
    live: bool
    is_held: bool
    head_start: float
    """How long after its first chunk the listener begins to play it."""
    is_timed: bool = True
    """Whether its pace still tells of the load."""
    lead: float = 0.0
    """The sound that its listener had left when the last chunk came, or else the first chunk's."""
    chunks: int = 0
    sound: float = 0.0
    first_sound: float = 0.0
    first_at: float = 0.0
    strain: float = 0.0
    """The largest share of its time that a chunk has taken. At 1, a listener would have run out."""

    @property
    def is_lost(self) -> bool:
        """Whether it is so far behind its listener that keeping others out would not help."""
        return self.lead < -CUSHION_SECONDS


class Admission:
    """Of one worker. It reads no clock. Text, whole replies and encodings all count as load, but only a
    `live` request has a listener, and without a listener nothing waits."""

    def __init__(self) -> None:
        self.prompt, self.full = Limit(), Limit()
        self._requests: dict[Hashable, _Request] = {}
        self._working: set[Hashable] = set()
        self._listeners: set[Hashable] = set()
        self._exposed: set[Hashable] = set()
        """Listeners with hardly a lead."""

    @property
    def load(self) -> int:
        return len(self._working)

    def is_prompt(self, live: bool) -> bool:
        """Whether one more request could be heard from its first chunk."""
        at_stake = self._listeners or (live and self.prompt.cut < math.inf)
        return not at_stake or self.load + 1 <= self.prompt.value

    def has_room(self, live: bool) -> bool:
        if self.is_prompt(live) or (not self._exposed and self.load + 1 <= self.full.value):
            return True
        leads = (request.lead for key in self._working if (request := self._requests[key]).live)
        if self.load <= self.full.value:
            return all(lead >= AMPLE_SECONDS for lead in leads)
        # It may be too slow for a listener beside any other request, who would then wait for nothing.
        return self.full.value < 2 and next(leads, None) is None

    def enter(self, key: Hashable, live: bool, is_held: bool = False, has_lead: bool = False) -> None:
        """One that `has_lead` goes on from sound that is still playing."""
        self._requests[key] = _Request(self.load + 1, live, is_held, CUSHION_SECONDS * has_lead)
        self.set_idle(key, False)
        if live and not (is_held or has_lead):
            self._exposed.add(key)

    def made(self, key: Hashable, seconds: float, now: float) -> bool:
        """Note a chunk with so many seconds of sound. Whether the request's sound must still be held back."""
        request = self._requests[key]
        if not request.sound:
            request.first_sound, request.first_at = seconds, now
        elif seconds and request.is_timed:
            self._learn(request, seconds, now)
        elapsed = now - request.first_at
        if request.is_held:
            request.head_start = elapsed
        elif request.live and key in self._working:
            request.lead = request.head_start + (request.sound or seconds) - elapsed
            self._discount(key)
            self.set_idle(key, False)
            if not request.is_lost and request.lead < CUSHION_SECONDS / 2:
                self._exposed.add(key)
        request.sound += seconds
        request.chunks += 1
        request.is_held &= request.sound < CUSHION_SECONDS
        return request.is_held

    def release(self, key: Hashable, has_more_sound: bool) -> None:
        """Hold a request's sound back no longer. With none to come, it has no listener either."""
        request = self._requests[key]
        request.is_held = False
        if not has_more_sound:
            if request.live and request.chunks == 1 and request.sound >= CUSHION_SECONDS / 2:
                # Sound that comes in one piece cannot run out. Nothing else would tell of such a model.
                self.prompt.learn((request.load, self.load), 0.5, request.first_at)
            request.live = False
            self._listeners.discard(key)
            self._exposed.discard(key)

    def set_idle(self, key: Hashable, is_idle: bool) -> None:
        """One that waits for its reader, or for a pause to end, is no load. Its pace then means nothing."""
        request = self._requests[key]
        if is_idle:
            request.is_timed = False
            self._discount(key)
        else:
            self._working.add(key)
            if request.live and not request.is_lost:
                self._listeners.add(key)

    def leave(self, key: Hashable) -> None:
        self._requests.pop(key, None)
        self._discount(key)

    def _learn(self, request: _Request, seconds: float, now: float) -> None:
        """Only from a stream's start: once it is ahead it gives way to others, and may be slow."""
        elapsed, loads = now - request.first_at, (request.load, self.load)
        slowness = elapsed / (request.sound + seconds - request.first_sound)
        if request.sound < CUSHION_SECONDS or request.chunks == 1:
            request.strain = max(request.strain, elapsed / request.sound)
            # A second chunk is no longer than the first, but those that follow it are.
            expected = max(request.strain, min(2 * slowness, SAFE_STRAIN))
            self.prompt.learn(loads, expected / SAFE_STRAIN, now)
        if request.sound >= CUSHION_SECONDS:
            self.full.learn(loads, slowness * SAFE_PACE, now)
            request.is_timed = False

    def _discount(self, key: Hashable) -> None:
        for group in (self._working, self._listeners, self._exposed):
            group.discard(key)
