import torch
import triton
import triton.language as tl

from omni_core.kernels import penalty as plain
from omni_core.kernels.chain_triton import chained, follow

IN_PROMPT, ENDS, MASKED = tl.constexpr(plain.IN_PROMPT), tl.constexpr(plain.ENDS), tl.constexpr(plain.MASKED)
BIAS, SAMPLED = tl.constexpr(plain.BIAS), tl.constexpr(plain.SAMPLED)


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
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    follow()
    x = tl.load(logits + row * vocab + i, i < vocab, 0.0).to(tl.float32)
    past = tl.load(history + row * vocab + i, i < vocab, 0)
    own, counts, columns = penalties + WIDTH * row, past // SAMPLED, past % SAMPLED // BIAS
    if WIDTH > 3:
        x += tl.load(own + columns, columns > 0, 0.0)
    repetition, is_seen = tl.load(own), ((past & IN_PROMPT) != 0) | (counts > 0)
    x = tl.where(is_seen, tl.where(x < 0, x * repetition, tl.div_rn(x, repetition)), x)
    x = x - counts * tl.load(own + 2) - tl.where(counts > 0, tl.load(own + 1), 0)
    barred = ((past & MASKED) != 0) | (((past & ENDS) != 0) & tl.load(early + row))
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
            penalties.shape[1],
            512,
        ),
        **chained(),
    )
    return out


@triton.jit
def _set_masks(
    history: tl.tensor, slots: tl.tensor, allowed: tl.tensor, vocab: int, width: int, BLOCK: tl.constexpr
) -> None:
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    own = history + tl.load(slots + row) * vocab + i
    bits = (tl.load(allowed + row * width + i // 8, i < vocab, 0).to(tl.int32) >> (i % 8)) & 1
    tl.store(own, (tl.load(own, i < vocab, 0) | MASKED) - MASKED * bits, i < vocab)


def set_masks(history: torch.Tensor, slots: torch.Tensor, allowed: torch.Tensor) -> None:
    vocab = history.shape[1]
    _set_masks[len(slots), triton.cdiv(vocab, 1024)](history, slots, allowed, vocab, allowed.shape[1], 1024)
