"""Plans the cascade's requests: which of the three parts each one uses. The parts plan their own inputs."""

from collections.abc import Mapping

from omni_core.deployment import Deployment
from omni_core.errors import InvalidRequestError
from omni_core.pipeline import Cloner, Pipeline, Processor, Reading
from omni_core.request import Plan, Request, Speech
from omni_models.cascade.listening import Listening
from omni_models.cascade.parts import SAMPLING, left_out
from omni_models.cascade.speaking import Speaking
from omni_models.cascade.thinker import Thinker
from omni_models.processing.chat import check_sampling, prompt_field
from omni_models.processing.validate import refuse_sampling

OF_VOICE = ("voice", "language", "voice_instructions", "saved_voice")
OF_ANSWERS = ("audio", "tools", "chat_template_kwargs", *OF_VOICE)
"""Fields of a request that is answered, beside its prompt."""
SKIPS_THINKER = (
    "Text that is read aloud skips the thinker, and so its {}. Set it on stage 1, or leave it out."
)


class CascadeProcessor(Processor):
    def __init__(
        self,
        hearing: Pipeline | None,
        thinker: Thinker | None,
        speech: Pipeline | None,
        deployment: Deployment,
    ) -> None:
        self._sampling = thinker.stage.sampling if thinker else SAMPLING
        """Stage 0's own defaults, which the other parts must not take for the caller's settings."""
        self._listening = Listening(hearing, deployment) if hearing else None
        self._thinking = thinker.planner() if thinker else None
        self._speaking = Speaking(speech) if speech else None

    @property
    def tokenizer(self) -> object:
        return self._thinking and self._thinking.tokenizer

    @property
    def transcript_tokenizer(self) -> object:
        return self._listening and self._listening.processor.transcript_tokenizer

    @property
    def calls_tools(self) -> bool:
        return self._thinking is not None and self._thinking.calls_tools

    @property
    def prefills(self) -> bool:
        return self._thinking is not None and self._thinking.prefills

    @property
    def cloner(self) -> Cloner | None:
        return self._speaking.cloner if self._speaking else None

    def reading(self, speech: Speech) -> Reading:
        return self._speaking.processor.reading(speech) if self._speaking else Reading()

    def is_quick(self, request: Request) -> bool:
        return bool(request.speech and self._speaking and self._speaking.processor.is_quick(request))

    def plan(self, request: Request, max_model_len: Mapping[str, int]) -> Plan:
        if request.transcription is not None:
            if not self._listening:
                raise left_out("listener", "file")
            return self._listening.transcription(request, self._sampling, max_model_len["listener"])
        if request.speech is not None:
            return self._read_aloud(request, request.speech, max_model_len)
        wanted = request.modalities
        if wanted is None:
            wanted = ["text", "audio"] if self._speaking else ["text"]
        if not wanted or not set(wanted) <= {"text", "audio"}:
            raise InvalidRequestError("modalities must hold 'text', 'audio' or both.", "modalities")
        spoken, named = [], next((name for name in OF_VOICE if getattr(request, name) is not None), None)
        if field := "modalities" if "audio" in wanted else named:  # A wrong voice is refused, even if unused.
            if not self._speaking:
                raise left_out("speaker", field)
            spoken = self._speaking.answer(request, max_model_len)
        if request.audio and not self._listening:
            raise left_out("listener", "audio")
        check_sampling(request.sampling[0])
        if not self._thinking:
            raise left_out("thinker", prompt_field(request) or "prompt")
        plan = self._thinking.plan(request, max_model_len["thinker"], output="text" in wanted)
        if request.audio and self._listening:
            plan.legs.insert(0, self._listening.question(request.audio, max_model_len["listener"]))
        plan.legs += spoken if "audio" in wanted else []
        return plan

    def _read_aloud(self, request: Request, speech: Speech, max_model_len: Mapping[str, int]) -> Plan:
        refuse_sampling(request.sampling[0], self._sampling, SKIPS_THINKER)
        if not self._speaking:
            raise left_out("speaker", "input")
        if other := prompt_field(request) or next(
            (name for name in OF_ANSWERS if getattr(request, name)), None
        ):
            raise InvalidRequestError(f"Give either text to read aloud or {other}, not both.", other)
        if request.modalities is not None and "audio" not in request.modalities:
            raise InvalidRequestError("Speech is audio: modalities must hold 'audio'.", "modalities")
        return self._speaking.text(speech, request, max_model_len)
