import torch
import triton
import triton.language as tl

from omni_core.kernels import penalty as plain
from omni_core.kernels.chain_triton import chained, follow

ENDS, SAMPLED = tl.constexpr(plain.ENDS), tl.constexpr(plain.SAMPLED)


@triton.jit
def _penalize(
    logits: tl.tensor,
    history: tl.tensor,
    penalties: tl.tensor,
    early: tl.tensor,
    banned: tl.tensor,
    banned_at_first: tl.tensor,
    out: tl.tensor,
    vocab: int,
    BLOCK: tl.constexpr,
) -> None:
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    follow()
    x = tl.load(logits + row * vocab + i, i < vocab, 0.0).to(tl.float32)
    past = tl.load(history + row * vocab + i, i < vocab, 0)
    repetition, counts = tl.load(penalties + 3 * row), past // SAMPLED
    x = tl.where((past | ENDS) != ENDS, tl.where(x < 0, x * repetition, tl.div_rn(x, repetition)), x)
    x = (
        x
        - counts * tl.load(penalties + 3 * row + 2)
        - tl.where(counts > 0, tl.load(penalties + 3 * row + 1), 0)
    )
    barred = ((past & ENDS) != 0) & tl.load(early + row)
    if banned is not None:
        barred |= tl.load(banned + i, i < vocab, False)
    if banned_at_first is not None:
        barred |= tl.load(banned_at_first + i, i < vocab, False) & tl.load(early + tl.num_programs(0) + row)
    tl.store(out + row * vocab + i, tl.where(barred, float("-inf"), x), i < vocab)


def penalize(
    logits: torch.Tensor,
    history: torch.Tensor,
    penalties: torch.Tensor,
    early: torch.Tensor,
    banned: torch.Tensor | None,
    banned_at_first: torch.Tensor | None,
) -> torch.Tensor:
    batch, vocab = logits.shape
    out = logits.new_empty(batch, vocab, dtype=torch.float32)
    _penalize[batch, triton.cdiv(vocab, 512)](
        *(
            logits.contiguous(),
            history,
            penalties,
            early.contiguous(),
            banned,
            banned_at_first,
            out,
            vocab,
            512,
        ),
        **chained(),
    )
    return out
