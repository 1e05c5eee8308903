"""`Call`: one request in flight, as every frontend sees it."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from omni_core import InvalidRequestError, SamplingParams, UnavailableError
from omni_core.orchestrator import AdmissionPolicy, OpenRequest, Orchestrator, Stream
from omni_core.outputs import Audio, Finished, Output
from omni_core.request import Plan, Request
from omni_entrypoints.config.keys import FrontendOptions
from omni_entrypoints.engine import segments
from omni_entrypoints.engine.feeder import SegmentFeeder, for_sample
from omni_entrypoints.engine.merge import merged
from omni_entrypoints.engine.speech_times import SpeechTimer, SpeechTimes
from omni_entrypoints.inputs.chat import with_system
from omni_entrypoints.telemetry import stats
from omni_entrypoints.telemetry.observer import RequestObserver
from omni_entrypoints.threads import offload, planning_seconds
from omni_entrypoints.voices import Voices


class OutputEvent(NamedTuple):
    sample: int
    stage: str
    chunk: Output
    weight_version: int | str


def join(chunks: Sequence[Audio]) -> Audio:
    """One chunk, in memory of its own, that holds all of `chunks`."""
    samples = np.concatenate([np.zeros(0, np.float32), *(chunk.samples for chunk in chunks)])
    codes = [chunk.codes for chunk in chunks if chunk.codes is not None]
    logprobs = [chunk.logprobs for chunk in chunks if chunk.logprobs is not None]
    all_codes, all_logprobs = (np.concatenate(parts) if parts else None for parts in (codes, logprobs))
    return Audio(samples, all_codes, all_logprobs)


class Sample:
    """One of a request's `n` answers. It iterates over the stage names and chunks of its output stages.

    A long text is spoken in segments. `stream` is then that of the segment being read, and `plan` is the
    first one's, with the prompts of the later ones added as they are reached.
    """

    def __init__(
        self,
        request: OpenRequest,
        observer: RequestObserver,
        index: int,
        plan: Plan,
        stream: Stream,
        segmented_text: segments.SegmentedText | None,
        whole_audio: bool,
        timer: SpeechTimer | None,
    ) -> None:
        self.plan, self.stream, self.segmented_text, self.timer = plan, stream, segmented_text, timer
        self.finished: dict[str, Finished] = {}
        self._request, self._observer, self._index, self._whole_audio = request, observer, index, whole_audio
        self._new_version: int | str | None = None
        observer.submitted(index, stream)

    @property
    def complete(self) -> bool:
        return len(self.finished) == len(self.plan.legs)

    async def __aiter__(self) -> AsyncIterator[tuple[str, Output]]:
        outputs = {leg.stage for leg in self.plan.legs if leg.output}
        last = self.plan.legs[-1].stage
        held: list[Audio] = []
        async for stage, chunk in self._segments(self.segmented_text) if self.segmented_text else self.stream:
            self._observer.saw(self._index, chunk)
            if self.timer and not self.segmented_text and isinstance(chunk, Audio):
                self.timer.add(chunk.samples)
            if isinstance(chunk, Finished):
                self.finished[stage] = chunk
                if stage in outputs and stage != last:
                    yield stage, chunk
            elif self._whole_audio and not self.segmented_text and isinstance(chunk, Audio):
                held.append(chunk)
            else:
                yield stage, chunk
        if held:
            yield last, join(held)
        # Workers report in any order. The last stage's end is given last, when all counts are in.
        if self.complete:
            if self.timer and not self.segmented_text:
                await self.timer.end_segment(self.timer.text)
            yield last, self.finished[last]

    async def events(self) -> AsyncIterator[OutputEvent]:
        async for stage, chunk in self:
            version = self.stream.weight_version
            if version != self.stream.first_weight_version:
                self._new_version = version
            elif isinstance(chunk, Finished) and self._new_version is not None:
                version = self._new_version  # The last segment may have been made before an earlier one.
            yield OutputEvent(self._index, stage, chunk, version)

    async def _segments(self, text: segments.SegmentedText) -> AsyncIterator[tuple[str, Output]]:
        """All segments in order, as if they were one stream. One that has been made is taken whole, so that
        the next counts as being read while that audio is given out."""
        with closing(SegmentFeeder(self._request, self._index, text, self.stream)) as feeder:
            for said in text.texts:
                stream = self.stream
                unread: list[Audio] = []
                async for stage, chunk in stream:
                    text.note(stage, chunk)
                    feeder.heard()
                    if self.timer and isinstance(chunk, Audio):
                        self.timer.add(chunk.samples)
                    if isinstance(chunk, Audio) and (
                        self._whole_audio or (stream.ended and not stream.error)
                    ):
                        unread.append(chunk)
                    elif not isinstance(chunk, Finished):
                        yield stage, chunk
                following = None if stream.aborted else await feeder.next()
                for chunk in [join(unread)] if self._whole_audio and unread else unread:
                    await asyncio.sleep(0)  # Minutes of audio may be ready, and other streams share the loop.
                    if self._request.aborted:
                        return
                    (following.stream if following else stream).keep_alive()
                    yield stream.stages[-1], chunk
                if self.timer and not stream.aborted:
                    await self.timer.end_segment(said)
                if not following:
                    break
                self.stream, text.owes_pause = following.stream, following.after_pause
                self._observer.submitted(self._index, self.stream)
                self.plan.prompt_token_ids += following.prompt_token_ids
                self.plan.audio_tokens += following.audio_tokens
        if not (stream.aborted or self._request.aborted):
            for end in text.ends.items():
                yield end


class Call:
    """A request with its samples. After `start`, iterate over its one sample, or read `events` of all."""

    def __init__(
        self,
        request_id: str,
        request: OpenRequest,
        orchestrator: Orchestrator,
        voices: Voices,
        observer: RequestObserver,
        options: FrontendOptions,
    ) -> None:
        self.id = request_id
        self.samples: list[Sample] = []
        self.admitted = request.admitted
        self._request, self._orchestrator, self._voices = request, orchestrator, voices
        self._observer, self._whole_audio = observer, not options.async_chunk
        self._logprobs_mode = options.logprobs_mode

    async def start(
        self,
        request: Request,
        *,
        live: bool = False,
        speed: float | None = None,
        follows: bool = False,
        series: bool = False,
        rollouts: bool = False,
        python_api: bool = False,
        plan: Plan | None = None,
    ) -> None:
        """Plan the request and submit it. A caller that had to see the `plan` first passes it along.

        `live` audio is played as it arrives, at `speed`. Reading raises `OverloadedError` if there was no
        room in time, unless the request `follows` another in one reply, which must not break off. With
        `series`, `segmented_text.request` afterwards holds what keeps more speech in the same voice.

        A caller that takes `rollouts` has room for several samples and for the logprobs of codes. The
        `python_api` waits for room as long as it takes, and a request that is aborted before it is planned
        gets no samples.
        """
        first, *later = request.sampling
        if not rollouts and any(sampling.n > 1 for sampling in request.sampling):
            raise InvalidRequestError("n must be 1: send the prompt once for each sample.", "n")
        if any(sampling.n not in (1, first.n) for sampling in later):
            raise InvalidRequestError(
                f"n counts whole answers, and is set on stage 0. On later stages leave it out, or repeat "
                f"stage 0's, which is {first.n}.",
                "n",
            )
        if first.n > 1:
            request = replace(request, sampling=[first, *(replace(sampling, n=1) for sampling in later)])
        if self._logprobs_mode:
            request = replace(request, sampling=[*map(self._with_logprobs_mode, request.sampling)])
        request = await self._voices.resolve(with_system(self._orchestrator.pipeline.system_prompt, request))
        begin = partial(self._plan, request, series, skip_if_aborted=python_api)
        # Not for every request: the many requests of a batch would together hold up the loop.
        is_urgent = live or request.transcription is not None
        is_quick, segmented_text = is_urgent and self._orchestrator.is_quick(request), None
        if plan is None:
            if (planned := begin() if is_quick else await offload(planning_seconds(request), begin)) is None:
                return
            plan, segmented_text = planned
        if not rollouts and (stage := self.scored_stage(plan)):
            message = f"This reply has no place for logprobs of stage '{stage}'. Leave them out."
            raise InvalidRequestError(message, "logprobs")
        live &= not self._whole_audio and self._speaks(plan)
        refusable, speed = not (follows or python_api), max(speed or 1, 1) if live else 1
        policy = AdmissionPolicy(live, refusable, continuation=live and follows, speed=speed)
        plans = [for_sample(plan, index) for index in range(first.n)] if rollouts else [plan]
        speech = request.speech if request.speech and request.speech.times else None
        timers = [SpeechTimer(self._orchestrator, speech) if speech else None for _ in plans]
        streams = self._request.submit(plans, policy, has_more=bool(segmented_text and segmented_text.left))
        for index, (own, stream, timer) in enumerate(zip(plans, streams, timers, strict=True)):
            text = segmented_text and segmented_text.fork()
            sample = Sample(self._request, self._observer, index, own, stream, text, self._whole_audio, timer)
            self.samples.append(sample)

    def __aiter__(self) -> AsyncIterator[tuple[str, Output]]:
        return aiter(self.samples[0])

    async def audio(self) -> AsyncIterator[np.ndarray]:
        """Only the audio samples, for a frontend that can report an abort only by failing."""
        async for _, chunk in self:
            if isinstance(chunk, Audio):
                yield chunk.samples
        self.require_complete()

    def events(self) -> AsyncGenerator[list[OutputEvent], None]:
        """The chunks of all samples, as many at a time as have arrived."""
        return merged([sample.events() for sample in self.samples])

    async def times(self) -> SpeechTimes:
        """With `Speech.times`: the first sample's, once all its audio has been read."""
        assert self.samples[0].timer
        return await self.samples[0].timer.times()

    def abort(self) -> None:
        self._request.abort()
        self._stop_timing()

    def require_complete(self) -> None:
        """For a reply that has no `finish_reason` to report an abort."""
        if not self.complete:
            raise UnavailableError(
                "The request was aborted, to pause the engine or put it to sleep. Send it again."
            )

    def scored_stage(self, plan: Plan) -> str | None:
        """The stage without output of its own that was asked for logprobs: they go with the audio."""
        inner = {spec.name for spec in self._orchestrator.pipeline.numbered if not spec.output}
        asked = (leg.stage for leg in plan.legs if leg.sampling and leg.sampling.logprobs is not None)
        return next((stage for stage in asked if stage in inner), None)

    def record(self) -> stats.Record:
        return self._observer.record(self.numbered)

    def close(self, error: BaseException | None) -> None:
        """Report how the request ended."""
        self._stop_timing()
        if self.complete:
            self._observer.completed(self.finished[self.plan.legs[-1].stage].reason, self.numbered, error)
        else:
            self._observer.broke_off(self.aborted, error)

    @property
    def plan(self) -> Plan:
        """The first sample's, as are `stream`, `segmented_text` and `finished`."""
        return self.samples[0].plan

    @property
    def stream(self) -> Stream | None:
        return self.samples[0].stream if self.samples else None

    @property
    def segmented_text(self) -> segments.SegmentedText | None:
        return self.samples[0].segmented_text if self.samples else None

    @property
    def is_long(self) -> bool:
        """Before it is read: whether its text has several segments."""
        return bool(self.segmented_text and self.segmented_text.left)

    @property
    def finished(self) -> dict[str, Finished]:
        return self.samples[0].finished

    @property
    def aborted(self) -> bool:
        """Whether `abort`, a pause or a sleep ended any sample."""
        return self._request.aborted or any(sample.stream.aborted for sample in self.samples)

    @property
    def complete(self) -> bool:
        return bool(self.samples) and all(sample.complete for sample in self.samples)

    @property
    def totals(self) -> dict[str, Finished]:
        """The stages' ends so far, with the tokens of all samples and the time of the slowest."""
        totals: dict[str, Finished] = {}
        for sample in self.samples:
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

    def _with_logprobs_mode(self, sampling: SamplingParams) -> SamplingParams:
        is_open = sampling.logprobs is not None and sampling.logprobs_mode is None
        return replace(sampling, logprobs_mode=self._logprobs_mode) if is_open else sampling

    def _stop_timing(self) -> None:
        for sample in self.samples:
            if sample.timer:
                sample.timer.close()

    def _speaks(self, plan: Plan) -> bool:
        stages = self._orchestrator.pipeline.stages
        return any(spec.name == plan.legs[-1].stage and spec.output == "audio" for spec in stages)

    def _plan(
        self, request: Request, series: bool, skip_if_aborted: bool
    ) -> tuple[Plan, segments.SegmentedText | None] | None:
        """An abort may come while the request waits for a thread."""
        if skip_if_aborted and self._request.aborted:
            return None
        return segments.begin(self._orchestrator, request, series)
