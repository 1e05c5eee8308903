"""The Llama, Qwen2 and Qwen3 decoder, over a packed batch `[tokens, hidden]` and a paged KV cache."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import nn

from omni_core.device.precision import with_range
from omni_core.errors import ConfigError
from omni_core.kernels.attention import rotate_and_attend
from omni_core.kernels.fp8_cache import FP8
from omni_core.kernels.layout import Layout
from omni_core.kernels.lora.linear import add_projected, project
from omni_core.kernels.lora.low_rank import LowRank
from omni_core.kernels.matmul.linear import Normed, linear
from omni_core.kernels.matmul.weight import Quantized, Weight
from omni_core.lora.targets import Adaptable
from omni_core.runners.autoregressive.model import ModelSpec
from omni_models.layers.config import DecoderConfig, MoeConfig
from omni_models.layers.rotary import by_axis, rotary_frequencies, score_gain

__all__ = ["Decoder", "DenseLinear", "Head", "Linear", "parameter", "shape"]

AfterLayer = Callable[[int, torch.Tensor], None]
"""Reads or changes the residual stream, given the number of the layer that has just run."""


def shape(config: DecoderConfig, **others: Any) -> ModelSpec:
    return ModelSpec(
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=config.head_size,
        hidden=config.hidden_size,
        has_experts=isinstance(config, MoeConfig) and bool(config.experts),
        max_positions=config.max_positions,
        **others,
    )


def parameter(*size: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(size))


class DenseLinear(nn.Linear):
    """A linear layer over `[tokens, inputs]` that is never quantized. Its product is PyTorch's own, except in
    a step with adapters."""

    lora: LowRank | None = None

    def adaptable(self) -> dict[str, Adaptable]:
        return {"lora": Adaptable(self.in_features, {"": self.out_features})}

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return project(input, self.weight, self.lora, self.bias) if self.lora else super().forward(input)


class Linear(DenseLinear):
    """A linear layer over `[tokens, inputs]`, on the kernel that can apply a norm first."""

    quantizable = ("weight",)

    def stored(self) -> dict[str, Weight]:
        return {"weight": self.weight} if self.bias is None else {"weight": self.weight, "bias": self.bias}

    def forward(self, input: torch.Tensor, norm: nn.RMSNorm | None = None) -> torch.Tensor:
        return project(input, self.weight, self.lora, self.bias, norm)


class Head(Linear):
    """An output head. Unless it is quantized or has adapters, its product is PyTorch's own."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def forward(self, input: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        if self.lora or isinstance(self.weight, Quantized):
            return super().forward(input)
        return linear(input, self.weight)


class Attention(nn.Module):
    """Gives the heads' outputs. The layer applies `o_proj`, together with the residual sum."""

    quantizable = ("qkv",)
    lora: LowRank | None = None

    def __init__(self, config: DecoderConfig, qk_norm: bool, qkv_bias: bool) -> None:
        super().__init__()
        self.size, self.eps, self.gain = config.head_size, config.rms_norm_eps, score_gain(config)
        self.widths = [self.size * config.num_attention_heads] + 2 * [self.size * config.num_key_value_heads]
        self.qkv = parameter(sum(self.widths), config.hidden_size)
        self.bias = parameter(sum(self.widths)) if qkv_bias else None
        self.norms = parameter(2, self.size) if qk_norm else None
        self.o_proj = Linear(self.widths[0], config.hidden_size, bias=False)

    def stored(self) -> dict[str, torch.Tensor]:
        views = {f"{n}_proj.weight": w for n, w in zip("qkv", self.qkv.split(self.widths), strict=True)}
        if self.bias is not None:
            views |= {f"{n}_proj.bias": b for n, b in zip("qkv", self.bias.split(self.widths), strict=True)}
        if self.norms is not None:
            views |= {"q_norm.weight": self.norms[0], "k_norm.weight": self.norms[1]}
        return views

    def adaptable(self) -> dict[str, Adaptable]:
        widths = {f"{n}_proj": width for n, width in zip("qkv", self.widths, strict=True)}
        return {"lora": Adaptable(self.qkv.shape[1], widths)}

    def forward(
        self,
        x: torch.Tensor,
        norm: nn.RMSNorm | None,
        frequencies: torch.Tensor,
        layout: Layout,
        cache: torch.Tensor,
        dtype: torch.dtype,
    ) -> torch.Tensor:
        qkv = project(x, self.qkv, self.lora, self.bias, norm).unflatten(1, (-1, self.size)).to(dtype)
        key_bias = None
        if cache.dtype == FP8 and self.bias is not None and self.norms is None:
            key_bias = self.bias.split(self.widths)[1].view(-1, self.size)
        heads = rotate_and_attend(qkv, self.norms, self.eps, frequencies, layout, cache, key_bias, self.gain)
        return heads.flatten(1).to(x.dtype)


class GatedMLP(nn.Module):
    """Gives the gated activations. The layer applies `down_proj`, together with the residual sum."""

    quantizable = ("gate_up",)
    lora: LowRank | None = None

    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.gate_up = parameter(2 * width, hidden)
        self.down_proj = Linear(width, hidden, bias=False)

    def stored(self) -> dict[str, torch.Tensor]:
        return dict(zip(("gate_proj.weight", "up_proj.weight"), self.gate_up.chunk(2), strict=True))

    def adaptable(self) -> dict[str, Adaptable]:
        lines, hidden = self.gate_up.shape
        return {"lora": Adaptable(hidden, {"gate_proj": lines // 2, "up_proj": lines // 2})}

    def forward(self, x: torch.Tensor, norm: nn.RMSNorm | None = None) -> torch.Tensor:
        return project(x, self.gate_up, self.lora, norm=norm, gated=True)


class Layer(nn.Module):
    def __init__(
        self, config: DecoderConfig, qk_norm: bool, qkv_bias: bool, scaled: bool, mlp: nn.Module | None
    ) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config, qk_norm, qkv_bias)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = mlp or GatedMLP(config.hidden_size, config.intermediate_size)
        self.scales = parameter(2, config.hidden_size) if scaled else None

    def stored(self) -> dict[str, torch.Tensor]:
        if self.scales is None:
            return {}
        return {"self_attn_layer_scale.scale": self.scales[0], "mlp_layer_scale.scale": self.scales[1]}

    def forward(
        self,
        x: torch.Tensor,
        normed: Normed,
        frequencies: torch.Tensor,
        layout: Layout,
        cache: torch.Tensor,
        next_norm: nn.RMSNorm | None,
    ) -> Normed:
        """Updates `x` in place. Takes it through `input_layernorm`, and gives it through `next_norm`."""
        first, second = (None, None) if self.scales is None else self.scales
        heads = self.self_attn(*normed, frequencies, layout, cache, self.input_layernorm.weight.dtype)
        out = self.self_attn.o_proj
        normed = add_projected(x, heads, out.weight, out.lora, first, self.post_attention_layernorm)
        if isinstance(self.mlp, GatedMLP):
            down = self.mlp.down_proj
            return add_projected(x, self.mlp(*normed), down.weight, down.lora, second, next_norm)
        self.mlp(x, *normed.for_several())
        return Normed(x, next_norm)


class Decoder(nn.Module):
    """The layer stack. `axes` says how three rotary axes share the frequencies; `mlp` gives sparse layers."""

    frequencies: torch.Tensor

    def __init__(
        self,
        config: DecoderConfig,
        qk_norm: bool = False,
        qkv_bias: bool = False,
        layer_scale: bool = False,
        axes: Literal["interleaved", "blocks"] | None = None,
        mlp: Callable[[int], nn.Module | None] | None = None,
    ) -> None:
        super().__init__()
        self.config, self.axes, sections = config, axes, config.sections
        half = config.head_size // 2
        if axes and (sections is None or (axes == "blocks" and sum(sections) != half)):
            raise ConfigError(f"config.json needs an mrope_section of three numbers that add up to {half}.")
        self.layers = nn.ModuleList(
            Layer(config, qk_norm, qkv_bias, layer_scale, mlp(n) if mlp else None)
            for n in range(config.num_hidden_layers)
        )
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.register_buffer("frequencies", torch.empty((3, half) if axes else half), persistent=False)

    def derive(self) -> None:
        self.frequencies.copy_(by_axis(rotary_frequencies(self.config), self.axes, self.config.sections))

    def forward(
        self, x: torch.Tensor, layout: Layout, cache: torch.Tensor, after_layer: AfterLayer | None = None
    ) -> torch.Tensor:
        """The final states. `x` may be overwritten; `cache` is `[layers, 2, rows, kv_heads, head_dim]`."""
        return self.run(x, layout, cache, after_layer).applied().to(self.norm.weight.dtype)

    def run(
        self, x: torch.Tensor, layout: Layout, cache: torch.Tensor, after_layer: AfterLayer | None = None
    ) -> Normed:
        """`forward`, for a product that can apply the last norm itself. With float16 weights, the residual
        stream and the MLPs' activations are float32."""
        x = x.to(with_range(x.dtype)).contiguous()
        norms: list[Any] = [*(layer.input_layernorm for layer in self.layers), self.norm]
        normed = Normed(x, norms[0])
        for number, (layer, own_cache, norm) in enumerate(zip(self.layers, cache, norms[1:], strict=True)):
            normed = layer(x, normed, self.frequencies, layout, own_cache, None if after_layer else norm)
            if after_layer:
                after_layer(number, x)
                normed = Normed(x, norm)
        return normed


class TokenDecoder(Decoder):
    def __init__(self, config: DecoderConfig, vocab: int, width: int, **options: Any) -> None:
        super().__init__(config, **options)
        self.embed_tokens = nn.Embedding(vocab, width)
