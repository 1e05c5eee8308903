"""The 12.5 Hz vocoders' common half: causal upsampling from one latent a frame to audio."""

from abc import abstractmethod
from typing import Any

import torch
from torch import nn

from omni_core.device.allocator import Memory
from omni_core.kernels.conv import carry, convolve, convolve_and_carry
from omni_core.kernels.layout import StreamBatch
from omni_core.runners.vocoder.streaming import StreamingModel
from omni_models.layers.config import FrameVocoderConfig
from omni_models.layers.streaming import Conv, ConvNeXt, Snake, Stateful, Upsample, UpsampleBlock

__all__ = ["FrameVocoder"]


class FrameVocoder(StreamingModel):
    """With `trimmed`, each block drops what its first step in makes. Shapes must stay whole frames, so
    those steps are computed all the same: later layers read them as padding, and they end up in `lead`."""

    def __init__(self, config: FrameVocoderConfig, latent: int, sample_rate: int, trimmed: bool) -> None:
        super().__init__()
        self.codebooks, self.codebook_size = config.num_quantizers, config.codebook_size
        self.samples_per_frame = config.samples_per_frame
        self.seconds_per_frame = config.samples_per_frame / sample_rate
        self.upsample = nn.ModuleList(
            nn.Sequential(Upsample(latent, latent, 1, rate), ConvNeXt(latent))
            for rate in config.upsampling_ratios
        )
        width = config.decoder_dim
        self.decoder = nn.ModuleList([Conv(latent, width, 7)])
        for rate in config.upsample_rates:
            self.lead = (self.lead + trimmed) * rate
            self.decoder.append(UpsampleBlock(width, rate, self.lead))
            width //= 2
        self.decoder.extend([Snake(width), Conv(width, 1, 7, start=self.lead)])

    @abstractmethod
    def latents(self, codes: torch.Tensor, streams: StreamBatch) -> torch.Tensor:
        """`[batch, frames, codebooks]` to `[batch, frames, latent]`."""

    def allocate(self, memory: Memory, slots: int, max_frames: int) -> list[torch.Tensor]:
        layers = [module for module in self.modules() if isinstance(module, Stateful)]
        return [state for layer in layers for state in layer.allocate(memory, slots, max_frames)]

    def forward(self, codes: torch.Tensor, streams: StreamBatch) -> torch.Tensor:
        x = self.latents(codes, streams)
        for layer in (layer for pair in self.upsample for layer in pair.children()):
            x = layer(x, streams)
        layers: Any = self.decoder
        first, *blocks, snake, last = layers
        reader, *later = [*(block.reads(streams) for block in blocks), last.reads(streams, snake)]
        _, carried = convolve_and_carry(carry(x, first.reads(streams)), first.taps, reader)
        for block, reader in zip(blocks, later, strict=True):
            carried = block(carried, reader)
        return convolve(carried, last.taps)[..., 0].clamp(-1, 1)
