"""ECAPA-TDNN, which turns a log-mel spectrogram into one vector that stands for the speaker."""

from typing import Protocol

import torch
from torch import nn

__all__ = ["Ecapa", "EcapaConfig"]


class EcapaConfig(Protocol):
    mel_dim: int
    enc_dim: int
    enc_channels: tuple[int, ...]
    enc_kernel_sizes: tuple[int, ...]
    enc_dilations: tuple[int, ...]
    enc_attention_channels: int
    enc_res2net_scale: int
    enc_se_channels: int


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
    def __init__(self, config: EcapaConfig, index: int) -> None:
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


class Ecapa(nn.Module):
    def __init__(self, config: EcapaConfig) -> None:
        super().__init__()
        channels, kernels, dilations = config.enc_channels, config.enc_kernel_sizes, config.enc_dilations
        self.blocks = nn.ModuleList([TimeDelay(config.mel_dim, channels[0], kernels[0], dilations[0])])
        self.blocks.extend(Block(config, index) for index in range(1, len(channels) - 1))
        self.mfa = TimeDelay(channels[-1], channels[-1], kernels[-1], dilations[-1])
        self.asp = AttentivePooling(channels[-1], config.enc_attention_channels)
        self.fc = nn.Conv1d(2 * channels[-1], config.enc_dim, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """`[mel_dim, time]` to `[enc_dim]`."""
        layers = [x := block(x) for block in self.blocks]
        return self.fc(self.asp(self.mfa(torch.cat(layers[1:]))))[:, 0]
