"""One request in flight, as every front sees it."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from msgspec.structs import replace

from omni_core import InvalidRequestError, UnavailableError
from omni_core.orchestrator import Stream, Terms
from omni_core.outputs import Audio, Finished, Output
from omni_core.request import Plan, Request
from omni_entrypoints import long_text, stats
from omni_entrypoints.conversation import with_system
from omni_entrypoints.engine.threads import offload, planning_seconds
from omni_entrypoints.merge import merged

if TYPE_CHECKING:
    from omni_entrypoints.async_omni import AsyncOmni


class News(NamedTuple):
    sample: int
    stage: str
    chunk: Output
    weight_version: int | str


def join(chunks: Sequence[Audio]) -> Audio:
    """One chunk, in memory of its own, that holds all of `chunks`."""
    samples = np.concatenate([np.zeros(0, np.float32), *(chunk.samples for chunk in chunks)])
    codes = [chunk.codes for chunk in chunks if chunk.codes is not None]
    logprobs = [chunk.logprobs for chunk in chunks if chunk.logprobs is not None]
    return Audio(samples, *(np.concatenate(parts) if parts else None for parts in (codes, logprobs)))


class Call:
    """`start` it, then iterate over the stage names and chunks of the stages that give output.

    For `n` samples, `start_samples` and read `news`. The call itself is then the first of them.

    A long text is spoken piece by piece. `stream` is then the newest piece's, and `plan` is the first
    one's, with the prompts of the later ones added as they start.
    """

    plan: Plan

    def __init__(self, engine: "AsyncOmni", request_id: str) -> None:
        self.id = request_id
        self.finished: dict[str, Finished] = {}
        self.stream: Stream | None = None
        self.reading: long_text.Reading | None = None
        self.on_abort: Callable[[], None] | None = None
        self._engine, self._orchestrator = engine, engine._orchestrator
        self._whole_audio = not engine._options.async_chunk
        self._aborted = False
        self._others: list[Call] = []
        self._index = 0
        """Among the samples."""
        self._arrival = time.monotonic()

    async def start(
        self, request: Request, series: bool = False, live: bool = False, follows: bool = False
    ) -> None:
        """For a front whose answers have room for neither several samples nor the logprobs of codes.

        With `series`, `reading.request` afterwards holds what keeps more speech in the same voice.
        `live` sound is played as it comes. Reading raises `OverloadedError` if there was no room in time,
        unless the request `follows` another in one reply, which must not break off.
        """
        if any(sampling.n > 1 for sampling in request.sampling):
            raise InvalidRequestError("n must be 1: send the prompt once for each sample.", "n")
        request = await self._with_defaults(request)
        begin = partial(long_text.begin, self._orchestrator, request, series)
        # Only for a listener: the many requests of a batch would together hold up the loop.
        is_quick = live and self._orchestrator.is_quick(request)
        self.plan, self.reading = begin() if is_quick else await offload(planning_seconds(request), begin)
        if self.scored_talker:
            raise InvalidRequestError(
                f"Only the Python API gives logprobs of stage '{self.scored_talker}'. Leave them out.",
                "logprobs",
            )
        live &= self._speaks and not self._whole_audio
        self._submit(0, Terms(live, refusable=not follows, under_way=live and follows))

    async def start_samples(self, request: Request, priority: int) -> None:
        """Plan once, and start as many samples as stage 0's `n` says."""
        first, *later = request.sampling
        if any(sampling.n not in (1, first.n) for sampling in later):
            raise InvalidRequestError(
                f"n counts whole answers, and is set on stage 0. On later stages leave it out, or repeat "
                f"stage 0's, which is {first.n}.",
                "n",
            )
        request = replace(request, sampling=[first, *(replace(sampling, n=1) for sampling in later)])
        request = await self._with_defaults(request)
        if (begun := await offload(planning_seconds(request), self._begin_unless_aborted, request)) is None:
            return
        plan, self.reading = begun
        self._others = [Call(self._engine, self.id) for _ in range(first.n - 1)]
        for index, sample in enumerate(self.samples):
            sample._index, sample.reading = index, self.reading and self.reading.fork()
            sample._arrival = self._arrival
            sample.plan = sample._own(plan)
            if not self._aborted:
                sample._submit(priority, Terms(), accepted=True)

    def abort(self) -> None:
        for sample in self.samples:
            sample._aborted = True
            if sample.stream is not None:
                sample.stream.abort()
        if self.on_abort:
            self.on_abort()

    async def __aiter__(self) -> AsyncIterator[tuple[str, Output]]:
        if self.stream is None:
            return
        heard = {leg.stage for leg in self.plan.legs if leg.output}
        last = self.plan.legs[-1].stage
        held: list[Audio] = []
        async for stage, chunk in self._pieces(self.reading) if self.reading else self.stream:
            self._engine._observer.saw(self, stage, chunk)
            if isinstance(chunk, Finished):
                self.finished[stage] = chunk
                if stage in heard and stage != last:
                    yield stage, chunk
            elif self._whole_audio and not self.reading and isinstance(chunk, Audio):
                held.append(chunk)
            else:
                yield stage, chunk
        if held:
            yield last, join(held)
        # Workers report in any order. The last stage's end is given last, when all counts are in.
        if self.complete:
            yield last, self.finished[last]

    async def sound(self) -> AsyncIterator[np.ndarray]:
        """Only the samples, for a front that cannot tell of an abort but by failing."""
        async for _, chunk in self:
            if isinstance(chunk, Audio):
                yield chunk.samples
        self.require_complete()

    def require_complete(self) -> None:
        """For a reply that has no `finish_reason` to tell of an abort."""
        if not self.complete:
            raise UnavailableError(
                "The request was aborted, to pause the engine or put it to sleep. Send it again."
            )

    def news(self) -> AsyncGenerator[list[News], None]:
        """The chunks of all samples, as many at a time as have come."""
        return merged([sample._news(index) for index, sample in enumerate(self.samples)])

    @property
    def samples(self) -> list["Call"]:
        return [self, *self._others]

    @property
    def aborted(self) -> bool:
        """By `abort`, or by a pause or a sleep."""
        return self._aborted or any(sample.stream and sample.stream.aborted for sample in self.samples)

    @property
    def scored_talker(self) -> str | None:
        """The stage without output of its own that was asked for logprobs: they go with the audio."""
        silent = {spec.name for spec in self._orchestrator.pipeline.numbered if not spec.output}
        asked = (leg.stage for leg in self.plan.legs if leg.sampling and leg.sampling.logprobs is not None)
        return next((stage for stage in asked if stage in silent), None)

    @property
    def complete(self) -> bool:
        return bool(self.finished) and len(self.finished) == len(self.plan.legs)

    @property
    def totals(self) -> dict[str, Finished]:
        """The ends so far, with the tokens of all samples and the time of the slowest."""
        totals = dict(self.finished)
        for sample in self._others:
            for stage, end in sample.finished.items():
                if other := totals.get(stage):
                    seconds = max(end.seconds, other.seconds)
                    end = replace(end, tokens_out=end.tokens_out + other.tokens_out, seconds=seconds)
                totals[stage] = end
        return totals

    @property
    def numbered(self) -> dict[int, Finished]:
        """`totals` by stage number."""
        stages, totals = enumerate(self._orchestrator.pipeline.numbered), self.totals
        return {number: totals[spec.name] for number, spec in stages if spec.name in totals}

    @property
    def age(self) -> float:
        return time.monotonic() - self._arrival

    def record(self) -> stats.Record:
        return self._engine._observer.record(self)

    @property
    def _speaks(self) -> bool:
        last = self.plan.legs[-1].stage
        return any(
            spec.name == last and spec.output == "audio" for spec in self._orchestrator.pipeline.stages
        )

    async def _with_defaults(self, request: Request) -> Request:
        """With its saved voice, and the model's system prompt."""
        request = with_system(self._orchestrator.pipeline.system_prompt, request)
        return await self._engine._voices.resolve(request)

    def _begin_unless_aborted(self, request: Request) -> tuple[Plan, long_text.Reading | None] | None:
        """An abort may come while the request waits for a thread."""
        return None if self._aborted else long_text.begin(self._orchestrator, request)

    def _own(self, plan: Plan) -> Plan:
        """With this sample's seeds."""
        legs = [
            replace(leg, sampling=leg.sampling and leg.sampling.for_sample(self._index)) for leg in plan.legs
        ]
        return replace(plan, legs=legs, prompt_token_ids=list(plan.prompt_token_ids))

    async def _pieces(self, reading: long_text.Reading) -> AsyncIterator[tuple[str, Output]]:
        """All pieces, as if they were one stream. The next starts as soon as one has been made, before the
        sound that lies unread is given out."""
        stream = self.stream
        assert stream is not None
        sounding, began = self.plan.legs[-1].stage, None
        while True:
            unread: list[Audio] = []
            async for stage, chunk in stream:
                began = stream.first_weight_version = stream.first_weight_version if began is None else began
                reading.note(stage, chunk)
                if isinstance(chunk, Audio) and (self._whole_audio or (stream.ended and not stream.error)):
                    unread.append(chunk)
                elif not isinstance(chunk, Finished):
                    yield stage, chunk
            following = None
            if not stream.aborted:
                reading.end_piece()
                following = await self._next_piece(reading, stream) if reading.left else None
            for chunk in [join(unread)] if self._whole_audio and unread else unread:
                if self._aborted:
                    return
                if following:
                    following.stalled = 0.0  # Its listener is still reading, though from the piece before.
                yield sounding, chunk
            if following is None:
                break
            stream = following
        if not (stream.aborted or self._aborted):
            for end in reading.ends.items():
                yield end

    async def _next_piece(self, reading: long_text.Reading, before: Stream) -> Stream | None:
        plan = self._own(await offload(0, reading.plan_next))  # A piece is short, and its stream is playing.
        if (stream := before.follow(plan, last=not reading.left)) is None:
            return None
        self._adopt(stream)
        self.plan.prompt_token_ids += plan.prompt_token_ids
        self.plan.audio_tokens += plan.audio_tokens
        return stream

    async def _news(self, index: int) -> AsyncIterator[News]:
        if self.stream is not None:
            async for stage, chunk in self:
                yield News(index, stage, chunk, self.stream.weight_version)

    def _submit(self, priority: int, terms: Terms, accepted: bool = False) -> None:
        if not self._aborted:
            stream = self._orchestrator.submit(self.plan, priority, accepted, terms, self._arrival)
            if self.reading and self.reading.left:
                stream.expect_more()
            self._adopt(stream)

    def _adopt(self, stream: Stream) -> None:
        self.stream = stream
        self._engine._observer.submitted(self, stream)
        if self._aborted:  # By another thread, which did not see this stream yet.
            stream.abort()
