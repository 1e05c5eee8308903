"""Adapters that take turns in too few slots, under random load."""

import math
import random
from collections import Counter

import pytest

from omni_core.lora.turns import TURN_STEPS, Turns

FRAME, STEP, UPLOAD = 0.08, 0.007, 0.002
"""Seconds: what a talker's step makes, and what it and a change of a slot take."""


@pytest.mark.parametrize("seed", range(30))
def test_no_slot_is_shared_or_wasted_and_no_adapter_starves(seed):
    rng = random.Random(seed)
    slots, count, churn = rng.randint(1, 4), rng.randint(1, 9), rng.choice([0, 0.02, 0.5])
    turns, wanted, waited = Turns(slots), set(range(count)), Counter()
    for _ in range(400):
        if rng.random() < churn:
            wanted ^= {key := rng.randrange(count)}
            if key not in wanted and rng.random() < 0.3:
                turns.forget(key)
        turns.next_step((key, rng.uniform(-2, 3) if key % 2 else math.inf) for key in [*wanted, *wanted])
        running = {key: turns.slots[key] for key in wanted & turns.slots.keys()}
        assert len(running) == min(slots, len(wanted))
        spare = rng.randrange(count)
        assert turns.take_spare(spare) == (spare in running or len(running) < slots)
        assert running.items() <= turns.slots.items()
        assert len({*turns.slots.values()} & {*range(slots)}) == len(turns.slots)
        waited = Counter({key: waited[key] + 1 for key in wanted - running.keys()})
        assert max(waited.values(), default=0) <= TURN_STEPS * count


def test_without_listeners_an_adapter_keeps_its_slot_for_a_whole_turn():
    turns, holders = Turns(1), []
    for _ in range(4 * TURN_STEPS - 1):
        turns.next_step((key, math.inf) for key in (7, 8, 9))
        holders += turns.slots
    assert holders == [key for key in (7, 8, 9, 7) for _ in range(TURN_STEPS)][1:]


def delivered(frames):
    """The frames that a vocoder has sent on, in chunks that double up to 16."""
    return frames // 16 * 16 or 1 << frames.bit_length() >> 1


@pytest.mark.parametrize(("slots", "adapters", "clients"), [(8, 12, 64), (1, 2, 2), (1, 3, 8), (4, 8, 32)])
@pytest.mark.parametrize("seed", range(3))
def test_live_streams_do_not_run_dry(slots, adapters, clients, seed):
    rng, turns, now, ended = random.Random(seed), Turns(slots), 0.0, 0

    def stream():
        return {"key": rng.randrange(adapters), "left": rng.randint(30, 125), "made": 0, "began": math.inf}

    streams = [stream() for _ in range(clients)]
    while ended < 4 * clients:
        before = set(turns.slots)
        turns.next_step((one["key"], one["began"] + one["made"] * FRAME - now) for one in streams)
        now += STEP + UPLOAD * len(turns.slots.keys() - before)
        for one in streams:
            assert now <= one["began"] + delivered(one["made"]) * FRAME
            if one["key"] in turns.slots:
                one |= {"left": one["left"] - 1, "made": one["made"] + 1, "began": min(one["began"], now)}
            if not one["left"]:
                one |= stream()
                ended += 1
