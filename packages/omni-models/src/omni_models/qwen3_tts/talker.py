"""Qwen3-TTS's talker: a dense decoder with a text table of its own."""

import dataclasses
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from msgspec.structs import replace
from torch import nn

from omni_core.runners.autoregressive.runner import AutoregressiveRunner
from omni_core.stage import Job, StageContext
from omni_core.weights import Checkpoint, load_model
from omni_models.layers import decoder
from omni_models.layers.talker import CodecDecoder, FrameTalker, Projection
from omni_models.processing.vocabulary import read_byte_pairs
from omni_models.qwen3_tts.answer import AnswerHandler
from omni_models.qwen3_tts.config import Config, TalkerConfig
from omni_models.qwen3_tts.encoder import silent_codes
from omni_models.qwen3_tts.handler import TalkerHandler
from omni_models.qwen3_tts.messages import Voice
from omni_models.qwen3_tts.vocoder import with_default_batch
from omni_models.qwen3_tts.voice_adapters import VoiceAdapters

SILENCE_BAN_FRAMES = 2
"""The default `silence_ban_frames` of a Base checkpoint. Without a transcript, a clone mostly opens with half
a second of silence. SGLang-Omni measured that two frames cut the median to 155 ms, and a third no further."""


class TalkerDecoder(CodecDecoder):
    """The config declares three rotary axes, but they always hold the same position."""

    def __init__(self, config: TalkerConfig) -> None:
        super().__init__(config, config.vocab_size)
        self.text_embedding = nn.Embedding(config.text_vocab_size, config.text_hidden_size)


class Talker(FrameTalker):
    model: TalkerDecoder

    def __init__(self, config: Config) -> None:
        talker = config.model.talker_config
        super().__init__(
            TalkerDecoder(talker),
            talker.code_predictor_config,
            talker.num_code_groups,
            config.codec.decoder_config.codebook_size,
            talker.codec_eos_token_id,
        )
        self.shape = decoder.shape(
            talker,
            vocab=talker.vocab_size,
            id_limits=(*self.code_limits, talker.text_vocab_size),
            codebooks=talker.num_code_groups,
            seconds_per_step=config.seconds_per_frame,
        )
        self.text_projection = Projection(
            talker.text_hidden_size, talker.text_hidden_size, talker.hidden_size
        )

    def embed(self, ids: torch.Tensor) -> torch.Tensor:
        text = self.text_projection(self.model.text_embedding.weight[ids[:, -1]])
        return self.embed_codes(ids[:, :-1]) + text


def load_talker(config: Config, context: StageContext) -> Talker:
    checkpoint = Checkpoint(config.folder, "talker.", section=("talker_config",), schema=TalkerConfig)
    talker = load_model(lambda: Talker(config), checkpoint, context)
    if context.options.silence_ban_frames:
        talker.banned_at_first = silent_codes(config, context)
    return talker


def build(config: Config, context: StageContext) -> AutoregressiveRunner:
    return _runner(config, context, partial(TalkerHandler, config))


def build_for_answers(config: Config, tokenizer_folder: str, context: StageContext) -> AutoregressiveRunner:
    tokenizer = read_byte_pairs(Path(tokenizer_folder))

    def handler(job: Job, silence_ban_frames: int) -> TalkerHandler:
        if job.input.text:
            return TalkerHandler(config, job, silence_ban_frames)
        return AnswerHandler(config, lambda word: tokenizer.encode(word).ids, job, silence_ban_frames)

    return _runner(config, context, handler)


def _runner(
    config: Config, context: StageContext, make: Callable[..., TalkerHandler]
) -> AutoregressiveRunner:
    frames = context.options.silence_ban_frames
    if frames is None:
        frames = SILENCE_BAN_FRAMES if config.task == "Base" else 0
    context = dataclasses.replace(context, options=replace(context.options, silence_ban_frames=frames))
    voices, talker = None, config.model.talker_config

    def handler(job: Job) -> TalkerHandler:
        if voices and job.input.adapter_voice:
            job.input.voice = Voice(voices.speaker(job))
        return make(job, silence_ban_frames=frames)

    runner = AutoregressiveRunner(with_default_batch(context), partial(load_talker, config, context), handler)
    if runner.adapter_manager:
        voices = VoiceAdapters(runner.adapter_manager, talker.hidden_size, {*talker.spk_id})
        runner.adapter_manager = voices
    return runner
