"""Qwen3-TTS 12 Hz: reference-audio encoder (Base only), talker with code predictor, vocoder."""

import dataclasses
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from omni_core.deployment import Deployment
from omni_core.pipeline import Files, Pipeline, Processor, StageSpec
from omni_core.runners.frames import Frames, StreamInput
from omni_core.sampling import SamplingParams
from omni_models.download import WEIGHT_FILES, Stages, fetch_checkpoint
from omni_models.qwen3_tts import config as configs
from omni_models.qwen3_tts.config import Config
from omni_models.qwen3_tts.messages import EncoderInput, TalkerInput, Voice
from omni_models.refusals import refuse_media_options

if TYPE_CHECKING:
    from omni_core.stage import Stage, StageContext

__all__ = ["family"]

ROOMY_BATCH = 512
"""The default `max_num_seqs` on a large GPU. Its slots take 2 GiB more than those of 128."""
SILENCE_BAN_FRAMES = 2
"""The default `silence_ban_frames` of a Base checkpoint. Without a transcript, a clone mostly opens with half
a second of silence. SGLang-Omni measured that two frames cut the median to 155 ms, and a third no further."""


class Qwen3TTS:
    def fetch(self, model: str, deployment: Deployment) -> Files:
        refuse_media_options(deployment)
        return fetch_checkpoint(model, deployment, _stages, [f"{configs.CODEC_FOLDER}/{WEIGHT_FILES}"])

    def pipeline(self, files: Files, deployment: Deployment) -> Pipeline:
        config = configs.read(files["model"])
        generation = config.generation
        sampling = SamplingParams(
            temperature=generation.temperature if generation.do_sample else 0.0,
            top_k=generation.top_k,
            top_p=generation.top_p,
            repetition_penalty=generation.repetition_penalty,
            min_tokens=2,
            max_tokens=None,
        )
        encoder = StageSpec(
            name="encoder",
            build=partial(_encoder, config),
            input=EncoderInput,
            sends=Voice,
            output="audio",
            numbered=False,
        )
        talker = StageSpec(
            name="talker",
            build=partial(_talker, config),
            input=TalkerInput,
            sends=Frames,
            sampling=sampling,
            options=["code_predictor", *(["silence_ban_frames"] if config.task == "Base" else [])],
        )
        vocoder = StageSpec(
            name="code2wav", build=partial(_vocoder, config), input=StreamInput, output="audio"
        )
        return Pipeline(
            stages=(encoder, talker, vocoder) if config.task == "Base" else (talker, vocoder),
            processor=partial(_processor, config, files["tokenizer"], deployment),
            sample_rate=config.codec.output_sample_rate,
            voices=tuple(sorted(config.model.talker_config.spk_id)),
            task_type=config.task,
        )


def _stages(files: Files) -> Stages:
    encoder: Stages = {"encoder": None} if configs.read(files["model"]).task == "Base" else {}
    return {**encoder, "talker": 0, "code2wav": 1}


def _batched(context: "StageContext") -> "StageContext":
    options = context.options
    if not context.is_roomy or options.max_num_seqs or options.max_num_batched_tokens:
        return context
    return dataclasses.replace(context, options=replace(options, max_num_seqs=ROOMY_BATCH))


# Imported late: the front needs no model code, and a worker no tokenizer.


def _processor(config: Config, tokenizer: str, deployment: Deployment) -> Processor:
    from omni_models.qwen3_tts.processor import SpeechProcessor

    return SpeechProcessor(config, tokenizer, deployment)


def _encoder(config: Config, context: "StageContext") -> "Stage":
    from omni_core.runners.oneshot import OneShotRunner
    from omni_models.qwen3_tts.encoder import load_encoder

    return OneShotRunner(context, partial(load_encoder, config, context))


def _talker(config: Config, context: "StageContext") -> "Stage":
    from omni_core.runners.autoregressive.runner import AutoregressiveRunner
    from omni_models.qwen3_tts.script import TalkerScript
    from omni_models.qwen3_tts.talker import load_talker

    frames = context.options.silence_ban_frames
    if frames is None:
        frames = SILENCE_BAN_FRAMES if config.task == "Base" else 0
    context = dataclasses.replace(context, options=replace(context.options, silence_ban_frames=frames))
    script = partial(TalkerScript, config, silence_ban_frames=frames)
    return AutoregressiveRunner(_batched(context), partial(load_talker, config, context), script)


def _vocoder(config: Config, context: "StageContext") -> "Stage":
    from omni_core.runners.generation import GenerationRunner
    from omni_models.qwen3_tts.vocoder import load_vocoder

    return GenerationRunner(_batched(context), partial(load_vocoder, config, context))


family = Qwen3TTS()
