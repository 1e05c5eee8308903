"""The codec's encoder, a Mimi: strided convolutions, a transformer, and a split residual quantizer.

Transformers has a Mimi too, but it keeps attention to `sliding_window`. The version that the reference
runs on sees the whole past, so the two give different codes after a clip's first 10 s.
"""

import torch
import torch.nn.functional as F
from torch import nn

from omni_models.qwen3_tts.config import CodecConfig, MimiConfig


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
        self.kernel, self.stride, self.fill = kernel, stride, fill

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """`[inputs, time]` to `[outputs, ceil(time / stride)]`."""
        return self.conv(F.pad(x, (self.kernel - self.stride, -x.shape[-1] % self.stride), self.fill))


class Residual(nn.Module):
    def __init__(self, config: MimiConfig, channels: int) -> None:
        super().__init__()
        inner = channels // config.compress
        self.block = nn.Sequential(
            nn.ELU(),
            CausalConv(channels, inner, config.residual_kernel_size),
            nn.ELU(),
            CausalConv(inner, channels, 1),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.block(x)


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

    def forward(self, x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
        """`[time, hidden]`, with rotary `angles` as `[time, head_dim / 2]`."""
        q, k, v = (
            project(x).view(1, len(x), -1, self.head_dim).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed = F.scaled_dot_product_attention(_rotate(q, angles), _rotate(k, angles), v, is_causal=True)
        return self.o_proj(mixed.transpose(1, 2).reshape(len(x), -1))


def _rotate(x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    (a, b), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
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

    def forward(self, x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
        x = x + self.self_attn_layer_scale(self.self_attn(self.input_layernorm(x), angles))
        inner = F.gelu(self.mlp["fc1"](self.post_attention_layernorm(x)))
        return x + self.mlp_layer_scale(self.mlp["fc2"](inner))


class Transformer(nn.Module):
    def __init__(self, config: MimiConfig) -> None:
        super().__init__()
        self.config = config
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        size = self.config.head_dim
        speeds = 1 / self.config.rope_theta ** (torch.arange(0, size, 2, device=x.device) / size)
        angles = torch.arange(len(x), device=x.device)[:, None] * speeds
        for layer in self.layers:
            x = layer(x, angles)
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
                nn.ELU(),
                CausalConv(channels, 2 * channels, 2 * ratio, ratio),
            ]
            channels *= 2
        layers += [nn.ELU(), CausalConv(channels, width, config.last_kernel_size)]
        self.encoder = nn.ModuleDict({"layers": nn.Sequential(*layers)})
        self.encoder_transformer = Transformer(config)
        self.downsample = CausalConv(width, width, 4, 2, bias=False, fill="replicate")
        self.quantizer = nn.ModuleDict(
            {name: Quantizer(config, used) for name, (used, _) in _codebooks(codec).items()}
        )

    def forward(self, samples: torch.Tensor) -> torch.Tensor:
        """`[samples]` to codes `[frames, codebooks]`."""
        x = self.encoder["layers"](samples[None])
        x = self.downsample(self.encoder_transformer(x.T).T)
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
