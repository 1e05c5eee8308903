"""The settings that the 12.5 Hz talkers' code predictors and vocoders have in common."""

import math

from omni_models.layers.config import DecoderConfig


class PredictorConfig(DecoderConfig, kw_only=True):
    vocab_size: int


class FrameVocoderConfig(DecoderConfig, kw_only=True):
    codebook_size: int
    decoder_dim: int
    num_quantizers: int
    sliding_window: int
    upsample_rates: tuple[int, ...]
    upsampling_ratios: tuple[int, ...]

    @property
    def samples_per_frame(self) -> int:
        return math.prod(self.upsample_rates + self.upsampling_ratios)
