"""Dense Llama, Qwen2 and Qwen3 language models: one stage, the thinker."""

from omni_core.deployment import Deployment
from omni_core.pipeline import Files, Pipeline, deferred
from omni_core.sampling import SamplingParams
from omni_models.refusals import refuse_media_options
from omni_models.text.thinker import fetch_thinker, read_thinker, thinker_spec

__all__ = ["family"]


class TextFamily:
    def fetch(self, model: str, deployment: Deployment) -> Files:
        refuse_media_options(deployment)
        return fetch_thinker(model, deployment)

    def pipeline(self, files: Files, deployment: Deployment) -> Pipeline:
        config = read_thinker(files, deployment)
        sampling = config.generation.over(SamplingParams(max_tokens=None))
        return Pipeline(
            stages=(thinker_spec(config, sampling),),
            processor=deferred("omni_models.text.processor:TextProcessor", config, deployment),
        )


family = TextFamily()
