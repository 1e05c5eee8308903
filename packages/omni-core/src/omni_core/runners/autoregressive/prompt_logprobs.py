"""The logprobs of a prompt's own tokens, computed outside the graphs as its rows pass the decoder."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from omni_core.device.device import Device, Download, bucket_for
from omni_core.errors import StageError
from omni_core.lora.manager import LoraManager
from omni_core.outputs import PromptLogprobs
from omni_core.runners.autoregressive.model import AutoregressiveModel, SampleFn
from omni_core.runners.autoregressive.scheduler import Work
from omni_core.runners.autoregressive.sequence import Sequence
from omni_core.stage import UNBOUNDED


class Scores(NamedTuple):
    sequence: Sequence
    stop: int
    """The row after the last that is scored here."""
    download: Download
    """Float32, for each row: the next token's rank and logprob, the best logprobs, and the ids of these."""

    def commit(self) -> None:
        """The step has been launched, so no replay scores these rows again."""
        self.sequence.scored = self.stop if self.stop < self.sequence.prompt_rows - 1 else UNBOUNDED

    def deliver(self) -> None:
        """Add them to the handler's `prompt_logprobs`."""
        handler, rows = self.sequence.handler, self.download.array(copy=False)
        if np.isnan(rows).any():
            raise StageError("the model's logits are not finite")
        known, own = handler.prompt_logprobs, slice(self.stop - len(rows), self.stop)
        assert known
        known.ranks[own], known.chosen[own] = rows[:, :2].T
        known.top_logprobs[own], known.top_ids[own] = np.split(rows[:, 2:], 2, axis=1)


class PromptScorer:
    def __init__(
        self, model: AutoregressiveModel, device: Device, most_rows: int, loras: LoraManager | None
    ) -> None:
        """It holds the logits of at most `most_rows` rows at a time, as the sampler does."""
        self._model, self._device, self._most_rows, self._loras = model, device, most_rows, loras

    def score(self, hidden: torch.Tensor, batch: list[Work], sizes: list[int]) -> list[Scores]:
        """Score the rows of a step that have not been scored before. `hidden` has its final states, and the
        head runs only at the `sizes` for which its kernels are compiled."""
        scores, offset = [], 0
        for sequence, start, count, _ in batch:
            if sequence.scored < start + count and sequence.scored < sequence.prompt_rows - 1:
                first, stop = sequence.scored, min(start + count, sequence.prompt_rows - 1)
                states = hidden[offset + first - start : offset + stop - start]
                rows = torch.cat(list(self._parts(sequence, states, first, sizes)))
                scores.append(Scores(sequence, stop, self._device.download(rows)))
            offset += count
        return scores

    def _parts(
        self, sequence: Sequence, states: torch.Tensor, first: int, sizes: list[int]
    ) -> Iterator[torch.Tensor]:
        known: PromptLogprobs | None = sequence.handler.prompt_logprobs
        assert known and sequence.slot is not None
        targets = self._device.upload(known.token_ids[first + 1 :][: len(states)].astype(np.int64))
        for part, ids in zip(states.split(self._most_rows), targets.split(self._most_rows), strict=True):
            padded = torch.nn.functional.pad(part, (0, 0, 0, bucket_for(len(part), sizes) - len(part)))
            slots, rows = ids.new_full((len(padded),), sequence.slot), list[torch.Tensor]()
            read = partial(_read_logits, ids[:, None], known.top_ids.shape[1], rows)
            with self._adapter(sequence, len(padded)):
                self._model.sample(padded, SampleFn(read, slots, torch.zeros_like(slots)))
            yield from rows

    def _adapter(self, sequence: Sequence, rows: int) -> AbstractContextManager[None]:
        """The head may have a part of the request's LoRA adapter."""
        if self._loras is None or sequence.adapter is None:
            return nullcontext()
        self._loras.upload([sequence.job.lora], rows, rows)
        return self._loras.applied(rows)


def _read_logits(
    ids: torch.Tensor, top: int, rows: list[torch.Tensor], logits: torch.Tensor, codebook: int
) -> torch.Tensor:
    """Takes the place of the draw, and appends the rows of `Scores.download` to `rows`."""
    logprobs = logits[: len(ids)].log_softmax(-1, dtype=torch.float32)
    chosen = logprobs.gather(1, ids)
    values, best = logprobs.topk(top)
    ranks = (logprobs > chosen).sum(-1, keepdim=True) + 1
    rows.append(torch.cat([ranks.float(), chosen, values, best.float()], dim=1))
    return ids.new_zeros(len(logits))
