"""Qwen2.5-Omni: media encoder, thinker, talker, and a vocoder made of a DiT and BigVGAN."""

from functools import partial
from typing import TYPE_CHECKING

from omni_core.deployment import Deployment
from omni_core.pipeline import Files, Pipeline, Processor, StageSpec
from omni_core.runners.frames import Frames
from omni_core.sampling import SamplingParams
from omni_models.multimodal import config as thinker_configs
from omni_models.multimodal.config import Config
from omni_models.multimodal.stages import fetch_model, speaks, thinker_alone, thinker_specs
from omni_models.qwen2_5_omni import config as configs
from omni_models.qwen2_5_omni import voices
from omni_models.qwen2_5_omni.config import MAX_CODES, SAMPLE_RATE, SpeechConfig
from omni_models.qwen2_5_omni.messages import TalkerInput, VocoderInput

if TYPE_CHECKING:
    from omni_core.stage import Stage, StageContext

__all__ = ["family"]

SYSTEM_PROMPT = (
    "You are Qwen, a virtual human developed by the Qwen Team, Alibaba Group, capable of perceiving auditory "
    "and visual inputs, as well as generating text and speech."
)
"""The model's card asks for this wherever it is to speak. The chat template's default is another."""


class Qwen25Omni:
    def fetch(self, model: str, deployment: Deployment) -> Files:
        return fetch_model(model, deployment, [voices.FILE])

    def pipeline(self, files: Files, deployment: Deployment) -> Pipeline:
        config = thinker_configs.read(files["model"], files["tokenizer"])
        sampling = SamplingParams(temperature=0.0, repetition_penalty=1.1, max_tokens=2048, seed=42)
        if not speaks(config, deployment):
            return thinker_alone(config, deployment, sampling)
        text = config.thinker.text_config
        stages = deployment.options("talker", 1), deployment.options("code2wav", 2)
        dummy = all(options.load_format == "dummy" for options in stages)
        speech = configs.read(config.folder, text.vocab_size, dummy)
        thinking = thinker_specs(config, deployment, sampling, text.num_hidden_layers)
        talker = StageSpec(
            name="talker",
            build=partial(_talker, speech),
            input=TalkerInput,
            sends=Frames,
            sampling=SamplingParams(
                temperature=0.9, top_p=0.8, top_k=40, repetition_penalty=1.05, max_tokens=MAX_CODES, seed=42
            ),
        )
        vocoder = StageSpec(
            name="code2wav", build=partial(_vocoder, speech), input=VocoderInput, output="audio"
        )
        return Pipeline(
            stages=(*thinking, talker, vocoder),
            processor=partial(_processor, config, speech, deployment),
            sample_rate=SAMPLE_RATE,
            voices=tuple(voice.name for voice in speech.voices),
            system_prompt=SYSTEM_PROMPT,
        )


# Imported late: the front needs no model code, and a worker no chat template.


def _processor(config: Config, speech: SpeechConfig, deployment: Deployment) -> Processor:
    from omni_models.qwen2_5_omni.processor import SpeakingProcessor

    return SpeakingProcessor(config, speech, deployment)


def _talker(config: SpeechConfig, context: "StageContext") -> "Stage":
    from omni_core.runners.autoregressive.runner import AutoregressiveRunner
    from omni_models.qwen2_5_omni.script import TalkerScript
    from omni_models.qwen2_5_omni.talker import load_talker

    load = partial(load_talker, config, context)
    return AutoregressiveRunner(context, load, partial(TalkerScript, config.talker))


def _vocoder(config: SpeechConfig, context: "StageContext") -> "Stage":
    from omni_models.qwen2_5_omni.token2wav import Token2WavStage

    return Token2WavStage(config, context)


family = Qwen25Omni()
