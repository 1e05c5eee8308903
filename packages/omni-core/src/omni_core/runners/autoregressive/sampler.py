"""Each slot's sampling settings and history, on the device."""

from collections.abc import Callable

import numpy as np
import torch

from omni_core.device.device import Device
from omni_core.device.precision import with_range
from omni_core.kernels.draw import draw, draw_greedy, drawn_from
from omni_core.kernels.penalty import BIAS, ENDS, IN_PROMPT, SAMPLED, penalize, set_masks
from omni_core.runners.autoregressive.masks import mask_bytes
from omni_core.runners.autoregressive.model import AutoregressiveModel, SampleFn
from omni_core.runners.autoregressive.sequence import Sequence
from omni_core.sampling import MAX_BIASES

PENALTIES = 3


class Sampler:
    def __init__(self, device: Device, slots: int, model: AutoregressiveModel) -> None:
        shape = model.shape
        self._device, self._vocab = device, shape.vocab
        self._banned, self._banned_at_first = getattr(model, "banned", None), model.banned_at_first
        zeros = device.memory.zeros
        self._filters = zeros("state", (2, slots, 4), torch.float32)  # First codebook, then the others.
        biases = MAX_BIASES if shape.gives_top_logprobs else 0
        self._penalties = zeros("state", (slots, PENALTIES + biases), torch.float32).fill_(1)
        self._integers = zeros("state", (3, slots), torch.int64)  # Seed, min_tokens, first steps.
        self._history = zeros("state", (slots, shape.vocab), torch.int32)
        width = shape.vocab + sum(shape.id_limits[1 : shape.codebooks])
        self._logits = zeros("state", (slots, width), with_range(device.dtype))
        """The last step's raw logits, by row of the batch: one codebook's after another."""

    def admit(self, sequences: list[Sequence]) -> None:
        floats, integers, marks = [], [], []
        for sequence in sequences:
            p, rest = sequence.job.sampling, sequence.handler.residual_filter
            floats.append(
                [
                    *(p.temperature, max(p.top_k, 0), p.top_p, p.min_p),
                    *(rest.temperature, max(rest.top_k, 0), rest.top_p, 0),
                    *(p.repetition_penalty, p.presence_penalty, p.frequency_penalty),
                ]
            )
            integers.append([sequence.seed, p.min_tokens, sequence.handler.first_steps])
            history = dict.fromkeys(sequence.handler.penalized_ids, IN_PROMPT)
            for id_ in sequence.end_ids:
                history[id_] = history.get(id_, 0) + ENDS
            for id_ in sequence.rows[sequence.prompt_rows :][: sequence.sampled, 0].tolist():
                history[id_] = history.get(id_, 0) + SAMPLED
            if biases := p.logit_bias:
                for column, id_ in enumerate(biases, PENALTIES):
                    history[id_] = history.get(id_, 0) + BIAS * column
                row = self._penalties[sequence.slot, PENALTIES : PENALTIES + len(biases)]
                self._device.upload(np.array(list(biases.values()), np.float32), row)
            if sequence.mask:
                sequence.mask.is_uploaded = False
            marks += [(sequence.slot, id_, mark) for id_, mark in history.items()]
        upload = self._device.upload
        slots = upload(np.array([sequence.slot for sequence in sequences], np.int64))
        settings = upload(np.array(floats, np.float32))
        self._filters[:, slots] = settings[:, :8].unflatten(1, (2, 4)).transpose(0, 1)
        self._penalties[slots, :PENALTIES] = settings[:, 8:]
        self._integers[:, slots] = upload(np.array(integers, np.int64)).T
        self._history.index_fill_(0, slots, 0)
        if marks:
            rows, ids, values = upload(np.array(marks, np.int64)).T
            self._history[rows, ids] = values.int()

    def upload_masks(self, sequences: list[Sequence]) -> None:
        """Enter the masks that have changed in the history, where the graphs find them."""
        masks = {one.slot: one.mask for one in sequences if one.mask and not one.mask.is_uploaded}
        if masks:
            self._set_masks(list(masks), np.stack([mask.bits for mask in masks.values()]))
            for mask in masks.values():
                mask.is_uploaded = True

    def compile_masks(self) -> None:
        """Run the masks' kernel once, on the padding's slot, so that no request waits for its compiler."""
        self._set_masks([len(self._history) - 1], np.full((1, mask_bytes(self._vocab)), 255, np.uint8))

    def sample(
        self,
        slots: torch.Tensor,
        steps: torch.Tensor,
        model: Callable[[SampleFn], torch.Tensor],
        keep: bool,
        greedy: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Run a model's sampling for `slots`: ids `[batch, codebooks]`, and fault flags `[batch]`.
        `logprobs` can follow only with `keep`. `greedy` promises that every row's temperature is 0."""
        filters = self._filters.index_select(1, slots)
        integers = self._integers.index_select(1, slots)
        faults = torch.zeros_like(slots)
        given: list[torch.Tensor] = []

        def one(logits: torch.Tensor, codebook: int) -> torch.Tensor:
            if keep:
                given.append(logits)
            if codebook == 0:
                logits = self._penalize(logits, slots, self._history[slots], steps < integers[1:])
                if greedy:
                    return draw_greedy(logits, faults)
            return draw(logits, filters[min(codebook, 1)], integers[0], steps, codebook, faults)

        ids = model(SampleFn(one, slots, steps))
        if given:
            torch.cat(given, dim=1, out=self._logits[: len(slots)])
        self._history[slots, ids[:, 0]] += SAMPLED
        return ids, faults

    def logprobs(
        self,
        rows: torch.Tensor,
        slots: torch.Tensor,
        steps: torch.Tensor,
        ids: torch.Tensor,
        processed: bool,
        top: int,
    ) -> torch.Tensor:
        """For some `rows` of the last `sample`, which gave them `ids` `[rows, codebooks]`: those ids'
        logprobs, then the first codebook's `top` best, then the ids of these."""
        logits = self._logits[rows].float()
        first, rest = logits[:, : self._vocab], logits[:, self._vocab :]
        if processed:
            # As it was before the sample.
            history = self._history[slots]
            history.scatter_(1, ids[:, :1], history.gather(1, ids[:, :1]) - SAMPLED)
            first = self._penalize(first, slots, history, steps < self._integers[1:, slots])
            first = drawn_from(first, self._filters[0, slots], ids[:, :1])
        first = first.log_softmax(-1)
        chosen = [first.gather(1, ids[:, :1])]
        if books := ids.shape[1] - 1:
            rest, codes = rest.reshape(len(rows) * books, -1), ids[:, 1:].reshape(-1, 1)
            if processed:
                rest = drawn_from(rest, self._filters[1, slots].repeat_interleave(books, 0), codes)
            chosen.append(rest.log_softmax(-1).gather(1, codes).view(-1, books))
        values, best = first.topk(min(top, self._vocab))
        return torch.cat([*chosen, values, best.float()], dim=1)

    def _set_masks(self, slots: list[int | None], bits: np.ndarray) -> None:
        set_masks(self._history, self._device.upload(np.array(slots, np.int64)), self._device.upload(bits))

    def _penalize(
        self, logits: torch.Tensor, slots: torch.Tensor, history: torch.Tensor, early: torch.Tensor
    ) -> torch.Tensor:
        return penalize(logits, history, self._penalties[slots], early, self._banned, self._banned_at_first)
