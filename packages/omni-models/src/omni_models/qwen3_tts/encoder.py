"""The encoder stage of a Base checkpoint: from a reference clip to the voice that the talker clones."""

import hashlib
from collections.abc import Hashable, Iterable
from functools import partial

import msgspec
import numpy as np
import torch

from omni_core.outputs import VoiceEncoding
from omni_core.runners.oneshot import Items, OneShotModel, OneShotRunner
from omni_core.stage import Job, StageContext
from omni_core.weights import Checkpoint, load_model, stored_tensors
from omni_models.qwen3_tts.cloning import MAX_SECONDS, SAMPLE_RATE
from omni_models.qwen3_tts.config import CODEC_FOLDER, Config, MimiConfig, SpeakerEncoderConfig
from omni_models.qwen3_tts.messages import EncoderInput, Voice
from omni_models.qwen3_tts.mimi import Mimi, unused_tensors
from omni_models.qwen3_tts.speaker import SpeakerEncoder

LEVELS_DBFS = (-80, -70, -60, -50)
"""The levels of noise that count as silence, up to that of a quiet room."""
SLOPES = (0.0, 0.5, 1.0)
"""The powers of the frequency by which the amplitude of white, pink and brown noise falls."""


class _Items(Items):
    """A request's items. None asks for the fingerprint, which is thus cached until the weights change."""

    def begin(self) -> Iterable[EncoderInput | None]:
        if self.job.input.for_saving:
            yield None
        if len(self.job.input.samples):
            yield self.job.input


class VoiceEncoder(OneShotModel):
    def __init__(self, config: Config, speaker: SpeakerEncoder, codec: Mimi, device: torch.device) -> None:
        self.speaker, self.codec, self.device = speaker, codec, device
        self._settings = config.model.speaker_encoder_config, config.codec.encoder_config

    def items(self, job: Job) -> Items:
        return _Items(job)

    def key(self, item: EncoderInput | None) -> Hashable:
        return (item.digest, item.wants_codes) if item else "fingerprint"

    def largest_item(self) -> EncoderInput:
        return EncoderInput(np.zeros(MAX_SECONDS * SAMPLE_RATE, np.float32), b"", wants_codes=True)

    def run(self, item: EncoderInput | None) -> Voice | str:
        if item is None:
            return self._fingerprint()
        samples = torch.tensor(item.samples, device=self.device)
        codes = self.codec(samples).cpu().numpy() if item.wants_codes else None
        return Voice(self.speaker(samples).cpu().numpy(), codes)

    def deliver(self, job: Job, result: Voice | str) -> None:
        if isinstance(result, str):
            job.input.fingerprint = result
            if not len(job.input.samples):
                job.output(VoiceEncoding(result))
        elif job.input.for_saving:
            job.output(VoiceEncoding(job.input.fingerprint, result.speaker, result.codes))
        else:
            job.send(result)

    def _fingerprint(self) -> str:
        """A hash of the weights in memory, which after an update may be in no file."""
        digest = hashlib.sha256(msgspec.json.encode(self._settings))
        for model in (self.speaker, self.codec):
            for _, tensor in sorted(stored_tensors(model).items()):
                digest.update(tensor.detach().cpu().contiguous().numpy().data)
        return digest.hexdigest()[:32]


def load_encoder(config: Config, context: StageContext) -> VoiceEncoder:
    """Load in float32: a code is the nearest of 2048 entries to a residual, which rounding changes."""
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
    codec = load_model(lambda: Mimi(config.codec), codec_checkpoint(config), context, torch.float32)
    return VoiceEncoder(config, speaker, codec, context.device.torch)


def codec_checkpoint(config: Config) -> Checkpoint:
    return Checkpoint(
        config.folder,
        "encoder.",
        unused_tensors(config.codec),
        CODEC_FOLDER,
        owner="encoder",
        section=("encoder_config",),
        schema=MimiConfig,
    )


def build(config: Config, context: StageContext) -> OneShotRunner:
    return OneShotRunner(context, partial(load_encoder, config, context))


def quiet_clips() -> torch.Tensor:
    """`[clips, samples]`: a second of digital silence, and of each noise at each level."""
    white = torch.randn(SAMPLE_RATE, generator=torch.Generator().manual_seed(0))
    spectrum = torch.fft.rfft(white)
    frequencies = torch.arange(len(spectrum)).clamp(min=1)
    noises = [torch.fft.irfft(spectrum / frequencies**slope) for slope in SLOPES]
    scaled = [
        10 ** (dbfs / 20) * noise / noise.square().mean().sqrt() for noise in noises for dbfs in LEVELS_DBFS
    ]
    return torch.stack([torch.zeros(SAMPLE_RATE), *scaled])


class Silence(Mimi):
    mask: torch.Tensor

    def __init__(self, config: Config) -> None:
        super().__init__(config.codec)
        vocab = config.model.talker_config.vocab_size
        self.register_buffer("mask", torch.empty(vocab, dtype=torch.bool), persistent=False)

    def derive(self) -> None:
        self.mask.zero_()
        for clip in quiet_clips().to(self.mask.device):
            self.mask[self(clip)[:, 0]] = True


def silent_codes(config: Config, context: StageContext) -> torch.Tensor:
    """A mask `[vocab]` of the first codes that stand for silence. They differ by checkpoint, so the codec is
    asked. The mask follows the encoder stage's weights through an update."""
    return load_model(lambda: Silence(config), codec_checkpoint(config), context, torch.float32).mask
