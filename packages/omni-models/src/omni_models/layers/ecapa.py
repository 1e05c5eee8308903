"""ECAPA-TDNN, which turns a log-mel spectrogram into one vector that stands for the speaker."""

from typing import Protocol

import torch
import torch.nn.functional as F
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


class Clips:
    """Where several clips lie in the columns of one spectrogram. It reads no tensor on the host.

    `spans` is int64 `[clips, 2]`: each one's first column, ascending, and its length. Each has `reach` free
    columns of its own on either side.
    """

    def __init__(self, spans: torch.Tensor, like: torch.Tensor, reach: int) -> None:
        (starts, lengths), columns = spans.T[..., None], torch.arange(like.shape[-1], device=like.device)
        self.owners = ((columns >= starts - reach).sum(0) - 1).clamp(min=0)
        """Each column's clip."""
        self.outside = (columns < starts) | (columns >= starts + lengths)
        self.shares = (~self.outside / lengths.clamp(min=1)).to(like.dtype)
        """`[clips, time]`: the weights of a mean over each clip."""
        start, last = starts[self.owners, 0], lengths[self.owners, 0] - 1
        self.mirrored = start + (last - (last - (columns - start).abs()).abs()).clamp(min=0)
        """For each column, the one that it shows when the clips are padded by reflection."""


class TimeDelay(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int = 1, dilation: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv1d(inputs, outputs, kernel, dilation=dilation, padding="same")
        self.reach = dilation * (kernel // 2)

    def forward(self, x: torch.Tensor, clips: Clips) -> torch.Tensor:
        return self.conv(x.index_select(1, clips.mirrored) if self.reach else x).relu()


class Res2Net(nn.Module):
    """Splits the channels into groups. From the third on, each also sees the result of the one before."""

    def __init__(self, channels: int, groups: int, kernel: int, dilation: int) -> None:
        super().__init__()
        width = channels // groups
        self.blocks = nn.ModuleList(TimeDelay(width, width, kernel, dilation) for _ in range(groups - 1))

    def forward(self, x: torch.Tensor, clips: Clips) -> torch.Tensor:
        first, *rest = x.chunk(len(self.blocks) + 1)
        results: list[torch.Tensor] = []
        for block, group in zip(self.blocks, rest, strict=True):
            results.append(block(group + results[-1] if results else group, clips))
        return torch.cat([first, *results])


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int, squeezed: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv1d(channels, squeezed, 1)
        self.conv2 = nn.Conv1d(squeezed, channels, 1)

    def forward(self, x: torch.Tensor, clips: Clips) -> torch.Tensor:
        gates = self.conv2(self.conv1(x @ clips.shares.T).relu()).sigmoid()
        return x * gates.index_select(1, clips.owners)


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

    def forward(self, x: torch.Tensor, clips: Clips) -> torch.Tensor:
        return x + self.se_block(self.tdnn2(self.res2net_block(self.tdnn1(x, clips), clips), clips), clips)


class AttentivePooling(nn.Module):
    def __init__(self, channels: int, attention_channels: int) -> None:
        super().__init__()
        self.tdnn = TimeDelay(3 * channels, attention_channels)
        self.conv = nn.Conv1d(attention_channels, channels, 1)

    def forward(self, x: torch.Tensor, clips: Clips) -> torch.Tensor:
        """`[channels, time]` to weighted means and deviations `[2 * channels, clips]`."""
        context = torch.cat([x, _moments(x, clips.shares[:, None]).index_select(1, clips.owners)])
        scores = self.conv(self.tdnn(context, clips).tanh())
        return _moments(x, torch.where(clips.outside[:, None], torch.finfo(x.dtype).min, scores).softmax(-1))


def _moments(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """`[channels, time]`, and weights `[clips, channels or 1, time]`, to `[2 * channels, clips]`."""
    mean = (x * weights).sum(-1, keepdim=True)
    variance = ((x - mean).square() * weights).sum(-1)
    return torch.cat([mean[..., 0], variance.clamp(min=1e-12).sqrt()], 1).T


class Ecapa(nn.Module):
    def __init__(self, config: EcapaConfig) -> None:
        super().__init__()
        channels, kernels, dilations = config.enc_channels, config.enc_kernel_sizes, config.enc_dilations
        self.blocks = nn.ModuleList([TimeDelay(config.mel_dim, channels[0], kernels[0], dilations[0])])
        self.blocks.extend(Block(config, index) for index in range(1, len(channels) - 1))
        self.mfa = TimeDelay(channels[-1], channels[-1], kernels[-1], dilations[-1])
        self.asp = AttentivePooling(channels[-1], config.enc_attention_channels)
        self.fc = nn.Conv1d(2 * channels[-1], config.enc_dim, 1)
        self.reach = max(layer.reach for layer in self.modules() if isinstance(layer, TimeDelay))
        """The columns that a convolution reads beyond either end of a clip."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """`[mel_dim, time]` to `[enc_dim]`."""
        spans = torch.tensor([[self.reach, x.shape[1]]], device=x.device)
        return self.packed(F.pad(x, (self.reach, self.reach)), spans)[0]

    def packed(self, x: torch.Tensor, spans: torch.Tensor) -> torch.Tensor:
        """`[mel_dim, time]`, with the `spans` of `Clips`, to `[clips, enc_dim]`."""
        clips = Clips(spans, x, self.reach)
        layers = [x := block(x, clips) for block in self.blocks]
        return self.fc(self.asp(self.mfa(torch.cat(layers[1:]), clips), clips)).T
