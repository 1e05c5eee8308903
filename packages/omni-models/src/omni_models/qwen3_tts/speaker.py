"""The speaker encoder: an ECAPA-TDNN that turns a clip's log-mel spectrogram into one x-vector."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from omni_models.qwen3_tts.config import SpeakerEncoderConfig

FFT, HOP = 1024, 256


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


class TimeDelay(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int = 1, dilation: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv1d(
            inputs, outputs, kernel, dilation=dilation, padding="same", padding_mode="reflect"
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.conv(x).relu()


class Res2Net(nn.Module):
    """Splits the channels into groups. From the third on, each also sees the result of the one before."""

    def __init__(self, channels: int, groups: int, kernel: int, dilation: int) -> None:
        super().__init__()
        width = channels // groups
        self.blocks = nn.ModuleList(TimeDelay(width, width, kernel, dilation) for _ in range(groups - 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        first, *rest = x.chunk(len(self.blocks) + 1)
        results: list[torch.Tensor] = []
        for block, group in zip(self.blocks, rest, strict=True):
            results.append(block(group + results[-1] if results else group))
        return torch.cat([first, *results])


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int, squeezed: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv1d(channels, squeezed, 1)
        self.conv2 = nn.Conv1d(squeezed, channels, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.conv2(self.conv1(x.mean(-1, keepdim=True)).relu()).sigmoid()


class Block(nn.Module):
    def __init__(self, config: SpeakerEncoderConfig, index: int) -> None:
        super().__init__()
        channels = config.enc_channels[index]
        self.tdnn1 = TimeDelay(config.enc_channels[index - 1], channels)
        self.res2net_block = Res2Net(
            channels, config.enc_res2net_scale, config.enc_kernel_sizes[index], config.enc_dilations[index]
        )
        self.tdnn2 = TimeDelay(channels, channels)
        self.se_block = SqueezeExcite(channels, config.enc_se_channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.se_block(self.tdnn2(self.res2net_block(self.tdnn1(x))))


class AttentivePooling(nn.Module):
    def __init__(self, channels: int, attention_channels: int) -> None:
        super().__init__()
        self.tdnn = TimeDelay(3 * channels, attention_channels)
        self.conv = nn.Conv1d(attention_channels, channels, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """`[channels, time]` to weighted means and deviations `[2 * channels, 1]`."""
        steps = x.shape[-1]
        context = torch.cat([x, _moments(x, 1 / steps).expand(-1, steps)])
        return _moments(x, self.conv(self.tdnn(context).tanh()).softmax(-1))


def _moments(x: torch.Tensor, weights: torch.Tensor | float) -> torch.Tensor:
    mean = (x * weights).sum(-1, keepdim=True)
    variance = ((x - mean).square() * weights).sum(-1, keepdim=True)
    return torch.cat([mean, variance.clamp(min=1e-12).sqrt()])


class SpeakerEncoder(nn.Module):
    window: torch.Tensor
    filters: torch.Tensor

    def __init__(self, config: SpeakerEncoderConfig) -> None:
        super().__init__()
        self.config = config
        channels, kernels, dilations = config.enc_channels, config.enc_kernel_sizes, config.enc_dilations
        self.blocks = nn.ModuleList([TimeDelay(config.mel_dim, channels[0], kernels[0], dilations[0])])
        self.blocks.extend(Block(config, index) for index in range(1, len(channels) - 1))
        self.mfa = TimeDelay(channels[-1], channels[-1], kernels[-1], dilations[-1])
        self.asp = AttentivePooling(channels[-1], config.enc_attention_channels)
        self.fc = nn.Conv1d(2 * channels[-1], config.enc_dim, 1)
        self.register_buffer("window", torch.empty(FFT), persistent=False)
        self.register_buffer("filters", torch.empty(config.mel_dim, FFT // 2 + 1), persistent=False)

    def derive(self) -> None:
        self.window.copy_(torch.hann_window(FFT))
        self.filters.copy_(mel_filters(self.config.mel_dim, self.config.sample_rate))

    def forward(self, samples: torch.Tensor) -> torch.Tensor:
        """`[samples]` to `[enc_dim]`."""
        margin = (FFT - HOP) // 2
        padded = F.pad(samples[None], (margin, margin), mode="reflect")[0]
        spectrum = torch.stft(padded, FFT, HOP, window=self.window, center=False, return_complex=True)
        magnitudes = (spectrum.real.square() + spectrum.imag.square() + 1e-9).sqrt()
        x = (self.filters @ magnitudes).clamp(min=1e-5).log()
        layers = [x := block(x) for block in self.blocks]
        return self.fc(self.asp(self.mfa(torch.cat(layers[1:]))))[:, 0]
