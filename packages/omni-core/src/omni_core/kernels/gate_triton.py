import torch
import triton
import triton.language as tl


@triton.jit
def _silu_gate(x: tl.tensor, out: tl.tensor, width: int, BLOCK: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(x + 2 * token * width + i, i < width, 0.0).to(tl.float32)
    up = tl.load(x + (2 * token + 1) * width + i, i < width, 0.0).to(tl.float32)
    tl.store(out + token * width + i, gate * tl.sigmoid(gate) * up, i < width)


def silu_gate(x: torch.Tensor) -> torch.Tensor:
    tokens, width = x.shape[0], x.shape[1] // 2
    out = x.new_empty(tokens, width)
    _silu_gate[tokens, triton.cdiv(width, 1024)](x, out, width, 1024)
    return out
