"""Plans a request that reads text aloud, which uses the cascade's speaker alone."""

import msgspec

from omni_core.errors import InvalidRequestError
from omni_core.request import Leg, Plan, Request, Speech
from omni_models.cascade.parts import Voice
from omni_models.processing.chat import prompt_field
from omni_models.processing.speech.plain import has_speech
from omni_models.processing.validate import check_unicode
from omni_models.text.messages import Words

MAX_SPEECH = 4096
"""Characters."""


def plan_speech(request: Request, speech: Speech, voice: Voice) -> Plan:
    if other := prompt_field(request) or next(
        (f for f in ("audio", "tools", "chat_template_kwargs", "voice") if getattr(request, f)), None
    ):
        raise InvalidRequestError(f"Give either text to read aloud or {other}, not both.", other)
    if request.modalities is not None and "audio" not in request.modalities:
        raise InvalidRequestError("Speech is audio: modalities must hold 'audio'.", "modalities")
    for name, value in msgspec.structs.asdict(speech).items():
        is_blank = value is None or (isinstance(value, str) and not value)
        if name not in ("text", "voice", "language") and not is_blank:
            raise InvalidRequestError(
                f"The cascade's Piper voice has no {name}. Leave it out, or use a Qwen3-TTS model.", name
            )
    check_choice("voice", speech.voice, ["default", voice.name])
    check_choice("language", speech.language, ["Auto", *voice.languages])
    if len(speech.text) > MAX_SPEECH:
        raise InvalidRequestError(
            f"The text has {len(speech.text)} characters; the limit is {MAX_SPEECH}. Send it in parts.",
            "input",
        )
    check_unicode(speech.text, "input")
    if not has_speech(speech.text):
        raise InvalidRequestError(
            "The text is empty, or has no letter, digit or sign to read aloud. Emoji and Markdown's marks "
            "are silent.",
            "input",
        )
    return Plan(legs=[Leg("speaker", Words(speech.text.removeprefix("\ufeff")), output=True)])


def check_choice(field: str, value: str | None, choices: list[str]) -> None:
    if value is not None and value.casefold() not in (choice.casefold() for choice in choices):
        raise InvalidRequestError(
            f"Unknown {field} {value!r:.80}. Choose one of: {', '.join(choices)}; or start with another "
            "Piper voice as the speaker's model.",
            field,
        )
