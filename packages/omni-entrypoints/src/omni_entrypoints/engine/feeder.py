"""Plans and submits a long text's later segments, each as soon as the one before it has started."""

import asyncio
from typing import NamedTuple

from msgspec.structs import replace

from omni_core.orchestrator import OpenRequest, Stream
from omni_core.request import Plan
from omni_entrypoints.engine.segments import SegmentedText
from omni_entrypoints.threads import offload


class Submitted(NamedTuple):
    """What the reader needs of a segment. It is not the plan, which may hold a clip."""

    stream: Stream
    after_pause: bool
    prompt_token_ids: list[int]
    audio_tokens: int


def for_sample(plan: Plan, index: int) -> Plan:
    """A copy of a plan with one sample's seeds."""
    legs = [replace(leg, sampling=leg.sampling and leg.sampling.for_sample(index)) for leg in plan.legs]
    return replace(plan, legs=legs, prompt_token_ids=list(plan.prompt_token_ids))


class SegmentFeeder:
    """One sample's. The request table decides when a segment starts, and so how far ahead this gets."""

    def __init__(self, request: OpenRequest, sample: int, text: SegmentedText, first: Stream) -> None:
        self._request, self._sample, self._text = request, sample, text
        self._newest = first
        self._submitted: asyncio.Queue[Submitted | Exception | None] = asyncio.Queue()
        self._task: asyncio.Task[None] | None = None

    def heard(self) -> None:
        """The segment being read has output. Later ones now find its voice in the caches, and cannot delay
        the first audio. While the model is still inventing the voice, they must wait for all of it."""
        if self._task is None and self._text.left and not self._text.is_reference:
            self._task = asyncio.create_task(self._feed())

    async def next(self) -> Submitted | None:
        """The segment after the one that was read to its end. None if there is none, or after an abort."""
        if self._task is None:
            self._text.end_segment()
            return await self._submit() if self._text.left else None
        # No deadline of its own: the segment before has started, so the next is being planned at the latest.
        if isinstance(following := await self._submitted.get(), Exception):
            raise following
        return following

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    async def _feed(self) -> None:
        try:
            while self._text.left and not self._newest.aborted:
                self._submitted.put_nowait(await self._submit())
            self._submitted.put_nowait(None)
        except Exception as error:
            self._submitted.put_nowait(error)

    async def _submit(self) -> Submitted:
        after_pause = self._text.left[0].after_pause
        # As short work, since the segment before it may be playing.
        plan = for_sample(await offload(0, self._text.plan_next), self._sample)
        await self._newest.started()
        self._newest = self._request.submit_segment(self._sample, plan, has_more=bool(self._text.left))
        return Submitted(self._newest, after_pause, plan.prompt_token_ids, plan.audio_tokens)
