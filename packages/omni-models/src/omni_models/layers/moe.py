"""The sparse feed-forward layer of Qwen's mixture-of-experts decoders."""

from collections.abc import Callable

import torch
from torch import nn

from omni_core.kernels.lora.experts import add_adapted_experts
from omni_core.kernels.lora.linear import project
from omni_core.kernels.lora.low_rank import LowRank
from omni_core.kernels.matmul.experts import add_experts
from omni_core.kernels.matmul.linear import Normed
from omni_core.lora.targets import Adaptable
from omni_models.layers.config import MoeConfig
from omni_models.layers.decoder import DenseLinear, GatedMLP, Linear, parameter

__all__ = ["sparse"]


class SparseMLP(nn.Module):
    quantizable = ("gate_up", "down")
    gate_up_lora: LowRank | None = None
    down_lora: LowRank | None = None

    def __init__(self, config: MoeConfig) -> None:
        super().__init__()
        experts, hidden, width = config.experts, config.hidden_size, config.moe_intermediate_size
        self.top_k, self.normalize = config.num_experts_per_tok, config.norm_topk_prob
        self.gate = Linear(hidden, experts, bias=False)
        self.gate_up, self.down = parameter(experts, 2 * width, hidden), parameter(experts, hidden, width)
        shared = config.shared_expert_intermediate_size
        self.shared_expert = GatedMLP(hidden, shared) if shared else None
        self.shared_expert_gate = DenseLinear(hidden, 1, bias=False) if shared else None

    def stored(self) -> dict[str, torch.Tensor]:
        stacks = zip(("gate", "up", "down"), (*self.gate_up.chunk(2, dim=1), self.down), strict=True)
        return {
            f"experts.{n}.{name}_proj.weight": one for name, stack in stacks for n, one in enumerate(stack)
        }

    def adaptable(self) -> dict[str, Adaptable]:
        experts, hidden, width = self.down.shape
        return {
            "gate_up_lora": Adaptable(hidden, {"gate_proj": width, "up_proj": width}, experts),
            "down_lora": Adaptable(width, {"down_proj": hidden}, experts),
        }

    def forward(self, total: torch.Tensor, x: torch.Tensor, norm: nn.RMSNorm | None) -> None:
        """Adds its output for `x`, read through `norm`, to `total`."""
        if self.gate_up_lora or self.down_lora or (self.shared_expert_gate and self.shared_expert_gate.lora):
            return self._add_adapted(total, Normed(x, norm).applied())
        shared = None
        if self.shared_expert and self.shared_expert_gate:
            shared = self.shared_expert.down_proj(self.shared_expert(x, norm)), self.shared_expert_gate.weight
        logits = self.gate(x, norm)
        add_experts(total, x, logits, self.gate_up, self.down, self.top_k, self.normalize, shared, norm)

    def _add_adapted(self, total: torch.Tensor, x: torch.Tensor) -> None:
        """`x` is normed, and so is not `total` itself."""
        loras = self.gate_up_lora, self.down_lora
        add_adapted_experts(
            total, x, self.gate(x), self.gate_up, self.down, self.top_k, self.normalize, loras
        )
        if self.shared_expert and (gate := self.shared_expert_gate):
            share = project(x, gate.weight, gate.lora).sigmoid()
            total.addcmul_(self.shared_expert.down_proj(self.shared_expert(x)), share)


def sparse(config: MoeConfig) -> Callable[[int], nn.Module | None]:
    """For `Decoder`'s `mlp`: the layers that the config makes sparse."""

    def layer(number: int) -> nn.Module | None:
        dense = number in config.mlp_only_layers or (number + 1) % config.decoder_sparse_step
        return None if dense or not config.experts else SparseMLP(config)

    return layer
