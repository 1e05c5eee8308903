"""Looking up a frame's codes."""

import torch

from omni_core.kernels.dispatch import Kernel


@Kernel
def sum_rows(tables: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """For each row of `ids` `[tokens, books]`, the sum of its rows of `tables` `[books, vocab, width]`.
    An id of -1 adds nothing."""
    books = torch.arange(len(tables), device=ids.device)
    return (tables[books, ids] * (ids >= 0)[..., None]).sum(1)
