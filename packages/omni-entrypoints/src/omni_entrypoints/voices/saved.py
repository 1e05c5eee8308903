"""Saved voices as one engine speaks them: from memory, else from the folder, else from its encoder."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec
import numpy as np
from msgspec.structs import replace

from omni_core import InvalidRequestError, OmniError, UnavailableError
from omni_core.cache import ByteCache
from omni_core.orchestrator import Orchestrator
from omni_core.outputs import VoiceEncoding
from omni_core.pipeline import Cloner
from omni_core.request import Clip, Plan, Request, Speech
from omni_entrypoints.threads import PER_SAMPLE, decoders, offload, source_seconds
from omni_entrypoints.voices.record import FIELDS, Record, decode_sample, fold
from omni_entrypoints.voices.store import Encoding, Store

CACHE_BYTES = 64 << 20
log = logging.getLogger("omni")


class EncodingInterruptedError(UnavailableError):
    """A pause, a sleep or a weight update interrupted an encoding."""


class Encoder:
    def __init__(self, orchestrator: Orchestrator, cloner: Cloner) -> None:
        self._orchestrator, self._cloner = orchestrator, cloner
        self._known = -1, ""
        """A count of weight updates, and the fingerprint after that many."""

    @property
    def may_change(self) -> bool:
        """Whether a request that comes now may have to wait, and then run on other weights."""
        return self._orchestrator.status().may_change

    @property
    def _updates(self) -> int:
        return self._orchestrator.status().weight_updates

    async def fingerprint(self) -> str:
        updates, known = self._known
        if updates == self._updates:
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
        updates, stream = self._updates, self._orchestrator.submit(plan)
        try:
            chunks = [chunk async for _, chunk in stream]
        finally:
            stream.abort()
        if stream.aborted or updates != self._updates:
            raise EncodingInterruptedError(
                "A pause, a sleep or a weight update interrupted the encoding. Send it again."
            )
        [made] = (chunk for chunk in chunks if isinstance(chunk, VoiceEncoding))
        self._known = updates, made.fingerprint
        return made


class _Ready(msgspec.Struct):
    embedding: np.ndarray
    codes: np.ndarray | None
    ref_text: str | None

    def speak(self, speech: Speech) -> Speech:
        words = _words(speech, self.ref_text) if self.codes is not None else None
        return replace(
            speech,
            voice=None,
            speaker_embedding=self.embedding,
            ref_codes=self.codes if words else None,
            ref_text=words,
            x_vector_only_mode=not words,
        )


class SavedVoices:
    def __init__(self, store: Store, encoder: Encoder) -> None:
        self._store, self._encoder = store, encoder
        self._cache = ByteCache(CACHE_BYTES)

    async def speak(self, name: str, speech: Speech) -> Speech | None:
        """The speech in that voice, if there is one."""
        if (stamp := self._store.stamp(name)) is None:
            return None
        if not self._encoder.may_change:
            with suppress(EncodingInterruptedError):
                fingerprint = await self._encoder.fingerprint()
                key = fold(name), stamp, fingerprint
                if (ready := self._cache.get(key)) is None:
                    if (ready := await self._load(name, fingerprint)) is None:
                        return None
                    self._cache.put(key, ready)
                return ready.speak(speech)
        return await self._unencoded(name, speech)

    async def add(self, record: Record, sample: bytes, content: Clip | list[float], overwrite: bool) -> None:
        try:
            fingerprint, encoding = await self._encode(content)
            await offload(0, self._checked, record, encoding)
        except InvalidRequestError as error:
            message = f"The model cannot speak in this voice: {error}"
            raise InvalidRequestError(message, FIELDS[record.embedding_source]) from None
        await asyncio.to_thread(self._store.save, record, sample, overwrite)
        await self._keep(record, fingerprint, encoding)

    async def _load(self, name: str, fingerprint: str) -> _Ready | None:
        if ready := await offload(0, self._stored, name, fingerprint):
            return ready
        if (found := await offload(0, self._store.read, name)) is None:
            return None
        record, sample = found
        with _as_voice_error(record):
            fingerprint, encoding = await self._encode(await _decoded(record, sample))
            await self._keep(record, fingerprint, encoding)
            return await offload(0, self._checked, record, encoding)

    def _stored(self, name: str, fingerprint: str) -> _Ready | None:
        """The voice, if the folder has its encoding. Every frontend does this before a voice's first audio,
        so it is one job for a thread and leaves the sample unread."""
        if (found := self._store.read(name, with_sample=False)) is None:
            return None
        record, _ = found
        if (encoding := self._store.encoding(record, fingerprint)) is None:
            return None
        with _as_voice_error(record):
            return self._checked(record, encoding)

    async def _unencoded(self, name: str, speech: Speech) -> Speech | None:
        """Attach the voice's clip to the request, to be encoded by whichever weights it runs on."""
        if (found := await offload(0, self._store.read, name)) is None:
            return None
        record, sample = found
        content = await _decoded(record, sample)
        if not isinstance(content, Clip):
            return _Ready(np.array(content), None, None).speak(speech)
        words = _words(speech, record.ref_text)
        return replace(speech, voice=None, ref_audio=content, ref_text=words, x_vector_only_mode=not words)

    async def _encode(self, content: Clip | list[float]) -> tuple[str, Encoding]:
        if isinstance(content, Clip):
            return await self._encoder.encode(content)
        return "", Encoding(np.array(content))

    def _checked(self, record: Record, encoding: Encoding) -> _Ready:
        ready = _Ready(encoding.embedding, encoding.codes, record.ref_text)
        self._encoder.check(ready.speak(Speech(text="Hi")))
        return ready

    async def _keep(self, record: Record, fingerprint: str, encoding: Encoding) -> None:
        try:
            if record.embedding_source == "audio":
                await asyncio.to_thread(self._store.keep, record, fingerprint, encoding)
        except OmniError as error:  # A folder that is read-only or full still serves its voices.
            log.warning("The voice %r will be encoded again after a restart: %s", record.name, error)


@contextmanager
def _as_voice_error(record: Record) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        message = f"This model cannot speak in the saved voice {record.name!r:.80}: {error}"
        raise InvalidRequestError(message, "voice") from None


async def _decoded(record: Record, sample: bytes) -> Clip | list[float]:
    return await decoders.run(source_seconds(sample), decode_sample, sample, record.embedding_source)


def _words(speech: Speech, saved: str | None) -> str | None:
    """The clip's transcript, or None if only the speaker embedding is to be used."""
    if speech.x_vector_only_mode:
        return None
    return speech.ref_text if (speech.ref_text or "").strip() else saved
