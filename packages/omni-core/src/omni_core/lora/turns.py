"""Decides which adapters have the slots, when requests have more of them than `max_loras`.

A request whose adapter has no slot keeps its KV cache, and sits out steps. It holds up nobody else.
"""

from collections.abc import Iterable

TURN_STEPS = 16
"""An adapter that is in use keeps its slot for so many steps, since a change costs an upload."""


class Turns:
    def __init__(self, count: int) -> None:
        self.slots: dict[int, int] = {}
        """The slot of each adapter that has one, by its key. The one that has had it longest is first."""
        self._count, self._step = count, 0
        self._since: dict[int, int] = {}
        self._used: dict[int, int] = {}
        """The step at which each got its slot, and the last step that wanted it."""
        self._waiting: dict[int, None] = {}
        """The adapters that are wanted and have no slot. The one that has waited longest is first."""

    def next_step(self, wanted: Iterable[int | None]) -> None:
        """Give out the slots for a step, given the adapters of the requests that could run in it."""
        self._step += 1
        keys = dict.fromkeys(key for key in wanted if key is not None)
        self._used |= dict.fromkeys(keys.keys() & self.slots.keys(), self._step)
        self._waiting = {key: None for key in self._waiting | keys if key in keys and key not in self.slots}
        for key in list(self._waiting):
            if not self.take_spare(key):
                oldest = next(iter(self.slots))
                if self._step - self._since[oldest] < TURN_STEPS:
                    break
                self._give(key, self._take_back(oldest))
                self._waiting[oldest] = None
            del self._waiting[key]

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

    def _give(self, key: int, slot: int) -> None:
        self.slots[key], self._since[key], self._used[key] = slot, self._step, self._step

    def _take_back(self, key: int) -> int:
        del self._since[key], self._used[key]
        return self.slots.pop(key)
