"""Qwen3-Omni: media encoder, thinker, talker with code predictor, vocoder."""

from functools import partial
from typing import TYPE_CHECKING

from omni_core.deployment import Deployment
from omni_core.pipeline import Files, Pipeline, Processor, StageSpec
from omni_core.runners.frames import Frames, StreamInput
from omni_core.sampling import SamplingParams
from omni_models.multimodal import config as thinker_configs
from omni_models.multimodal.config import DEFAULT_ANSWER_TOKENS, Config
from omni_models.multimodal.stages import fetch_model, speaks, thinker_alone, thinker_specs
from omni_models.processing.generation_config import read_generation_config
from omni_models.qwen3_omni import config as configs
from omni_models.qwen3_omni.config import MAX_FRAMES, SAMPLE_RATE, SpeechConfig
from omni_models.qwen3_omni.messages import TalkerInput

if TYPE_CHECKING:
    from omni_core.stage import Stage, StageContext

__all__ = ["family"]

THINKER_SAMPLING = SamplingParams(temperature=0.0, max_tokens=DEFAULT_ANSWER_TOKENS)
TALKER_SAMPLING = SamplingParams(
    temperature=0.9, top_k=50, repetition_penalty=1.05, max_tokens=MAX_FRAMES, seed=42
)
"""The defaults for what the checkpoint's generation_config.json leaves out."""


class Qwen3Omni:
    def fetch(self, model: str, deployment: Deployment) -> Files:
        return fetch_model(model, deployment)

    def pipeline(self, files: Files, deployment: Deployment) -> Pipeline:
        folder = files["model"]
        config = thinker_configs.read(folder, files["tokenizer"])
        sampling = config.generation.over(THINKER_SAMPLING)
        if not speaks(config, deployment):
            return thinker_alone(config, deployment, sampling)
        speech = configs.read(folder)
        thinking = thinker_specs(config, deployment, sampling, speech.talker_config.accept_hidden_layer)
        talker = StageSpec(
            name="talker",
            build=partial(_talker, folder, speech),
            input=TalkerInput,
            sends=Frames,
            options=["code_predictor"],
            sampling=read_generation_config(folder, "talker_").over(TALKER_SAMPLING),
        )
        vocoder = StageSpec(
            name="code2wav", build=partial(_vocoder, folder, speech), input=StreamInput, output="audio"
        )
        return Pipeline(
            stages=(*thinking, talker, vocoder),
            processor=partial(_processor, config, speech, deployment),
            sample_rate=SAMPLE_RATE,
            voices=tuple(sorted(speech.talker_config.speaker_id)),
        )


# Imported late: the front needs no model code, and a worker no chat template.


def _processor(config: Config, speech: SpeechConfig, deployment: Deployment) -> Processor:
    from omni_models.qwen3_omni.processor import SpeakingProcessor

    return SpeakingProcessor(config, speech, deployment)


def _talker(folder: str, config: SpeechConfig, context: "StageContext") -> "Stage":
    from omni_core.runners.autoregressive.runner import AutoregressiveRunner
    from omni_models.qwen3_omni.script import TalkerScript
    from omni_models.qwen3_omni.talker import load_talker

    load = partial(load_talker, folder, config, context)
    return AutoregressiveRunner(context, load, partial(TalkerScript, config))


def _vocoder(folder: str, config: SpeechConfig, context: "StageContext") -> "Stage":
    from omni_core.runners.generation import GenerationRunner
    from omni_models.qwen3_omni.vocoder import load_vocoder

    return GenerationRunner(context, partial(load_vocoder, folder, config.code2wav_config, context))


family = Qwen3Omni()
