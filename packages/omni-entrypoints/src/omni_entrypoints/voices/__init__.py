"""The voices that a request may name, beyond the model's own."""

import asyncio
import logging
from contextlib import suppress

from msgspec.structs import replace

from omni_core import InvalidRequestError, OmniError
from omni_core.orchestrator import Orchestrator
from omni_core.request import Request, Speech
from omni_entrypoints.threads import decoders, offload, source_seconds
from omni_entrypoints.voices.record import Record, Source, describe
from omni_entrypoints.voices.saved import Encoder, SavedVoices
from omni_entrypoints.voices.store import Store
from omni_models.processing.voices import ALIASES, CLIENT_DEFAULT, for_alias

NO_CLONING = "Saved voices need a checkpoint that clones (task_type Base), and this one does not."
MAX_LISTED = 50
log = logging.getLogger("omni")


class Voices:
    def __init__(self, orchestrator: Orchestrator, folder: str | None) -> None:
        self._store, self._orchestrator = Store(folder), orchestrator
        self._presets = {name.lower(): name for name in orchestrator.pipeline.voices}
        cloner = orchestrator.processor.cloner
        self._saved = SavedVoices(self._store, Encoder(orchestrator, cloner)) if cloner else None
        if cloner and any(self._store.folder.glob("*.safetensors")):
            foreign = "%s holds voices in another server's format, which are not read. Save them again."
            log.warning(foreign, self._store.folder)

    async def resolve(self, request: Request) -> Request:
        """The request with a saved voice or an alias replaced by what the model needs."""
        answers = self._orchestrator.pipeline.reader > 0
        is_bare = not answers and request.speech is None and request.prompt_token_ids is None
        if self._saved and is_bare and request.prompt:
            request = replace(request, speech=Speech(text=request.prompt, voice=request.voice), voice=None)
        if (adapted := self._adapted(request)) is not None:
            return adapted
        if self._saved and request.speech:
            return replace(request, speech=await self._cloned(self._saved, request.speech))
        if self._saved and answers:
            if request.voice is None and "audio" not in (request.modalities or ["audio"]):
                return request
            saved = await self._cloned(self._saved, Speech(text="", voice=request.voice))
            return replace(request, voice=None, saved_voice=saved)
        if (speech := request.speech) and speech.voice is not None:
            return replace(request, speech=replace(speech, voice=self._own(speech.voice, speech.language)))
        if request.voice is None:
            return request
        return replace(request, voice=self._own(request.voice, request.language))

    async def listing(self) -> tuple[list[str], list[Record], list[str]]:
        """Every name that this model speaks in, the saved voices among them, and the unreadable files."""
        records, faults = await offload(0, self._store.records) if self._saved else ([], [])
        adapters = [name for name, one in self._orchestrator.loras.items() if one.is_voice]
        names = {"default", *self._presets.values(), *adapters, *(one.name for one in records)}
        return sorted(names), records, faults

    async def add(self, sample: bytes, source: Source, overwrite: bool = True, **texts: str) -> Record:
        if not self._saved:
            raise InvalidRequestError(NO_CLONING, "model")
        record, content = await decoders.run(source_seconds(sample), describe, sample, source, **texts)
        await self._saved.add(record, sample, content, overwrite)
        return record

    async def delete(self, name: str) -> bool:
        return bool(self._saved) and await asyncio.to_thread(self._store.delete, name)

    def _adapted(self, request: Request) -> Request | None:
        """The request, if an adapter brings its voice. An adapter without a name is the voice's."""
        lora, speech, loras = request.lora, request.speech, self._orchestrator.loras
        if lora is None and not loras:
            return None
        voice = ((speech.voice if speech else request.voice) or "default").lower()
        if named := next((one for one in loras.values() if one.is_voice and one.name.lower() == voice), None):
            return replace(request, lora=lora and replace(lora, name=lora.name or named.name))
        if lora and not lora.name:
            raise InvalidRequestError("lora_scale needs an adapter. Name one, or leave it out.", "lora_scale")
        if not (lora and (info := loras.get(lora.name)) and info.is_voice):
            return None
        # OpenAI's clients cannot leave the voice out.
        if voice in ("default", CLIENT_DEFAULT, *ALIASES, *(name.lower() for name in info.speakers or ())):
            return replace(request, voice=None, speech=speech and replace(speech, voice=None))
        return None

    def _own(self, name: str, language: str | None) -> str:
        """Resolve a name for a model that does not clone. Its processor refuses an unknown one."""
        wanted = name.lower()
        if wanted == "default" or wanted in self._presets:
            return name
        if wanted in ALIASES:
            pipeline = self._orchestrator.pipeline
            return for_alias(wanted, pipeline.voices, pipeline.voice_languages, language)
        if not self._saved and self._is_saved(name):
            choices = ", ".join(["default", *self._presets.values()])
            raise InvalidRequestError(
                f"{name!r:.80} is a saved voice. {NO_CLONING} It has {choices}.", "voice"
            )
        return name

    def _is_saved(self, name: str) -> bool:
        with suppress(OmniError):  # This model has no need of the folder.
            return self._store.stamp(name) is not None
        return False

    async def _cloned(self, saved: SavedVoices, speech: Speech) -> Speech:
        name = "default" if speech.voice is None else speech.voice
        is_general = name.lower() == "default" or name.lower() in ALIASES
        if speech.ref_audio is not None or speech.speaker_embedding is not None:
            if is_general or name.lower() == CLIENT_DEFAULT:  # These clients cannot leave the voice out.
                return replace(speech, voice=None)
            raise InvalidRequestError(
                f"voice is {name!r:.60}, but the request brings a voice of its own. Leave out voice, or "
                "ref_audio and speaker_embedding.",
                "voice",
            )
        if spoken := await saved.speak(name, speech) or (is_general and await saved.speak("default", speech)):
            return spoken
        if name.lower() == "default":
            return speech
        names = [f"{record.name!r:.80}" for record in (await self.listing())[1]]
        more = f" and {len(names) - MAX_LISTED} more" if len(names) > MAX_LISTED else ""
        choices = f"The saved voices are {', '.join(names[:MAX_LISTED])}{more}" if names else "None is saved"
        other = ", or leave voice out and give ref_audio" if speech.text else ""  # An answer takes no clip.
        raise InvalidRequestError(
            f"Unknown voice {name!r:.60}. This checkpoint has no preset voices. {choices}. Save one under "
            f"that name (POST /v1/audio/voices, or `omni voices add`){other}.",
            "voice",
        )
