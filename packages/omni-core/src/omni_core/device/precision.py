"""Keeps float16 from overflowing. It ends at 65,504, which the activations of a model that was trained in
bfloat16 can pass. So float16 stores weights and KV caches, and activations are float32."""

import torch


def with_range(dtype: torch.dtype) -> torch.dtype:
    """`dtype` if it has float32's range, and otherwise float32."""
    return torch.float32 if dtype == torch.float16 else dtype
