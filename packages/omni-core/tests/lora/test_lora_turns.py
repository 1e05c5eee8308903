"""Adapters that take turns in too few slots, under random load."""

import random
from collections import Counter

import pytest

from omni_core.lora.turns import TURN_STEPS, Turns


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
        turns.next_step([None, *sorted(wanted), *wanted])
        running = {key: turns.slots[key] for key in wanted & turns.slots.keys()}
        assert len(running) == min(slots, len(wanted))
        spare = rng.randrange(count)
        assert turns.take_spare(spare) == (spare in running or len(running) < slots)
        assert running.items() <= turns.slots.items()
        assert len({*turns.slots.values()} & {*range(slots)}) == len(turns.slots)
        waited = Counter({key: waited[key] + 1 for key in wanted - running.keys()})
        assert max(waited.values(), default=0) <= TURN_STEPS * -(-count // slots)


def test_a_busy_adapter_keeps_its_slot_for_a_whole_turn():
    turns, holders = Turns(1), []
    for _ in range(4 * TURN_STEPS):
        turns.next_step([7, 8, 9])
        holders += turns.slots
    assert holders == [key for key in (7, 8, 9, 7) for _ in range(TURN_STEPS)]
