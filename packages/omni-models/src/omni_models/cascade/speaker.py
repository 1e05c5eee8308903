"""The speaker of a model that needs its text whole: its stages, nested in one. An answer passes them a clause
or a sentence at a time."""

import numpy as np
from msgspec.structs import asdict, replace

from omni_core.outputs import Audio, Finished, FinishReason, Text, Transcript, VoiceEncoding
from omni_core.pipeline import Pipeline
from omni_core.request import Leg, Speech
from omni_core.runners.nested import NestedRunner, Script, receive, relay
from omni_core.stage import Job, StageContext
from omni_models.cascade.messages import Manner, SpeakerInput
from omni_models.cascade.nesting import inner_stages, typed
from omni_models.cascade.speaking import speech_request
from omni_models.processing.speech.clauses import AnswerSplitter
from omni_models.processing.speech.plain import has_speech
from omni_models.processing.speech.sentences import PARAGRAPH_PAUSE


class Output:
    """Passes one request's chunks on to the caller."""

    def __init__(self, job: Job, sample_rate: int) -> None:
        self._job, self._rate = job, sample_rate
        self.text = ""
        """The answer's text that the next audio begins."""
        self.owes_pause = self.has_spoken = False

    def take(self, chunk: Text | Audio | Transcript | VoiceEncoding) -> None:
        if isinstance(chunk, Audio):
            pause = round(PARAGRAPH_PAUSE * self._rate) * (self.owes_pause and self.has_spoken)
            chunk = replace(chunk, samples=np.pad(chunk.samples, (pause, 0)), text=self.text)
            self.text, self.owes_pause, self.has_spoken = "", False, True
            self._job.made(len(chunk.samples) / self._rate)
        self._job.output(chunk)


class Speaker(NestedRunner):
    is_waited_for = True  # On a CPU, the thinker would take half of the cores from the first clause.

    def __init__(self, model: Pipeline, context: StageContext) -> None:
        super().__init__(context, inner_stages(model, context), self._speak)
        self._model, self._processor = model, model.processor()

    def _speak(self, job: Job) -> Script[None]:
        given: SpeakerInput = job.input
        output = Output(job, self._model.sample_rate)
        if given.manner:
            ends = yield from self._answer(job, given.manner, output)
        else:
            legs = typed(self._model, given.legs)
            for leg in legs:  # Each of several samples has a seed of its own.
                leg.sampling = leg.sampling and replace(leg.sampling, seed=job.sampling.seed)
            ends = [(yield from relay(legs, output.take))]
        job.finish(
            "length" if any(end.reason == "length" for end in ends) else "stop",
            tokens_in=sum(end.tokens_in for end in ends),
            tokens_out=sum(end.tokens_out for end in ends),
        )

    def _answer(self, job: Job, manner: Manner, output: Output) -> Script[list[Finished]]:
        splitter, ends = AnswerSplitter(), []
        ended: FinishReason | None = None
        while not ended:
            chunks, ended = yield from receive()
            clauses = splitter.add("".join(chunk.text for chunk in chunks))
            for text, starts_paragraph in clauses + (splitter.flush() if ended else []):
                output.text += text
                output.owes_pause |= starts_paragraph
                if has_speech(said := text.strip()):
                    # A clause that was cut without a mark should not sound like a sentence's end.
                    said += "," * (text[-1] == " " and said[-1].isalpha())
                    ends.append((yield from relay(self._plan(job, manner, said), output.take)))
        return [*ends, Finished(ended)]

    def _plan(self, job: Job, manner: Manner, text: str) -> list[Leg]:
        request = speech_request(self._model, Speech(text=text, **asdict(manner)), [job.sampling])
        return self._processor.plan(request, dict.fromkeys(self.stages, self.budget.max_model_len)).legs


def build(model: Pipeline, context: StageContext) -> Speaker:
    return Speaker(model, context)
