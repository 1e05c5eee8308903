"""Plans the speaker's work: the speech model's own processor checks and plans all that is said."""

from collections.abc import Mapping

from msgspec.structs import replace

from omni_core.pipeline import Cloner, Pipeline
from omni_core.request import Clip, Leg, Plan, Request, Speech
from omni_core.sampling import SamplingParams
from omni_models.cascade.messages import Manner, SpeakerInput
from omni_models.cascade.synthesiser import is_fed, stage_name

PROBE = "Hello."
"""The text with which an answer's voice and settings are checked, before there is an answer."""


def speech_request(model: Pipeline, speech: Speech, sampling: list[SamplingParams]) -> Request:
    """A request for the speech model alone. The stages that `sampling` lacks have their defaults."""
    later = [stage.sampling for stage in model.numbered[len(sampling) :]]
    request = Request(sampling=[*sampling, *later], speech=speech)
    model.check(request)
    return request


class Speaking:
    def __init__(self, model: Pipeline) -> None:
        self.processor, self._model = model.processor(), model

    @property
    def cloner(self) -> Cloner | None:
        return self if self.processor.cloner else None

    def plan(self, clip: Clip | None) -> Plan:
        """As the speech model's `Cloner`."""
        assert self.processor.cloner
        return self._in_cascade(self.processor.cloner.plan(clip))

    def text(self, speech: Speech, request: Request, max_model_len: Mapping[str, int]) -> Plan:
        own = self._request(speech, request)
        return self._in_cascade(self.processor.plan(own, self._contexts(max_model_len)))

    def answer(self, request: Request, max_model_len: Mapping[str, int]) -> list[Leg]:
        """The legs that speak what the thinker writes."""
        voice = request.saved_voice or Speech(text="", voice=request.voice)
        speech = replace(
            voice, text=PROBE, language=request.language, instructions=request.voice_instructions
        )
        own, contexts = self._request(speech, request), self._contexts(max_model_len)
        if is_fed(self._model):
            return self._in_cascade(self.processor.plan_answer(own, contexts)).legs
        self.processor.plan(own, contexts)
        manner = Manner(*(getattr(speech, name) for name in Manner.__struct_fields__))
        return [Leg("speaker", SpeakerInput(manner=manner), own.sampling[0], output=True)]

    def _request(self, speech: Speech, request: Request) -> Request:
        thinking, first, *later = request.sampling
        if first.seed is None and thinking.seed is not None:  # One seed repeats the whole answer.
            first = replace(first, seed=thinking.seed)
        return replace(speech_request(self._model, speech, [first, *later]), lora=request.lora)

    def _contexts(self, max_model_len: Mapping[str, int]) -> dict[str, int]:
        return {stage.name: max_model_len[self._name(stage.name)] for stage in self._model.stages}

    def _name(self, stage: str) -> str:
        return stage_name(self._model, stage) if is_fed(self._model) else "speaker"

    def _in_cascade(self, plan: Plan) -> Plan:
        if is_fed(self._model):
            return replace(plan, legs=[replace(leg, stage=self._name(leg.stage)) for leg in plan.legs])
        sampling = next((leg.sampling for leg in plan.legs if leg.sampling), None)
        return replace(plan, legs=[Leg("speaker", SpeakerInput(plan.legs), sampling, output=True)])
