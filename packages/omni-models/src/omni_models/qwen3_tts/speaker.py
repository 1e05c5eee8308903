"""The speaker encoder: an ECAPA-TDNN that turns a clip's log-mel spectrogram into one x-vector."""

import math

import torch
import torch.nn.functional as F

from omni_models.layers.ecapa import Ecapa
from omni_models.qwen3_tts.config import SpeakerEncoderConfig

FFT, HOP = 1024, 256
MARGIN = (FFT - HOP) // 2
"""The samples that are mirrored at either end of a clip."""


def mel_filters(bands: int, rate: int) -> torch.Tensor:
    """Triangles of unit area `[bands, FFT / 2 + 1]`, evenly spaced on Slaney's scale, which is linear
    up to 1 kHz (15 mel) and logarithmic above."""
    log_step = math.log(6.4) / 27
    mels = torch.linspace(0, 15 + math.log(rate / 2000) / log_step, bands + 2, dtype=torch.float64)
    edges = torch.where(mels < 15, mels * 1000 / 15, 1000 * torch.exp((mels - 15) * log_step))[:, None]
    low, peak, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = torch.linspace(0, rate / 2, FFT // 2 + 1, dtype=torch.float64)
    triangles = torch.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clamp(min=0)
    return (triangles * 2 / (high - low)).float()


class SpeakerEncoder(Ecapa):
    window: torch.Tensor
    filters: torch.Tensor

    def __init__(self, config: SpeakerEncoderConfig) -> None:
        super().__init__(config)
        self.config = config
        self.register_buffer("window", torch.empty(FFT), persistent=False)
        self.register_buffer("filters", torch.empty(config.mel_dim, FFT // 2 + 1), persistent=False)

    def derive(self) -> None:
        self.window.copy_(torch.hann_window(FFT))
        self.filters.copy_(mel_filters(self.config.mel_dim, self.config.sample_rate))

    def forward(self, samples: torch.Tensor) -> torch.Tensor:
        """`[samples]` to `[enc_dim]`."""
        return super().forward(self.log_mel(F.pad(samples[None], (MARGIN, MARGIN), mode="reflect")[0]))

    def log_mel(self, samples: torch.Tensor) -> torch.Tensor:
        """`[samples]`, with their margins, to `[mel_dim, time]`."""
        spectrum = torch.stft(samples, FFT, HOP, window=self.window, center=False, return_complex=True)
        magnitudes = (spectrum.real.square() + spectrum.imag.square() + 1e-9).sqrt()
        return (self.filters @ magnitudes).clamp(min=1e-5).log()
