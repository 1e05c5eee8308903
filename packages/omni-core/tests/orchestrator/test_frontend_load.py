"""Admission when the frontends, and not the workers, bound the server."""

import heapq
import itertools
import random
from collections import deque
from dataclasses import dataclass, field

import pytest

from omni_core.orchestrator.requests.frontend_load import FrontendLoad

CHUNKS = [0.08, 0.08, 0.16, 0.32, 0.64, *[1.28] * 7]
WORKER_PACE = 20
"""Seconds of audio that each stream gets in a second, whatever the load."""


@dataclass(eq=False)
class Listener:
    sent: float
    cushion: float = 0.0
    arrivals: deque = field(default_factory=deque)
    """When each chunk that is still to be encoded reaches the frontend."""
    done: int = 0
    encoded: float = 0.0
    playing_since: float | None = None
    underran: bool = False


def serve(capacity, offered, admits=True, seconds=60):
    """One encoder that takes chunks as they come, and makes `capacity` seconds of audio a second, on a
    virtual clock. Gives the listeners who were admitted within 2 s."""
    rng, load, order = random.Random(0), FrontendLoad(), itertools.count()
    events, waiting, admitted, free_at = [], deque(), [], 0.0

    def at(moment, action, *arguments):
        heapq.heappush(events, (moment, next(order), action, arguments))

    def start(now, one):
        one.cushion = load.cushion(live=True) * admits
        load.enter(one, True, one.cushion)
        totals = list(itertools.accumulate(CHUNKS))
        released = next(total for total in totals if total >= one.cushion)
        one.arrivals = deque(now + max(total, released) / WORKER_PACE for total in totals)
        admitted.append(one)
        at(one.arrivals.popleft(), begin, one)

    def begin(now, one):
        nonlocal free_at
        free_at = max(free_at, now) + CHUNKS[one.done] / capacity * rng.uniform(0.8, 1.2)
        at(free_at, finish, one, now)

    def finish(now, one, began):
        load.encoded(one, CHUNKS[one.done], now - began, now)
        one.underran |= one.playing_since is not None and now > one.playing_since + one.encoded
        one.encoded, one.done = one.encoded + CHUNKS[one.done], one.done + 1
        if one.playing_since is None and one.encoded >= one.cushion:
            one.playing_since = now
        at(max(now, one.arrivals.popleft()), begin, one) if one.arrivals else load.leave(one)

    def arrive(now):
        waiting.append(Listener(now))
        if now < seconds:
            at(now + rng.expovariate(offered / sum(CHUNKS)), arrive)

    at(0.0, arrive)
    for tick in range(10 * seconds):
        at(tick / 10, lambda now: load.tick(0.1, now))
    while events:
        now, _, action, arguments = heapq.heappop(events)
        action(now, *arguments)
        while waiting and now - waiting[0].sent > 2:
            waiting.popleft()
        while waiting and (not admits or load.has_room(live=True)):
            start(now, waiting.popleft())
    return admitted


def unspoiled(listeners):
    return sum(not one.underran for one in listeners) / len(listeners)


@pytest.mark.parametrize("capacity", [100, 300, 1000])
def test_at_twice_the_frontends_capacity_admitted_streams_play_without_a_gap(capacity):
    listeners = serve(capacity, 2 * capacity)
    assert unspoiled(listeners) >= 0.98
    assert unspoiled([one for one in listeners if one.sent > 3]) >= 0.995  # Once the limits are learnt.
    assert len(listeners) * sum(CHUNKS) / 60 > 0.9 * capacity
    assert unspoiled(serve(capacity, 2 * capacity, admits=False, seconds=10)) < 0.3


def test_frontends_with_time_to_spare_hold_nothing_back():
    assert not any(one.cushion or one.underran for one in serve(20_000, 2000, seconds=10))


def test_one_hiccup_makes_requests_wait_only_for_a_moment():
    load = FrontendLoad()
    load.enter("stream", True, 0.0)
    for seconds in (0.001, 0.5):
        load.encoded("stream", 0.08, seconds, 0.0)
    assert load.cushion(True) and not load.has_room(False)
    for now in (0.1, 0.2, 0.3):
        load.tick(0.1, now)
    assert not load.cushion(True) and load.has_room(False)
