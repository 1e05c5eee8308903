"""Any three models in a row: a recogniser listens, a language model thinks, and a speech model speaks.

Each part has a file that finds its model (`recogniser`, `thinker`, `synthesiser`) and one that plans its work
(`listening`, `thinking`, `speaking`). `listener` and `speaker` run in the worker.
"""

from dataclasses import replace

from omni_core.deployment import Deployment
from omni_core.errors import ConfigError
from omni_core.pipeline import Family, Files, Pipeline, StageSpec, deferred
from omni_models.cascade import parts, recogniser, synthesiser, thinker
from omni_models.cascade.messages import ListenerInput, SpeakerInput
from omni_models.processing.validate import CHAT_FIELDS, NO_MEDIA, refuse_media_options
from omni_models.text.messages import TextChunk, ThinkerInput

__all__ = ["family"]

STUB = deferred("omni_models.cascade.left_out:build")
NO_LISTENER = StageSpec(name="listener", build=STUB, input=ListenerInput, sends=TextChunk, numbered=False)
NO_THINKER = StageSpec(name="thinker", build=STUB, input=ThinkerInput, sampling=parts.SAMPLING)
NO_SPEAKER = StageSpec(name="speaker", build=STUB, input=SpeakerInput, cpu_only=True)
PARTS = ("listener", "thinker", "speaker")
"""The stages whose `model` setting names a part."""
VOICE_FIELDS = {"voice", "language", "voice_instructions", "saved_voice"}


class Cascade(Family):
    def fetch(self, model: str, deployment: Deployment, weights: bool = True) -> Files:
        refuse_media_options(deployment)
        models, files = parts.models(deployment), Files()
        if models.speaker:
            files |= synthesiser.fetch_files(models.speaker, deployment, weights)
        if models.thinker:
            files |= thinker.fetch_files(models.thinker, deployment)
        elif deployment.revision or deployment.tokenizer:
            raise ConfigError("revision and tokenizer apply to the thinker, which is left out. Remove them.")
        if models.listener:
            files |= recogniser.fetch_files(models.listener, deployment)
        return files

    def fetch_configs(self, model: str, deployment: Deployment) -> Files:
        return self.fetch(model, deployment, weights=False)

    def pipeline(self, files: Files, deployment: Deployment) -> Pipeline:
        models = parts.models(deployment)
        hearing = recogniser.read(files, deployment) if models.listener else None
        thinking = thinker.read(models.thinker, files, deployment) if models.thinker else None
        speech = synthesiser.read(models.speaker, files, deployment) if models.speaker else None
        stages = (
            recogniser.stage(hearing, deployment) if hearing else NO_LISTENER,
            replace(thinking.stage if thinking else NO_THINKER, sends=TextChunk, answers_only=True),
            *(synthesiser.stages(speech) if speech else [NO_SPEAKER]),
        )
        processor = "omni_models.cascade.processor:CascadeProcessor"
        pipeline = Pipeline(
            stages=tuple(
                replace(stage, options=(*stage.options, "model")) if stage.name in PARTS else stage
                for stage in stages
            ),
            processor=deferred(processor, hearing, thinking, speech, deployment),
            recognition=hearing.recognition if hearing else None,
            accepts=CHAT_FIELDS | VOICE_FIELDS | {"speech", "audio", "transcription"},
            refusals=NO_MEDIA,
        )
        if not speech:
            return pipeline
        return replace(
            pipeline,
            sample_rate=speech.sample_rate,
            voices=speech.voices,
            voice_languages=speech.voice_languages,
            task_type=speech.task_type,
        )


family = Cascade()
