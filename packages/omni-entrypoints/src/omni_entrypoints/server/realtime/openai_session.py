"""A session's configuration: how an update changes it, and how it is shown to the client."""

import functools
import logging
from dataclasses import replace

import msgspec

from omni_core import InvalidRequestError
from omni_core.request import Lora
from omni_entrypoints.server.context import choose_model
from omni_entrypoints.server.http.endpoint import Json
from omni_entrypoints.server.realtime import openai_shapes as shapes
from omni_entrypoints.server.realtime import turn_model
from omni_entrypoints.server.realtime.channel import Refusal
from omni_entrypoints.server.realtime.dialogue import Dialogue, ReplyConfig
from omni_entrypoints.server.realtime.history import new_id
from omni_entrypoints.server.realtime.microphone import Detection
from omni_entrypoints.server.realtime.openai_shapes import SessionOptions, TranscriptionOptions
from omni_entrypoints.server.settings import Settings
from omni_models.processing.smart_turn import SmartTurn

READ_ONLY = ("id", "object", "expires_at")
"""Fields that an update ignores, because a client may send back the session that it was given."""
WITHOUT_DETECTION = ("gpt-live-transcribe", "gpt-realtime-whisper")
"""OpenAI turns detection off for these transcribers, so their clients commit and leave the field out."""
log = logging.getLogger("omni")


class SessionConfig:
    def __init__(self, dialogue: Dialogue, settings: Settings) -> None:
        self._id, self._dialogue, self._settings = new_id("sess"), dialogue, settings
        self.adapter: str | None = None
        """The one that the address names."""
        self.lora_scale: float | None = None
        self._options = self._defaults("realtime")
        self._lora: Lora | None = None
        self.turn_model: SmartTurn | None = None
        self._usable: set[str] = set()
        """The types of session that the model is known to be capable of."""

    @property
    def input(self) -> shapes.Input:
        return self._options.audio.input

    @property
    def detection(self) -> Detection | None:
        asked = self.input.turn_detection
        return asked.in_force(self.turn_model is not None) if asked else None

    @property
    def answers(self) -> bool:
        """False if the session only transcribes."""
        return isinstance(self._options, SessionOptions)

    @property
    def shown(self) -> Json:
        """The options in force, which leaves out those that are taken and have no effect."""
        shown: Json = msgspec.to_builtins(self._options)
        asked = self.input.turn_detection
        detection = asked.shown(self.turn_model is not None) if asked else None
        shown["audio"]["input"] |= {"turn_detection": detection, "noise_reduction": None}
        if not self.answers:
            return shown | {"id": self._id, "object": "realtime.transcription_session"}
        return shown | {"id": self._id, "object": "realtime.session"}

    async def checked(self, changes: Json) -> SessionOptions | TranscriptionOptions:
        """The options after an update. Raises what a turn with them would, and changes nothing."""
        kind = changes.get("type") or self._options.type
        old = self._options if kind == self._options.type else self._defaults(kind)
        writable = {k: v for k, v in changes.items() if k not in READ_ONLY}
        merged = shapes.patched(msgspec.to_builtins(old), writable)
        options = shapes.convert(merged, type(old), "session")
        await self._require_capable(options.type)
        heard = options.audio.input
        if isinstance(options, SessionOptions):
            lora = self._lora_of(options)
            options.tracing = None  # Nothing reads it, and its metadata would grow with each update.
            # Clients send tools and tool_choice in separate updates, so only a response needs them to agree.
            await self._check_reply(replace(options.reply_config, must_call=False, lora=lora))
        else:
            heard.transcription = heard.transcription or shapes.Transcription()
            given = (changes.get("audio") or {}).get("input") or {}
            model = (given.get("transcription") or {}).get("model") or ""
            if model.startswith(WITHOUT_DETECTION) and "turn_detection" not in given:
                heard.turn_detection = None
        if heard.transcription:
            await self._check_transcription(heard.transcription)
        return options

    async def apply(self, options: SessionOptions | TranscriptionOptions) -> None:
        self._lora = self._lora_of(options) if isinstance(options, SessionOptions) else None
        self._options, heard = options, options.audio.input
        transcription = heard.transcription or shapes.Transcription()
        self._dialogue.hints = transcription.hints
        self._dialogue.recogniser_lora = self._recogniser_lora(transcription.model)
        if heard.turn_detection and heard.turn_detection.type == "semantic_vad":
            self.turn_model = await turn_model.loader(self._settings.turn_model).get()
        if heard.noise_reduction:
            log_once(
                "There is no noise filter, so realtime sessions with noise_reduction hear the audio as sent."
            )

    def for_response(self, changes: Json) -> shapes.ResponseOptions:
        if not isinstance(self._options, SessionOptions):
            raise Refusal(
                "unsupported",
                "A transcription session makes no responses. Update session.type to realtime first.",
                "type",
            )
        inherited = {name: getattr(self._options, name) for name in shapes.Options.__struct_fields__}
        inherited["audio"] = {"output": self._options.audio.output}
        own = {key: value for key, value in changes.items() if value is not None}
        merged = shapes.patched(msgspec.to_builtins(inherited), own)
        return shapes.convert(merged, shapes.ResponseOptions, "response")

    def reply_config(self, options: shapes.ResponseOptions) -> ReplyConfig:
        return replace(options.reply_config, lora=self._lora)

    def _recogniser_lora(self, name: str | None) -> Lora | None:
        """In a session that only transcribes, the address's adapter and scale are the recogniser's."""
        engine = self._dialogue.engine
        if self.answers:
            return choose_model(engine, self._settings, name).lora
        name = name if name in engine.orchestrator.loras else self.adapter
        return choose_model(engine, self._settings, name, self.lora_scale).lora

    def _lora_of(self, options: SessionOptions) -> Lora | None:
        return choose_model(self._dialogue.engine, self._settings, options.model, self.lora_scale).lora

    def _defaults(self, kind: object) -> SessionOptions | TranscriptionOptions:
        heard = shapes.Input(turn_detection=shapes.TurnDetection())
        if kind == "transcription":
            return TranscriptionOptions(audio=shapes.InputAudio(heard))
        return SessionOptions(
            model=self.adapter or self._settings.names[0],
            output_modalities=["audio" if self._dialogue.speaks else "text"],
            audio=shapes.Audio(input=heard),
        )

    async def _require_capable(self, kind: str) -> None:
        if kind in self._usable:
            return
        try:
            await self._dialogue.check_transcription()
            if kind == "realtime":
                await self._dialogue.check(ReplyConfig(speaks=False))
        except InvalidRequestError as error:
            task = "hold a conversation" if kind == "realtime" else "transcribe"
            message = f"This model cannot {task}: serve an Omni model or the cascade. {error}"
            raise Refusal("unsupported", message, "model") from None
        self._usable.add(kind)

    async def _check_reply(self, config: ReplyConfig) -> None:
        """A speaker without a default voice fails only responses: the client may be about to name one."""
        try:
            await self._dialogue.check(config)
        except InvalidRequestError:
            if config.voice or config.voice_instructions or not await self._lacks_default_voice():
                raise
            await self._dialogue.check(replace(config, speaks=False))

    async def _lacks_default_voice(self) -> bool:
        try:
            await self._dialogue.check(ReplyConfig(speaks=self._dialogue.speaks))
        except InvalidRequestError:
            return True
        return False

    async def _check_transcription(self, asked: shapes.Transcription) -> None:
        choose_model(self._dialogue.engine, self._settings, asked.model)
        try:
            await self._dialogue.check_transcription(*asked.hints)
        except InvalidRequestError as error:
            if error.param not in ("prompt", "language"):
                raise
            field = "keywords" if error.param == "prompt" and not asked.prompt else error.param
            param = f"session.audio.input.transcription.{field}"
            raise InvalidRequestError(f"{param}: {error}", param) from None


@functools.cache
def log_once(message: str) -> None:
    log.warning(message)
