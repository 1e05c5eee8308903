import torch
import triton
import triton.language as tl

from omni_core.kernels.chain_triton import chained, follow


@triton.jit(do_not_specialize=["stride"], do_not_specialize_on_alignment=["ids"])
def _sum_rows(
    tables: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    stride: int,
    vocab: int,
    width: int,
    BOOKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, i = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    follow()
    for book in tl.static_range(BOOKS):
        row = tl.load(ids + token * stride + book)
        total += tl.load(tables + (book * vocab + row) * width + i, (i < width) & (row >= 0), 0.0).to(
            tl.float32
        )
    tl.store(out + token * width + i, total, i < width)


def sum_rows(tables: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    books, vocab, width = tables.shape
    out = tables.new_empty(len(ids), width)
    _sum_rows[len(ids), triton.cdiv(width, 1024)](
        tables, ids, out, ids.stride(0), vocab, width, books, 1024, **chained()
    )
    return out
