"""Dense Llama, Qwen2 and Qwen3 language models: one stage, the thinker."""

from omni_core.deployment import Deployment
from omni_core.pipeline import Family, Files, Pipeline, deferred
from omni_core.sampling import SamplingParams
from omni_models.processing.validate import CHAT_FIELDS, NO_MEDIA, refuse_media_options
from omni_models.text.thinker import fetch_thinker, read_thinker, thinker_spec

__all__ = ["family"]

_ADVICE = "Use it as the thinker of the model 'cascade' to give it"
REFUSALS = dict.fromkeys(("speech", "voice"), f"This model only writes text. {_ADVICE} a voice.")
REFUSALS |= NO_MEDIA | {"audio": f"This model takes no audio. {_ADVICE} ears."}


class TextFamily(Family):
    def fetch(self, model: str, deployment: Deployment) -> Files:
        refuse_media_options(deployment)
        return fetch_thinker(model, deployment)

    def pipeline(self, files: Files, deployment: Deployment) -> Pipeline:
        config = read_thinker(files, deployment)
        sampling = config.generation.over(SamplingParams(max_tokens=None))
        return Pipeline(
            stages=(thinker_spec(config, sampling),),
            processor=deferred("omni_models.text.processor:TextProcessor", config, deployment),
            accepts=CHAT_FIELDS,
            refusals=REFUSALS,
        )


family = TextFamily()
