"""Keeps the masks of a runner's requests in step with their samples, without stalling the device.

Step n+1 is launched before sample n reaches the host, so its masks cannot be known yet. Its decoder needs
none, and is launched as ever. Only its sampler is held back, while the masks are made. A request whose mask
is still missing when the decoder has ended is left out of the sampler, and repeats its row in a later step.
"""

import time
from collections.abc import Iterator
from typing import NamedTuple

from omni_core.device.device import Download
from omni_core.errors import InvalidRequestError
from omni_core.runners.autoregressive.masks import Grammars
from omni_core.runners.autoregressive.scheduler import Work
from omni_core.runners.autoregressive.sequence import Sequence
from omni_core.runners.autoregressive.step import Decoded

GRACE_SECONDS, MOST_GRACES = 0.002, 5
"""The least time that grammars have for their masks before a step goes on without their requests. It is
longer if those outnumber the requests that are kept waiting."""


class HeldStep(NamedTuple):
    """A step whose decoder has been launched, and whose sampler has not."""

    batch: list[Work]
    decoded: Decoded
    marker: Download
    """Ready when the decoder has ended."""


class Masking:
    def __init__(self, grammars: Grammars | None) -> None:
        self.sequences: dict[int, Sequence] = {}
        """The requests that have a mask."""
        self._grammars = grammars
        self._asked = 0.0
        """When the newest token was given to a grammar."""

    @property
    def is_busy(self) -> bool:
        return any(one.mask and one.mask.is_awaited for one in self.sequences.values())

    def add(self, sequence: Sequence) -> None:
        assert sequence.mask
        if sequence.mask.has_grammar:
            assert self._grammars, "a handler has a grammar, and its runner no `grammars`"
            self._grammars.open(sequence.job.id, sequence.handler.grammar)
            sequence.is_late = True
        self.sequences[sequence.job.id] = sequence

    def remove(self, request: int) -> None:
        if self.sequences.pop(request, None) and self._grammars:
            self._grammars.close(request)

    def advance(self, sequence: Sequence, token: int) -> None:
        assert sequence.mask
        sequence.mask.advance(token)
        if sequence.mask.has_grammar and self._grammars:
            self._grammars.advance(sequence.job.id, token)
            self._asked = time.monotonic()

    def poll(self) -> Iterator[tuple[Sequence, Exception]]:
        """Take the masks that are done, and give the requests whose grammar has failed."""
        for request, answer in self._grammars.poll() if self._grammars else ():
            if (sequence := self.sequences.get(request)) and sequence.mask:
                if isinstance(answer, Exception):
                    yield sequence, answer
                else:
                    sequence.mask.take(answer)
                    sequence.is_late = False

    def lacks_masks(self, batch: list[Work]) -> bool:
        return bool(self.sequences) and any(map(self._lacks_mask, batch))

    def is_overdue(self, held: HeldStep) -> bool:
        if (waited := time.monotonic() - self._asked) <= GRACE_SECONDS or not held.marker.ready():
            return False
        late = sum(map(self._lacks_mask, held.batch))
        return waited > GRACE_SECONDS * min(late / max(len(held.batch) - late, 0.1), MOST_GRACES)

    def leave_out_late(self, batch: list[Work]) -> list[Work]:
        """The batch, in which a request without its mask stops one row short of its sample."""
        amended = []
        for work in batch:
            if self._lacks_mask(work):
                work.sequence.is_late = True
                work = work._replace(rows=work.rows - 1, samples=False)
            amended.append(work)
        return amended

    def _lacks_mask(self, work: Work) -> bool:
        sequence = work.sequence
        if not (work.samples and sequence.mask and sequence.job.id in self.sequences):
            return False
        return not sequence.mask.is_ready(sequence.launched)


def dead_end(sequence: Sequence) -> InvalidRequestError | None:
    """The error for a request whose own settings leave it no id to sample."""
    sampling = sequence.job.sampling
    is_short = sequence.sampled < sampling.min_tokens
    if not (sequence.mask and sequence.mask.allows_none(sequence.end_ids if is_short else ())):
        return None
    causes = {
        "min_tokens": is_short,
        "allowed_token_ids": sampling.allowed_token_ids,
        "bad_words": sampling.bad_words,
        "the grammar": sequence.mask.has_grammar,
    }
    names = " and ".join(name for name, applies in causes.items() if applies)
    return InvalidRequestError(
        f"After {sequence.sampled} tokens, no token satisfies {names}. Relax one of them."
    )
