"""What a caller asks of a transcription, and the request and the cuts that this model needs for it."""

import math

import msgspec

from omni_core import InvalidRequestError
from omni_core.pipeline import ONLY_DRAWS, Recognition
from omni_core.request import Clip, Lora, Message, Part, Request, Transcription
from omni_entrypoints.engine.engine import Engine
from omni_models.processing.pieces import ONE_LANGUAGE, Cutting

INSTRUCTION = "Transcribe the audio into text. Write only the words that are spoken."
TRANSLATION = "Translate the speech into English. Write only the translation."
FOR_WORDS = "Use Whisper, or a recogniser with --forced-aligner"
THINKER = Recognition(takes_context=True, translates=True, logprobs=True)
"""What a model without a recogniser can be asked for."""
PHRASE_SECONDS, PHRASE_PAUSE = 15.0, 0.6
"""The longest piece, and the longest pause in it, where pieces stand in for segments."""
SEGMENT_PAUSE = 2.0
"""The longest pause in a piece where the recogniser does not tell on which side of it a word lies."""


class Options(msgspec.Struct, kw_only=True):
    language: str | None = None
    prompt: str | None = None
    translate: bool = False
    segment_times: bool = False
    word_times: bool = False
    """Only together with `segment_times`."""
    logprobs: bool = False
    stream: bool = False
    temperature: float = 0.0
    seed: int | None = None
    max_tokens: int | None = None
    """The limit for each piece."""
    lora: Lora | None = None
    cutting: dict[str, float] = {}
    """Fields of `Cutting` that the caller has set."""

    def __post_init__(self) -> None:
        self.language = self.language.lower() if self.language else None


def recognition(engine: Engine) -> Recognition:
    """What the model can do. Raises if it cannot transcribe, where that is known without a plan."""
    pipeline = engine.pipeline
    if pipeline.imaging:
        raise InvalidRequestError(ONLY_DRAWS, "model")
    if not pipeline.has_recogniser and pipeline.numbered[0].output != "text":
        raise InvalidRequestError("This model writes no text. It reads aloud at /v1/audio/speech.", "model")
    if engine.orchestrator.deployment.limit_mm_per_prompt.get("audio") == 0:
        raise InvalidRequestError("limit_mm_per_prompt allows no audio. Start without that limit.", "file")
    return pipeline.recognition or THINKER


def times_words(engine: Engine) -> bool:
    return recognition(engine).word_times or engine.aligner is not None


def check(engine: Engine, options: Options) -> None:
    """Refuse what the model cannot do."""
    can = recognition(engine)
    if language := options.language:
        if not (len(language) in (2, 3) and language.isascii() and language.isalpha()):
            raise InvalidRequestError("language must be an ISO 639 code, such as en.", "language")
        if can.languages and language not in can.languages:
            message = (
                f"This model has no language {language!r}. Choose one of: {', '.join(sorted(can.languages))}."
            )
            raise InvalidRequestError(message, "language")
    if options.prompt and not can.takes_context:
        raise InvalidRequestError("This model takes no prompt. Leave it out.", "prompt")
    if options.translate and not can.translates:
        raise InvalidRequestError("This model cannot translate. Use a multilingual Whisper model.", "model")
    if options.word_times and not can.word_times and engine.aligner:
        engine.aligner.check(language)
    if options.word_times and not times_words(engine):
        raise InvalidRequestError(f"timestamps cannot be 'word' with this model. {FOR_WORDS}.", "timestamps")


def cutting(options: Options, can: Recognition, has_aligner: bool) -> Cutting:
    seconds, pause = can.max_seconds, math.inf if options.language else ONE_LANGUAGE
    if options.segment_times and not can.word_times:
        is_timed = can.segment_times or has_aligner
        seconds, pause = (
            (seconds, SEGMENT_PAUSE) if is_timed else (min(seconds, PHRASE_SECONDS), PHRASE_PAUSE)
        )
    return Cutting(**{"max_seconds": seconds, "max_pause": pause} | options.cutting)


def request_for(engine: Engine, options: Options, can: Recognition, clip: Clip, stream: bool) -> Request:
    """Words are timed whenever segments are, if they can be: they place a segment's edges more exactly."""
    is_timed, is_asked = options.segment_times, not engine.pipeline.has_recogniser
    language = options.language
    sampling = engine.default_sampling_params_list
    changes = {
        "temperature": options.temperature,
        "seed": options.seed,
        "max_tokens": options.max_tokens,
        "logprobs": 0 if options.logprobs else None,
    }
    given = {name: value for name, value in changes.items() if value is not None}
    sampling[0] = msgspec.structs.replace(sampling[0], **given).checked()
    asked = TRANSLATION if options.translate else INSTRUCTION
    asked += f' The language has the code "{language}".' if language else ""
    asked += f" This context may help with spelling: {options.prompt}" if options.prompt else ""
    return Request(
        sampling=sampling,
        messages=[Message("user", [Part("audio"), Part("text", asked)])] if is_asked else None,
        audio=[clip],
        transcription=Transcription(
            language=language,
            context=options.prompt or None,
            translate=options.translate,
            segment_times=is_timed and can.segment_times,
            word_times=is_timed and can.word_times,
            stream=stream and not is_asked,
        ),
        modalities=["text"],
        lora=options.lora,
    )
