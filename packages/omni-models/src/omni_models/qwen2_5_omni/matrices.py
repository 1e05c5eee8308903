"""The weights of code2wav's matrix products, in the dtypes that a step may run in."""

import torch
from torch import nn

from omni_core.device.precision import with_range


class Matrices(nn.Module):
    """A layer whose weights are buffers, and so keep their dtype in a float32 model. For float16 they are
    float32 with a float16 copy, so that a step which overflows can be redone in float32."""

    def __init__(self, dtype: torch.dtype, **shapes: tuple[int, ...]) -> None:
        super().__init__()
        self._copied = tuple(shapes) if dtype == torch.float16 else ()
        for name, shape in shapes.items():
            self.register_buffer(name, torch.empty(shape, dtype=with_range(dtype)))
        for name in self._copied:
            self.register_buffer(f"half_{name}", torch.empty(shapes[name], dtype=dtype), persistent=False)

    def derive(self) -> None:
        for name in self._copied:
            getattr(self, f"half_{name}").copy_(getattr(self, name))

    def matching(self, name: str, x: torch.Tensor) -> torch.Tensor:
        """The weight of this name, in the dtype of `x`."""
        return getattr(self, f"half_{name}" if x.dtype == torch.float16 else name)
