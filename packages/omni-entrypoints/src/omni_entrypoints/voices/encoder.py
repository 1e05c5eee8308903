"""Encodes voices with the model, and tracks the fingerprint of its encoder's weights."""

import numpy as np

from omni_core import UnavailableError
from omni_core.orchestrator import Orchestrator
from omni_core.outputs import VoiceEncoding
from omni_core.pipeline import Cloner
from omni_core.request import Clip, Plan, Request, Speech
from omni_entrypoints.threads import PER_SAMPLE, offload
from omni_entrypoints.voices.store import Encoding


class EncodingInterruptedError(UnavailableError):
    """A pause, a sleep or a weight update interrupted an encoding."""


class Encoder:
    def __init__(self, orchestrator: Orchestrator, cloner: Cloner) -> None:
        self._orchestrator, self._lifecycle, self._cloner = orchestrator, orchestrator.lifecycle, cloner
        self._known = -1, ""
        """A count of weight updates, and the fingerprint after that many."""

    @property
    def may_change(self) -> bool:
        """Whether a request that comes now may have to wait, and then run on other weights."""
        lifecycle = self._lifecycle
        return lifecycle.is_paused or lifecycle.is_sleeping or lifecycle.is_changing

    async def fingerprint(self) -> str:
        updates, known = self._known
        if updates == self._lifecycle.weights.count:
            return known
        return (await self._run(self._cloner.plan(None))).fingerprint

    async def encode(self, clip: Clip) -> tuple[str, Encoding]:
        """Encode a clip. Returns the fingerprint of the weights used, and the encoding."""
        plan = await offload(len(clip.samples) * PER_SAMPLE, self._cloner.plan, clip)
        made = await self._run(plan)
        # Copies, so that the cache does not hold on to the whole message.
        return made.fingerprint, Encoding(np.array(made.embedding), np.array(made.codes))

    def check(self, speech: Speech) -> None:
        """Raise any error that a request for this speech would."""
        sampling = [stage.sampling for stage in self._orchestrator.pipeline.numbered]
        self._orchestrator.plan(Request(sampling=sampling, speech=speech))

    async def _run(self, plan: Plan) -> VoiceEncoding:
        updates, stream = self._lifecycle.weights.count, self._orchestrator.submit(plan)
        try:
            chunks = [chunk async for _, chunk in stream]
        finally:
            stream.abort()
        if stream.aborted or updates != self._lifecycle.weights.count:
            raise EncodingInterruptedError(
                "A pause, a sleep or a weight update interrupted the encoding. Send it again."
            )
        [made] = (chunk for chunk in chunks if isinstance(chunk, VoiceEncoding))
        self._known = updates, made.fingerprint
        return made
