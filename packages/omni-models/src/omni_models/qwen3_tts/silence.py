"""Which first codes stand for silence. They differ by checkpoint, so the codec is asked."""

import torch

from omni_core.stage import StageContext
from omni_core.weights import load_model
from omni_models.qwen3_tts.cloning import SAMPLE_RATE
from omni_models.qwen3_tts.config import Config
from omni_models.qwen3_tts.encoder import codec_checkpoint
from omni_models.qwen3_tts.mimi import Mimi

LEVELS = (0.0, 1e-5, 1e-4, 1e-3)
"""Of noise, up to that of a quiet room."""


class Silence(Mimi):
    mask: torch.Tensor

    def __init__(self, config: Config) -> None:
        super().__init__(config.codec)
        vocab = config.model.talker_config.vocab_size
        self.register_buffer("mask", torch.empty(vocab, dtype=torch.bool), persistent=False)

    def derive(self) -> None:
        noise = torch.randn(2 * SAMPLE_RATE, generator=torch.Generator().manual_seed(0)).to(self.mask.device)
        self.mask.zero_()
        for level in LEVELS:
            self.mask[self(level * noise)[:, 0]] = True


def silent_codes(config: Config, context: StageContext) -> torch.Tensor:
    """`[vocab]`. It follows the encoder stage's weights through an update."""
    return load_model(lambda: Silence(config), codec_checkpoint(config), context, torch.float32).mask
