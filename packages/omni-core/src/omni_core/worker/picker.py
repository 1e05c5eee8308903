"""Which of a worker's stages launches next: the one nearest an underrun.

On a GPU the stages' steps run side by side and slow each other down. So a stage may also be held back, for
the sake of another's step in flight.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

URGENT_SECONDS, AHEAD_SECONDS, FAR_AHEAD_SECONDS = 0.25, 0.5, 3.0
"""Leads over playback."""
ALLOWANCE_SECONDS = 0.15
"""The audio that a talker that is ahead may make during one urgent step of its thinker, and half as much if
that step is for a first token. With none, it would step only as often as the thinker for as long as requests
keep arriving."""
ENCODER_SECONDS = 0.008
"""How long an encoder may go on launching during one step for a paced stream that is not yet ahead."""
FIRST_OUTPUT_SECONDS = 0.04
"""The lead with which a lone request's stage stands still while a later one makes its first output."""


class Decoder(Protocol):
    """A thinker or a talker. See `AutoregressiveRunner`."""

    @property
    def seconds_per_step(self) -> float: ...

    def playing_until(self) -> float: ...

    def is_sparse(self) -> bool: ...


@dataclass(slots=True)
class _Step:
    """A stage's newest step, while it is in flight."""

    began: float
    lead: float
    """Seconds from its launch to its deadline. None are left for a request's first output."""
    batch: int | None
    talked: float = 0.0
    """Seconds of audio that a talker, though ahead, has launched since."""
    encoded: float = 0.0
    """Seconds that an encoder's steps have taken since."""


class Picker:
    def __init__(
        self, stages: Sequence[str], decoders: Mapping[str, Decoder], encoders: Collection[str]
    ) -> None:
        """Only `stages` are ever held back, or waited for. They are in the pipeline's order."""
        self._later = {name: stages[at + 1 :] for at, name in enumerate(stages)}
        self._thinkers = {name: [one for one in decoders if name in self._later[one]] for name in decoders}
        self._decoders, self._encoders = decoders, encoders
        self._in_flight: dict[str, _Step] = {}
        self._batches: dict[str, int | None] = {}

    def pick(self, deadlines: Mapping[str, float], now: float) -> str | None:
        ordered = sorted(deadlines, key=deadlines.__getitem__)
        return next((name for name in ordered if not self._is_held(name, deadlines[name] - now, now)), None)

    def launched(self, name: str, deadline: float, batch: int | None, now: float) -> None:
        if batch != 0:
            self._in_flight[name], self._batches[name] = _Step(now, deadline - now, batch), batch
            for step in self._urgent_before(name, deadline - now):
                step.talked += self._decoders[name].seconds_per_step * (1 if step.lead > 0 else 2)

    def rested(self, name: str, now: float) -> None:
        """The stage has no step in flight."""
        if (ended := self._in_flight.pop(name, None)) and name in self._encoders:
            for step in self._in_flight.values():
                step.encoded += now - max(ended.began, step.began)

    def _is_held(self, name: str, lead: float, now: float) -> bool:
        if name in self._encoders:
            return self._has_encoded_enough(name, now)
        later = [step for other in self._later.get(name, ()) if (step := self._in_flight.get(other))]
        if later and name in self._decoders:
            is_lone = self._batches.get(name) == 1 and any(one.batch == 1 and one.lead <= 0 for one in later)
            if is_lone and lead > FIRST_OUTPUT_SECONDS:
                return True
            # A step costs about the same for few requests as for all.
            if lead > FAR_AHEAD_SECONDS and self._decoders[name].is_sparse():
                return True
        return any(step.talked >= ALLOWANCE_SECONDS for step in self._urgent_before(name, lead))

    def _has_encoded_enough(self, name: str, now: float) -> bool:
        """An encoder's stream has a high priority, for the sake of first audio. So a video would starve the
        others, if its steps followed each other without a break."""
        return any(
            (step := self._in_flight.get(other))
            and (name in self._in_flight or step.encoded >= ENCODER_SECONDS)
            and decoder.playing_until() < now + AHEAD_SECONDS
            for other, decoder in self._decoders.items()
        )

    def _urgent_before(self, name: str, lead: float) -> list[_Step]:
        """The steps in flight that a talker with this lead yields to."""
        steps = map(self._in_flight.get, self._thinkers.get(name, ()) if lead > AHEAD_SECONDS else ())
        return [step for step in steps if step and step.lead < URGENT_SECONDS]
