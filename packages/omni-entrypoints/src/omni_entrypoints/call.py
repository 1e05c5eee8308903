"""One request in flight, as every front sees it."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence

import numpy as np

from omni_core.orchestrator import Orchestrator, Stream
from omni_core.outputs import Audio, Finished, Output
from omni_core.request import Plan, Request
from omni_entrypoints import stats


def join(chunks: Sequence[Audio]) -> Audio:
    """One chunk, in memory of its own, that holds all of `chunks`."""
    samples = np.concatenate([np.zeros(0, np.float32), *(chunk.samples for chunk in chunks)])
    codes = [chunk.codes for chunk in chunks if chunk.codes is not None]
    return Audio(samples, np.concatenate(codes) if codes else None)


class Call:
    """`start` it, then iterate over the stage names and chunks of the stages that give output."""

    plan: Plan

    def __init__(self, orchestrator: Orchestrator, request_id: str, whole_audio: bool) -> None:
        self.id = request_id
        self.aborted = False
        self.finished: dict[str, Finished] = {}
        self._orchestrator = orchestrator
        self._whole_audio = whole_audio
        self._stream: Stream | None = None
        self._arrival = time.monotonic()

    async def start(self, request: Request, priority: int = 0) -> None:
        self.plan = await asyncio.to_thread(self._orchestrator.plan, request)
        if not self.aborted:
            self._stream = self._orchestrator.submit(self.plan, priority)
            if self.aborted:  # By another thread, which saw no stream yet.
                self._stream.abort()

    def abort(self) -> None:
        self.aborted = True
        if self._stream is not None:
            self._stream.abort()

    async def __aiter__(self) -> AsyncIterator[tuple[str, Output]]:
        if self._stream is None:
            return
        heard = {leg.stage for leg in self.plan.legs if leg.output}
        last = self.plan.legs[-1].stage
        held: list[Audio] = []
        async for stage, chunk in self._stream:
            if isinstance(chunk, Finished):
                self.finished[stage] = chunk
                if stage in heard and stage != last:
                    yield stage, chunk
            elif self._whole_audio and isinstance(chunk, Audio):
                held.append(chunk)
            else:
                yield stage, chunk
        # Workers report in any order. The last stage's end is given last, when all counts are in.
        if self.complete:
            if held:
                yield last, join(held)
            yield last, self.finished[last]

    @property
    def complete(self) -> bool:
        return bool(self.finished) and len(self.finished) == len(self.plan.legs)

    @property
    def numbered(self) -> dict[int, Finished]:
        """The ends so far, by stage number."""
        stages = enumerate(self._orchestrator.pipeline.numbered)
        return {number: self.finished[spec.name] for number, spec in stages if spec.name in self.finished}

    def record(self) -> stats.Record:
        return stats.request_record(self.id, time.monotonic() - self._arrival, self.numbered)
