"""The settings of the shared layers, as the families' config.json files spell them."""

import math
from typing import Literal

import msgspec

__all__ = ["DecoderConfig", "FrameVocoderConfig", "MoeConfig", "PredictorConfig"]

TIED_HEAD = {"lm_head.weight": "model.embed_tokens.weight"}
"""With `tie_word_embeddings`: the head, and the embedding that it shares its weights with."""


class Rope(msgspec.Struct):
    """Only plain rotary positions are implemented, so a config that asks for scaling does not decode."""

    rope_type: Literal["default"] = "default"
    type: Literal["default", "mrope"] = "default"
    rope_theta: float | None = None
    mrope_section: tuple[int, int, int] | None = None
    """How many frequencies turn with time, height and width."""
    interleaved: bool = False


class DecoderConfig(msgspec.Struct, kw_only=True):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int | None = None
    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: float = 1e-6
    max_position_embeddings: int = 32768
    rope_theta: float = 10000.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    use_sliding_window: Literal[False] = False

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def sections(self) -> tuple[int, int, int] | None:
        rope = self.rope_parameters or self.rope_scaling
        return rope.mrope_section if rope else None

    @property
    def theta(self) -> float:
        rope = self.rope_parameters or self.rope_scaling
        return (rope and rope.rope_theta) or self.rope_theta


class MoeConfig(DecoderConfig, kw_only=True):
    num_experts: int = 0
    num_local_experts: int = 0
    """The name that Transformers 5 saves `num_experts` under for some models."""
    num_experts_per_tok: int = 0
    moe_intermediate_size: int = 0
    norm_topk_prob: bool = False
    shared_expert_intermediate_size: int = 0
    decoder_sparse_step: int = 1
    mlp_only_layers: tuple[int, ...] = ()

    @property
    def experts(self) -> int:
        return self.num_experts or self.num_local_experts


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
