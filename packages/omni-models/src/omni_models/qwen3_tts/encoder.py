"""The encoder stage of a Base checkpoint: from a reference clip to the voice that the talker clones."""

from collections.abc import Hashable

import numpy as np
import torch

from omni_core.runners.oneshot import OneShotModel
from omni_core.stage import Job, StageContext
from omni_core.weights import Checkpoint, load_model
from omni_models.qwen3_tts.cloning import MAX_SECONDS, SAMPLE_RATE
from omni_models.qwen3_tts.config import CODEC_FOLDER, Config, SpeakerEncoderConfig
from omni_models.qwen3_tts.messages import EncoderInput, Voice
from omni_models.qwen3_tts.mimi import Mimi, MimiConfig, unused_tensors
from omni_models.qwen3_tts.speaker import SpeakerEncoder


class VoiceEncoder(OneShotModel):
    def __init__(self, speaker: SpeakerEncoder, codec: Mimi, device: torch.device) -> None:
        self.speaker, self.codec, self.device = speaker, codec, device

    def key(self, item: EncoderInput) -> Hashable:
        return item.digest, item.wants_codes

    def largest_item(self) -> EncoderInput:
        return EncoderInput(np.zeros(MAX_SECONDS * SAMPLE_RATE, np.float32), b"", wants_codes=True)

    def run(self, item: EncoderInput) -> Voice:
        samples = torch.tensor(item.samples, device=self.device)
        codes = self.codec(samples).cpu().numpy() if item.wants_codes else None
        return Voice(self.speaker(samples).cpu().numpy(), codes)

    def deliver(self, job: Job, result: Voice) -> None:
        job.send(result)


def load_encoder(config: Config, context: StageContext) -> VoiceEncoder:
    """Always in float32: a code is the nearest of 2048 entries to a residual, which rounding changes."""
    speaker = load_model(
        lambda: SpeakerEncoder(config.model.speaker_encoder_config),
        Checkpoint(
            config.folder,
            "speaker_encoder.",
            section=("speaker_encoder_config",),
            schema=SpeakerEncoderConfig,
        ),
        context,
        torch.float32,
    )
    codec = load_model(
        lambda: Mimi(config.codec),
        Checkpoint(
            config.folder,
            "encoder.",
            unused_tensors(config.codec),
            CODEC_FOLDER,
            section=("encoder_config",),
            schema=MimiConfig,
        ),
        context,
        torch.float32,
    )
    return VoiceEncoder(speaker, codec, context.device.torch)
