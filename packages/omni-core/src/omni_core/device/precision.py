"""Keeps float16 from overflowing. It ends at 65,504, which the activations of a model that was trained in
bfloat16 can pass. So float16 stores weights and KV caches, and activations are float32."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode


def with_range(dtype: torch.dtype) -> torch.dtype:
    """`dtype` if it has float32's range, and otherwise float32."""
    return torch.float32 if dtype == torch.float16 else dtype


class Float32Activations(TorchFunctionMode):
    """Runs another library's float16 model in float32, converting each weight only while it is used."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*map(_widened, args), **{name: _widened(value) for name, value in (kwargs or {}).items()})


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype == torch.float16 else value
