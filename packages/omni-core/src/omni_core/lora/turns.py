"""Decides which adapters have the slots, when requests have more of them than `max_loras`.

A request whose adapter has no slot keeps its KV cache, and sits out steps. It holds up nobody else. A change
of a slot costs an upload, so those that wait get one at a steady rate, in order. Only an adapter whose output
is about to run dry comes sooner. The adapter that is furthest ahead of its listeners makes room.
"""

import math
from collections.abc import Iterable

TURN_STEPS = 16
"""In so many steps each slot changes hands once, unless fewer adapters wait."""
URGENT_SECONDS = 2.0
"""Output with less lead is at risk, since a vocoder holds over a second of it for its next chunk."""
HOPELESS_SECONDS = 1.0
"""Output that is further behind, as after a pause, is not being played as it is made."""


class Turns:
    def __init__(self, count: int) -> None:
        self.slots: dict[int, int] = {}
        """The slot of each adapter that has one, by its key."""
        self._count, self._step = count, 0
        self._used: dict[int, int] = {}
        """The last step that wanted each of those."""
        self._waiting: dict[int, None] = {}
        """The adapters that are wanted and have no slot. The one that has waited longest is first."""
        self._changes_due = 0.0

    def next_step(self, wanted: Iterable[tuple[int, float]]) -> None:
        """Give out the slots for a step. `wanted` has an adapter and a lead for each request that could run:
        the seconds until its output so far has been played, or infinity if it has none."""
        self._step += 1
        leads: dict[int, float] = {}
        for key, lead in wanted:
            leads[key] = min(leads.get(key, math.inf), lead if lead > -HOPELESS_SECONDS else math.inf)
        self._used |= dict.fromkeys(leads.keys() & self.slots.keys(), self._step)
        queue = [
            key for key in self._waiting | dict.fromkeys(leads) if key in leads and key not in self.slots
        ]
        self._waiting = {key: None for key in queue if not self.take_spare(key)}
        if self._waiting:
            self._change(leads)

    def take_spare(self, key: int | None) -> bool:
        """Whether an adapter can join this step: it has a slot, or gets one that the step has no use for."""
        if key is None:
            return True
        if key in self.slots:
            self._used[key] = self._step
        elif len(self.slots) < self._count:
            self._give(key, min(set(range(self._count)).difference(self.slots.values())))
        elif self._used[idle := min(self.slots, key=self._used.__getitem__)] < self._step:
            self._give(key, self._take_back(idle))
        return key in self.slots

    def forget(self, key: int) -> None:
        if key in self.slots:
            self._take_back(key)

    def _change(self, leads: dict[int, float]) -> None:
        """All slots are in use, and some adapters wait."""
        holders = sorted(self.slots, key=lambda key: -leads[key])
        self._changes_due += min(self._count, len(self._waiting)) / TURN_STEPS
        in_order = list(self._waiting)[: int(self._changes_due)]
        self._changes_due %= 1
        urgent = sorted((key for key in self._waiting if key not in in_order), key=leads.__getitem__)
        for key, holder in zip([*in_order, *urgent], holders, strict=False):
            lead = leads[key]
            # Only for twice the lead, or two would change places in every step.
            if key not in in_order and not (lead < URGENT_SECONDS and leads[holder] > lead + abs(lead)):
                break
            self._give(key, self._take_back(holder))
            del self._waiting[key]
            self._waiting[holder] = None

    def _give(self, key: int, slot: int) -> None:
        self.slots[key], self._used[key] = slot, self._step

    def _take_back(self, key: int) -> int:
        del self._used[key]
        return self.slots.pop(key)
