"""Which of a worker's stages launches next: the one nearest an underrun.

On a GPU the stages' steps run side by side and slow each other down. So a stage that is ahead of playback may
also be held back, for the sake of a step in flight that is not.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

URGENT_SECONDS = 0.25
AHEAD_SECONDS = 0.5
ALLOWANCE_SECONDS = 0.15
"""The audio that a talker that is ahead may make during one urgent step of its thinker. With none, it would
step only as often as the thinker for as long as requests keep arriving."""
FIRST_OUTPUT_SECONDS = 0.04
"""The lead with which a lone request's stage stands still while a later one makes its first output."""


@dataclass(slots=True)
class _Step:
    lead: float
    """Seconds from its launch to its deadline. None are left for a request's first output."""
    batch: int | None
    beside: float = 0.0
    """Seconds of audio that later stages, though ahead, have launched since."""


class Picker:
    def __init__(self, stages: Sequence[str], seconds_per_step: Mapping[str, float]) -> None:
        """Only `stages` are ever held back, or waited for. They are in the pipeline's order, and
        `seconds_per_step` has the autoregressive ones."""
        self._later = {name: stages[at + 1 :] for at, name in enumerate(stages)}
        self._thinkers = {
            name: [other for other in seconds_per_step if name in self._later[other]]
            for name in seconds_per_step
        }
        self._seconds_per_step = seconds_per_step
        self._in_flight: dict[str, _Step] = {}
        self._batches: dict[str, int | None] = {}

    def pick(self, deadlines: Mapping[str, float], now: float) -> str | None:
        free = (name for name, deadline in deadlines.items() if not self._is_held(name, deadline - now))
        return min(free, key=deadlines.__getitem__, default=None)

    def launched(self, name: str, lead: float, batch: int | None) -> None:
        if batch != 0:
            self._in_flight[name], self._batches[name] = _Step(lead, batch), batch
            for step in self._urgent_before(name, lead):
                step.beside += self._seconds_per_step[name]

    def rested(self, name: str) -> None:
        """The stage has no step in flight."""
        self._in_flight.pop(name, None)

    def _is_held(self, name: str, lead: float) -> bool:
        if lead > FIRST_OUTPUT_SECONDS and self._batches.get(name) == 1:
            later = filter(None, map(self._in_flight.get, self._later.get(name, ())))
            if any(step.batch == 1 and step.lead <= 0 for step in later):
                return True
        return any(step.beside >= ALLOWANCE_SECONDS for step in self._urgent_before(name, lead))

    def _urgent_before(self, name: str, lead: float) -> list[_Step]:
        """The steps in flight that a stage with this lead yields to."""
        steps = map(self._in_flight.get, self._thinkers.get(name, ()) if lead > AHEAD_SECONDS else ())
        return [step for step in steps if step and step.lead < URGENT_SECONDS]
