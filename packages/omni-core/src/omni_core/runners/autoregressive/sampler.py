"""Each slot's sampling settings and history, on the device."""

from collections.abc import Callable

import numpy as np
import torch

from omni_core.device import Device
from omni_core.kernels.draw import draw
from omni_core.runners.autoregressive.model import Draw
from omni_core.runners.autoregressive.sequence import Sequence

# What `history` holds for each id: two flags, and above them how often it was sampled.
IN_PROMPT, ENDS, SAMPLED = 1, 2, 4


class Sampler:
    def __init__(self, device: Device, slots: int, vocab: int, keeps_logits: bool) -> None:
        self._device = device
        zeros = device.memory.zeros
        self._filters = zeros("state", (2, slots, 4), torch.float32)  # First codebook, then the others.
        self._penalties = zeros("state", (slots, 3), torch.float32).fill_(1)
        self._seeds_and_minimums = zeros("state", (2, slots), torch.int64)
        self._history = zeros("state", (slots, vocab), torch.int32)
        self.logits = zeros("state", (slots, vocab), device.dtype) if keeps_logits else None
        """The last step's, by row of the batch, as the model gave them."""

    def admit(self, slots: torch.Tensor, sequences: list[Sequence]) -> None:
        floats, integers, marks = [], [], []
        for sequence in sequences:
            p, rest = sequence.job.sampling, sequence.script.residual_filter
            floats.append(
                [
                    *(p.temperature, max(p.top_k, 0), p.top_p, p.min_p),
                    *(rest.temperature, max(rest.top_k, 0), rest.top_p, 0),
                    *(p.repetition_penalty, p.presence_penalty, p.frequency_penalty),
                ]
            )
            integers.append([sequence.seed, p.min_tokens])
            history = dict.fromkeys(sequence.script.penalized_ids, IN_PROMPT)
            for id_ in sequence.end_ids:
                history[id_] = history.get(id_, 0) + ENDS
            for sample in sequence.samples:
                history[sample[0]] = history.get(sample[0], 0) + SAMPLED
            marks += [(sequence.slot, id_, mark) for id_, mark in history.items()]
        upload = self._device.upload
        settings = upload(np.array(floats, np.float32))
        self._filters[:, slots] = settings[:, :8].unflatten(1, (2, 4)).transpose(0, 1)
        self._penalties[slots] = settings[:, 8:]
        self._seeds_and_minimums[:, slots] = upload(np.array(integers, np.int64)).T
        self._history.index_fill_(0, slots, 0)
        if marks:
            rows, ids, values = upload(np.array(marks, np.int64)).T
            self._history[rows, ids] = values.int()

    def sample(
        self, slots: torch.Tensor, steps: torch.Tensor, model: Callable[[Draw], torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Run a model's sampling for `slots`: ids `[batch, codebooks]`, and fault flags `[batch]`."""
        filters = self._filters.index_select(1, slots)
        seeds, minimums = self._seeds_and_minimums.index_select(1, slots)
        faults = torch.zeros_like(slots)

        def one(logits: torch.Tensor, codebook: int) -> torch.Tensor:
            if codebook == 0:
                if self.logits is not None:
                    self.logits[: len(logits)] = logits
                logits = self._penalize(logits.float(), slots, steps < minimums)
            return draw(logits, filters[min(codebook, 1)], seeds, steps, codebook, faults)

        ids = model(one)
        self._history[slots, ids[:, 0]] += SAMPLED
        return ids, faults

    def _penalize(self, logits: torch.Tensor, slots: torch.Tensor, too_soon: torch.Tensor) -> torch.Tensor:
        history = self._history[slots]
        repetition, presence, frequency = self._penalties[slots].T.unsqueeze(-1)
        counts = history // SAMPLED
        penalized = torch.where(logits < 0, logits * repetition, logits / repetition)
        logits = torch.where((history & ~ENDS) != 0, penalized, logits)
        logits = logits - counts * frequency - (counts > 0) * presence
        return logits.masked_fill(((history & ENDS) != 0) & too_soon[:, None], float("-inf"))
