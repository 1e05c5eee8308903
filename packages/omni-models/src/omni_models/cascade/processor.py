"""Plans the cascade's requests: which of the three stages each one walks, and with what."""

from collections.abc import Mapping

import msgspec

from omni_core.deployment import Deployment
from omni_core.errors import InvalidRequestError
from omni_core.pipeline import Processor
from omni_core.request import Leg, Plan, Request, Transcription
from omni_core.sampling import SamplingParams
from omni_models.cascade.parts import SAMPLING, Voice
from omni_models.cascade.questions import Questions
from omni_models.cascade.speech_plan import check_choice, plan_speech
from omni_models.cascade.windows import listener_input
from omni_models.processing import voice_activity
from omni_models.processing.chat import Prompter, check_sampling, prompt_field
from omni_models.text.config import Config
from omni_models.text.messages import Words

HARMLESS = {"seed", "output_kind", "max_tokens", "detokenize"}
"""Sampling fields that speech honours as it is: it repeats exactly, and no token limit cuts a waveform."""


class CascadeProcessor(Processor):
    def __init__(
        self, listens: bool, config: Config | None, voice: Voice | None, deployment: Deployment
    ) -> None:
        if listens:
            voice_activity.load_model()  # While the workers load, and not at the first question.
        self._listens = listens
        self._voice = voice
        kwargs = deployment.default_chat_template_kwargs
        self._prompter = (
            Prompter(config.tokenizer_folder, config.model.vocab_size, kwargs) if config else None
        )
        self._questions = Questions(self._prompter) if self._prompter else None

    @property
    def tokenizer(self) -> object:
        return self._prompter and self._prompter.tokenizer

    @property
    def calls_tools(self) -> bool:
        return self._prompter is not None and self._prompter.calls_tools

    def plan(self, request: Request, max_model_len: Mapping[str, int]) -> Plan:
        thinking, speaking = request.sampling
        _refuse_sampling(speaking, SamplingParams())
        if request.transcription is not None:
            return self._plan_transcription(request, request.transcription)
        if request.speech is not None:
            _refuse_sampling(thinking, SAMPLING)
            if not self._voice:
                raise _left_out("speaker", "input")
            return plan_speech(request, request.speech, self._voice)
        wanted = request.modalities
        if wanted is None:
            wanted = ["text", "audio"] if self._voice else ["text"]
        if not wanted or not set(wanted) <= {"text", "audio"}:
            raise InvalidRequestError("modalities must hold 'text', 'audio' or both.", "modalities")
        if "audio" in wanted and not self._voice:
            raise _left_out("speaker", "modalities")
        if request.voice is not None:
            if not self._voice:
                raise _left_out("speaker", "voice")
            check_choice("voice", request.voice, ["default", self._voice.name])
        if request.audio and not self._listens:
            raise _left_out("listener", "audio")
        check_sampling(thinking)
        if not self._questions:
            raise _left_out("thinker", prompt_field(request) or "prompt")
        prompt = self._questions.thinker_input(request, max_model_len["thinker"])
        legs = [Leg("listener", listener_input(request.audio))] if request.audio else []
        legs.append(Leg("thinker", prompt, thinking, output="text" in wanted))
        if "audio" in wanted:
            legs.append(Leg("speaker", Words(""), output=True))
        return Plan(legs=legs, prompt_token_ids=prompt.ids, reply_prefix=prompt.reply_prefix)

    def _plan_transcription(self, request: Request, transcription: Transcription) -> Plan:
        if not self._listens:
            raise _left_out("listener", "file")
        if transcription.context:
            raise InvalidRequestError("The cascade's listener takes no prompt. Leave it out.", "prompt")
        if request.sampling[0].temperature:
            raise InvalidRequestError(
                "The cascade's listener is greedy: temperature must be 0.", "temperature"
            )
        if request.sampling[0].max_tokens != SAMPLING.max_tokens:
            raise InvalidRequestError(
                "The cascade's listener has no token limit. Leave it out.", "max_completion_tokens"
            )
        heard = listener_input(request.audio, transcription.language)
        return Plan(legs=[Leg("listener", heard, output=True)])


def _left_out(stage: str, field: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"This request needs the {stage}, which was left out (model 'none'). Start with a model for it.",
        field,
    )


def _refuse_sampling(given: SamplingParams, default: SamplingParams) -> None:
    """The speaker draws nothing, so it can honour only defaults and greedy settings."""
    neutral = (default, SamplingParams(), SamplingParams(temperature=0.0, top_k=-1))
    for name, value in msgspec.structs.asdict(given).items():
        if name not in HARMLESS and all(value != getattr(other, name) for other in neutral):
            raise InvalidRequestError(f"The cascade's Piper voice has no {name}. Leave it out.", name)
