"""Which first codes stand for silence. They differ by checkpoint, so the codec is asked."""

import torch

from omni_core.stage import StageContext
from omni_core.weights import load_model
from omni_models.qwen3_tts.cloning import SAMPLE_RATE
from omni_models.qwen3_tts.config import Config
from omni_models.qwen3_tts.encoder import codec_checkpoint
from omni_models.qwen3_tts.mimi import Mimi

LEVELS_DBFS = (-80, -70, -60, -50)
"""The levels of noise that count as silence, up to that of a quiet room."""
SLOPES = (0.0, 0.5, 1.0)
"""The powers of the frequency by which the amplitude of white, pink and brown noise falls."""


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
    """`[vocab]`. It follows the encoder stage's weights through an update."""
    return load_model(lambda: Silence(config), codec_checkpoint(config), context, torch.float32).mask
