"""Penalties and bans, applied to the logits before sampling."""

import torch

from omni_core.kernels.dispatch import Kernel

# What a history holds for each id: three flags; then the column of `penalties` that holds its bias, or 0; and
# above those how often it was sampled.
IN_PROMPT, ENDS, MASKED, BIAS, SAMPLED = 1, 2, 4, 8, 8 << 10


@Kernel
def penalize(
    logits: torch.Tensor,
    history: torch.Tensor,
    penalties: torch.Tensor,
    early: torch.Tensor,
    banned: torch.Tensor | None,
    banned_at_first: torch.Tensor | None,
) -> torch.Tensor:
    """Float32 logits `[batch, vocab]`, given int32 `history` of that shape.

    `penalties` is `[batch, 3 or more]`: repetition, presence and frequency, then any biases. `early` is
    `[2, batch]`: whether a row is short of its `min_tokens`, and whether it is in its first steps. The bans
    are `[vocab]`.
    """
    logits = logits.float()
    if logits.is_cpu:  # A CPU can look, and visit only the ids that some row has met.
        met = history.amax(0).nonzero()[:, 0]
        logits = logits.index_copy(1, met, _weigh(logits[:, met], history[:, met], penalties, early[0]))
    else:
        logits = _weigh(logits, history, penalties, early[0])
    if banned is not None:
        logits = logits.masked_fill(banned, float("-inf"))
    if banned_at_first is not None:
        logits = logits.masked_fill(banned_at_first & early[1, :, None], float("-inf"))
    return logits


@Kernel
def set_masks(history: torch.Tensor, slots: torch.Tensor, allowed: torch.Tensor) -> None:
    """In these rows of `history`, flag as `MASKED` just the ids whose bit is 0 in `allowed`: uint8
    `[len(slots), vocab / 8 or more]`, lowest bit first."""
    bits = (allowed[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=allowed.device)) & 1
    history[slots] = (history[slots] | MASKED) - MASKED * bits.flatten(1)[:, : history.shape[1]]


def _weigh(
    logits: torch.Tensor, history: torch.Tensor, penalties: torch.Tensor, too_short: torch.Tensor
) -> torch.Tensor:
    """Apply the penalties. An id without a history keeps its logit."""
    repetition, presence, frequency = penalties[:, :3].T.unsqueeze(-1)
    counts, columns = history // SAMPLED, history % SAMPLED // BIAS
    logits = torch.where(columns > 0, logits + penalties.gather(1, columns.long()), logits)
    penalized = torch.where(logits < 0, logits * repetition, logits / repetition)
    logits = torch.where((history & (IN_PROMPT | -SAMPLED)) != 0, penalized, logits)
    logits = logits - counts * frequency - (counts > 0) * presence
    return logits.masked_fill((history & (MASKED + ENDS * too_short[:, None].int())) != 0, float("-inf"))
