"""The codec's encoder, a Mimi: strided convolutions, a transformer, and a split residual quantizer.

Transformers has a Mimi too, but it keeps attention to `sliding_window`. The version that the reference
runs on sees the whole past, so the two give different codes after a clip's first 10 s.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

from omni_models.qwen3_tts.config import CodecConfig, MimiConfig

LATENTS_PER_FRAME = 2
Rotation = tuple[torch.Tensor, torch.Tensor]
"""The cosines and sines of the rotary angles, `[time, head_dim / 2]`."""


class Clips:
    """Where several clips lie in one run of samples. It reads no tensor on the host.

    `spans` is int64 `[clips, 2]`: each one's first frame, ascending, and its samples. Each but the first has
    `gap` free frames before it.
    """

    def __init__(self, spans: torch.Tensor, frames: int, hop: int, gap: int) -> None:
        (starts, lengths), at = spans.T, torch.arange(frames, device=spans.device)
        self._owners = (at >= starts[:, None] - gap).sum(0) - 1
        self._starts, self._lengths, self._hop = starts[self._owners], lengths[self._owners], hop
        self._left = (self._lengths - (at - self._starts) * hop) * (at >= self._starts)
        """For each frame, its clip's samples from there on."""

    def outside(self, steps: int) -> torch.Tensor:
        """Bool `[steps]`: which steps are padding, in a layer that has so many."""
        stride = self._hop * len(self._left) // steps
        return (torch.arange(0, self._hop, stride, device=self._left.device) >= self._left[:, None]).flatten()

    def latents(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """For the transformer's steps: their positions; which may see which, `[steps, steps]`; and for each
        the nearest step of its clip that is not padding."""
        owners, starts, lengths = (
            one[:, None].expand(-1, LATENTS_PER_FRAME).flatten()
            for one in (self._owners, self._starts * LATENTS_PER_FRAME, self._lengths)
        )
        at = torch.arange(len(owners), device=owners.device)
        positions, last = at - starts, (lengths - 1) // (self._hop // LATENTS_PER_FRAME)
        groups = torch.where(positions < 0, -1, owners)
        visible = (groups[:, None] == groups) & (at[:, None] >= at)
        return positions, visible, starts + torch.minimum(positions, last).clamp(min=0)


class CausalConv(nn.Module):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int,
        stride: int = 1,
        bias: bool = True,
        fill: str = "constant",
    ) -> None:
        super().__init__()
        self.conv = nn.Conv1d(inputs, outputs, kernel, stride, bias=bias)
        self.past, self.fill = kernel - stride, fill

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """`[inputs, time]` to `[outputs, time / stride]`."""
        return self.conv(F.pad(x, (self.past, 0), self.fill) if self.past else x)


class MaskedElu(nn.Module):
    """An ELU that leaves zeros between the clips, as padding for the convolution that follows."""

    def forward(self, x: torch.Tensor, clips: Clips) -> torch.Tensor:
        return F.elu(x).masked_fill_(clips.outside(x.shape[1]), 0)


class Residual(nn.Module):
    def __init__(self, config: MimiConfig, channels: int) -> None:
        super().__init__()
        inner = channels // config.compress
        self.block = nn.ModuleList(
            [
                MaskedElu(),
                CausalConv(channels, inner, config.residual_kernel_size),
                nn.ELU(),
                CausalConv(inner, channels, 1),
            ]
        )

    def forward(self, x: torch.Tensor, clips: Clips) -> torch.Tensor:
        first, narrow, second, widen = self.block
        return x + widen(second(narrow(first(x, clips))))


class Scale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.empty(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.scale


class Attention(nn.Module):
    def __init__(self, config: MimiConfig) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        width, inner = config.hidden_size, config.num_attention_heads * config.head_dim
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(width, inner, bias=False) for _ in range(3))
        self.o_proj = nn.Linear(inner, width, bias=False)

    def forward(self, x: torch.Tensor, rotation: Rotation, bias: torch.Tensor) -> torch.Tensor:
        """`[time, hidden]`. `bias` `[time, time]` is added to the scores."""
        q, k, v = (
            project(x).view(1, len(x), -1, self.head_dim).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed = F.scaled_dot_product_attention(_rotate(q, *rotation), _rotate(k, *rotation), v, bias)
        return self.o_proj(mixed.transpose(1, 2).reshape(len(x), -1))


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class Layer(nn.Module):
    def __init__(self, config: MimiConfig) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        self.input_layernorm = nn.LayerNorm(width, config.norm_eps)
        self.self_attn = Attention(config)
        self.self_attn_layer_scale = Scale(width)
        self.post_attention_layernorm = nn.LayerNorm(width, config.norm_eps)
        self.mlp = nn.ModuleDict(
            {"fc1": nn.Linear(width, inner, False), "fc2": nn.Linear(inner, width, False)}
        )
        self.mlp_layer_scale = Scale(width)

    def forward(self, x: torch.Tensor, rotation: Rotation, bias: torch.Tensor) -> torch.Tensor:
        x = x + self.self_attn_layer_scale(self.self_attn(self.input_layernorm(x), rotation, bias))
        inner = F.gelu(self.mlp["fc1"](self.post_attention_layernorm(x)))
        return x + self.mlp_layer_scale(self.mlp["fc2"](inner))


class Transformer(nn.Module):
    def __init__(self, config: MimiConfig) -> None:
        super().__init__()
        self.config = config
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))

    def forward(self, x: torch.Tensor, positions: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
        size = self.config.head_dim
        speeds = 1 / self.config.rope_theta ** (torch.arange(0, size, 2, device=x.device) / size)
        angles = positions[:, None] * speeds
        rotation, bias = (
            (angles.cos(), angles.sin()),
            x.new_zeros(visible.shape).masked_fill_(~visible, -math.inf),
        )
        for layer in self.layers:
            x = layer(x, rotation, bias)
        return x


class Quantizer(nn.Module):
    """Each codebook quantizes what those before it left over. An entry is stored as a sum and a count."""

    def __init__(self, config: MimiConfig, books: int) -> None:
        super().__init__()
        self.input_proj = nn.Conv1d(config.hidden_size, config.codebook_dim, 1, bias=False)
        self.sums = nn.Parameter(torch.empty(books, config.codebook_size, config.codebook_dim))
        self.counts = nn.Parameter(torch.empty(books, config.codebook_size))

    def stored(self) -> dict[str, torch.Tensor]:
        tables = {"embed_sum": self.sums, "cluster_usage": self.counts}
        return {
            f"layers.{book}.codebook.{name}": table[book]
            for name, table in tables.items()
            for book in range(len(table))
        }

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """`[hidden, frames]` to `[frames, books]`."""
        residual = self.input_proj(x).T
        codes = []
        for entries in self.sums / self.counts.clamp(min=1e-5)[..., None]:
            codes.append(torch.cdist(residual, entries).argmin(-1))
            residual = residual - entries[codes[-1]]
        return torch.stack(codes, -1)


class Mimi(nn.Module):
    def __init__(self, codec: CodecConfig) -> None:
        super().__init__()
        config = codec.encoder_config
        channels, width = config.num_filters, config.hidden_size
        layers: list[nn.Module] = [CausalConv(1, channels, config.kernel_size)]
        for ratio in reversed(config.upsampling_ratios):
            layers += [
                Residual(config, channels),
                MaskedElu(),
                CausalConv(channels, 2 * channels, 2 * ratio, ratio),
            ]
            channels *= 2
        layers += [MaskedElu(), CausalConv(channels, width, config.last_kernel_size)]
        self.encoder = nn.ModuleDict({"layers": nn.ModuleList(layers)})
        self.encoder_transformer = Transformer(config)
        self.downsample = CausalConv(width, width, 4, LATENTS_PER_FRAME, bias=False, fill="replicate")
        self.samples_per_frame = LATENTS_PER_FRAME * math.prod(config.upsampling_ratios)
        self.codebooks = codec.encoder_valid_num_quantizers
        self.gap = max(config.last_kernel_size // LATENTS_PER_FRAME, 1)
        """The frames that a convolution reads before a clip's start."""
        self.quantizer = nn.ModuleDict(
            {name: Quantizer(config, used) for name, (used, _) in _codebooks(codec).items()}
        )

    def forward(self, samples: torch.Tensor) -> torch.Tensor:
        """`[samples]` to codes `[frames, codebooks]`."""
        spans = torch.tensor([[0, len(samples)]], device=samples.device)
        return self.packed(F.pad(samples, (0, -len(samples) % self.samples_per_frame)), spans)

    def packed(self, samples: torch.Tensor, spans: torch.Tensor) -> torch.Tensor:
        """Whole frames of `[samples]`, with the `spans` of `Clips` and zeros around them, to codes."""
        x, hop = samples[None], self.samples_per_frame
        clips = Clips(spans, len(samples) // hop, hop, self.gap)
        for layer in self.encoder["layers"].children():
            x = layer(x) if isinstance(layer, CausalConv) else layer(x, clips)
        positions, visible, nearest = clips.latents()
        x = self.downsample(self.encoder_transformer(x.T, positions, visible)[nearest].T)
        return torch.cat([quantize(x) for quantize in self.quantizer.values()], -1)


def _codebooks(codec: CodecConfig) -> dict[str, tuple[int, int]]:
    """By quantizer: how many codebooks the talker reads, and how many a checkpoint holds."""
    config = codec.encoder_config
    semantic = config.num_semantic_quantizers
    return {
        "semantic_residual_vector_quantizer": (semantic, semantic),
        "acoustic_residual_vector_quantizer": (
            codec.encoder_valid_num_quantizers - semantic,
            config.num_quantizers - semantic,
        ),
    }


def unused_tensors(codec: CodecConfig) -> tuple[str, ...]:
    """What a checkpoint holds for decoding, for training, and for codebooks that the talker never reads."""
    names = []
    for name, (used, held) in _codebooks(codec).items():
        names.append(f"quantizer.{name}.output_proj.")
        names += [f"quantizer.{name}.layers.{book}.codebook.initialized" for book in range(used)]
        names += [f"quantizer.{name}.layers.{book}." for book in range(used, held)]
    return tuple(names)
