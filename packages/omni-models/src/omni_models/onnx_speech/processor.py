"""Checks a text to read aloud, and chooses its voice."""

from collections.abc import Mapping, Sequence

import msgspec

from omni_core.errors import InvalidRequestError
from omni_core.pipeline import Processor, Reading
from omni_core.request import Leg, Plan, Request, Speech
from omni_core.sampling import SamplingParams
from omni_models.onnx_speech import STAGE
from omni_models.onnx_speech.messages import Passage, Voice
from omni_models.processing.speech.plain import has_speech
from omni_models.processing.validate import check_unicode, refuse_sampling
from omni_models.processing.voices import language_key

MAX_CHARACTERS = 4096


class PassageProcessor(Processor):
    def __init__(self, name: str, voices: Sequence[Voice]) -> None:
        self._name, self._voices = name, voices

    def reading(self, speech: Speech) -> Reading:
        voice = self._choose(speech)
        language = voice.locale.partition("-")[0] or None
        return Reading(by_sentence=True, spoken_form=voice.spoken_form, language=language)

    def plan(self, request: Request, max_model_len: Mapping[str, int]) -> Plan:
        if request.modalities is not None and set(request.modalities) != {"audio"}:
            raise InvalidRequestError("This model makes only audio. Leave modalities out.", "modalities")
        if request.speech and request.voice is not None:
            raise InvalidRequestError("Name the voice beside the text to read aloud.", "voice")
        refuse_sampling(request.sampling[0], SamplingParams(), f"{self._name} has no {{}}. Leave it out.")
        speech = request.speech or Speech(text=request.prompt or "", voice=request.voice)
        for name, value in msgspec.structs.asdict(speech).items():
            is_blank = value is None or (isinstance(value, str) and not value)
            if name not in ("text", "voice", "language") and not is_blank:
                raise InvalidRequestError(
                    f"{self._name} has no {name}. Leave it out, or use a Qwen3-TTS model.", name
                )
        voice = self._choose(speech)
        if len(speech.text) > MAX_CHARACTERS:
            raise InvalidRequestError(
                f"The text has {len(speech.text)} characters; the limit is {MAX_CHARACTERS}. Split it.",
                "input",
            )
        check_unicode(speech.text, "input")
        if not has_speech(speech.text):
            raise InvalidRequestError(
                "The text is empty, or has no letter, digit or sign to read aloud. Emoji and Markdown's "
                "marks are silent.",
                "input",
            )
        passage = Passage(speech.text.removeprefix("\ufeff"), self._voices.index(voice))
        return Plan(legs=[Leg(STAGE, passage, output=True)])

    def _choose(self, speech: Speech) -> Voice:
        """The voice that is named, or else the first that speaks the language."""
        name = "default" if speech.voice is None else speech.voice.casefold()
        named = [voice for voice in self._voices if voice.name.casefold() == name]
        if not named and name != "default":
            choices = ", ".join(["default", *(voice.name for voice in self._voices)])
            raise InvalidRequestError(
                f"Unknown voice {speech.voice!r:.80}. Choose one of: {choices}.", "voice"
            )
        language = "auto" if speech.language is None else language_key(speech.language)
        for voice in named or self._voices:
            if language == "auto" or language in map(language_key, voice.languages):
                return voice
        spoken = dict.fromkeys(one for voice in named or self._voices for one in voice.languages)
        who = f"The voice {named[0].name} does not speak" if named else "No voice that is loaded speaks"
        raise InvalidRequestError(
            f"{who} the language {speech.language!r:.80}. Choose one of: {', '.join(['Auto', *spoken])}; or "
            "another voice.",
            "language",
        )
