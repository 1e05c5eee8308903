"""A step on the device: two graphs over lasting buffers, each padded to the nearest captured size.

The first runs the decoder over the packed rows of all requests, prefill and decode alike. The second
samples every codebook for the requests that reached the end of their input. With `enable_lora`, each is
captured a second time, for the steps in which any row has an adapter.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from omni_core.device.budget import BLOCK_SIZE
from omni_core.device.device import Device, Download, bucket_for, buckets
from omni_core.device.precision import with_range
from omni_core.kernels.draw import LARGEST_VOCAB
from omni_core.kernels.layout import Layout
from omni_core.lora.manager import LoraManager
from omni_core.runners.autoregressive.blocks import SCRATCH
from omni_core.runners.autoregressive.model import AutoregressiveModel
from omni_core.runners.autoregressive.prompt_logprobs import PromptScorer, Scores
from omni_core.runners.autoregressive.sampler import Sampler
from omni_core.runners.autoregressive.scheduler import Work
from omni_core.runners.autoregressive.sequence import Sequence
from omni_core.runners.autoregressive.states import StateFetcher, States

# What precedes a row's ids. `IN_SLOT` is 1 if its sample has not reached the host, and is read from the slot.
FIELDS = 5
POSITION, CACHE_ROW, SLOT, IN_SLOT, EMBEDDING = range(FIELDS)
NOTHING = np.zeros((0, 0), np.int64)


class Decoded(NamedTuple):
    """What a step's decoder leaves for its sampler."""

    picks: np.ndarray
    """`[len(batch), 3]`: each request's last row, its slot, and the number of its next sample."""
    scores: list[Scores]


@dataclass
class Launched:
    """What a step will bring to the host."""

    sequences: list[Sequence]
    samples: Download | None = None
    """A row for each of `sequences`: its ids, then a fault flag."""
    logprobs: list[tuple[list[Sequence], Download]] = field(default_factory=list)
    """For each `logprobs_mode`, the sequences that asked, and a row of `Sampler.logprobs` for each."""
    scores: list[Scores] = field(default_factory=list)
    states: States = field(default_factory=States)
    last: Download | None = None
    """The download that is ready when the step has ended. None for an empty step."""


class Step:
    def __init__(
        self,
        model: AutoregressiveModel,
        device: Device,
        slots: int,
        max_tokens: int,
        max_model_len: int,
        kept_state_bytes: int,
        loras: LoraManager | None = None,
    ) -> None:
        self._loras = loras
        self._state_fetcher = StateFetcher(device, kept_state_bytes)
        self._model, self._device, self._shape = model, device, model.shape
        self._spare_slot = slots  # The slot that padding uses.
        self._max_tokens = max_tokens
        self._width = FIELDS + len(model.shape.id_limits)
        zeros, hidden, codebooks = device.memory.zeros, model.shape.hidden, model.shape.codebooks
        # Each step's inputs: `_width` columns of rows, then at most as many tiles as rows.
        self._rows = zeros("state", (max_tokens * (self._width + 4),), torch.int64)
        # Number 0 stays zero, for the rows that have none.
        embedding_width = model.shape.embedding_width or hidden
        self._embeddings = zeros("state", (max_tokens + 1, embedding_width), with_range(device.dtype))
        self._rotary = zeros("state", (max_tokens, 3), torch.float32) if model.shape.rotary_axes > 1 else None
        self._hidden = zeros("state", (max_tokens, hidden), device.dtype)
        # For each sample to draw: its row of `_hidden`, its slot and its step.
        self._picks = zeros("state", (3 * slots,), torch.int64)
        self._sampled = zeros("state", (slots, codebooks + 1), torch.int64)
        # By slot: the newest sample, and the blocks. `_decode` enters a new block when it first writes to it.
        self._latest = zeros("state", (slots + 1, codebooks), torch.int64)
        self._table = zeros("state", (slots + 1, -(-max_model_len // BLOCK_SIZE)), torch.int64)
        self._sampler = Sampler(device, slots + 1, model)
        self._scorer = PromptScorer(model, device, slots, loras)
        model.allocate(device.memory, slots)
        self._decoders: dict[tuple[int, bool], Callable[[], None]] = {}
        """By size, and by whether any row has an adapter."""
        self._samplers: dict[tuple[int, bool, bool], Callable[[], None]] = {}
        """The same, and by whether all rows are greedy. Only a large vocabulary has both kinds."""
        self._token_sizes: list[int] = []
        self._batch_sizes: list[int] = []

    def measure(self) -> int:
        """Run the largest step on padding, with a cache of one block, and return its peak memory."""
        self._allocate_cache(0)

        def largest() -> None:
            self._upload_rows(self._max_tokens)
            self._decode(self._max_tokens, self._upload_adapters(self._max_tokens))
            self._upload_picks(self._spare_slot)
            self._sample(self._spare_slot, self._upload_adapters(self._spare_slot))

        # As measured on Qwen's models, whose sampler holds about ten float32 copies of the logits.
        rows, logits = 60_000 * (self._max_tokens - 1024), 76 * self._spare_slot * self._shape.vocab
        guess = (96 << 20) + (self._embeddings.shape[1] << 14) + max(rows, logits)
        return self._device.peak_bytes(largest, guess)

    def start(self, blocks: int) -> None:
        self._allocate_cache(blocks)
        if self._device.is_ported:
            self._device.reserve_pinned(4 * self._max_tokens * self._shape.state_width)
            if self._shape.gives_top_logprobs:
                self._sampler.compile_masks()
            self.capture()

    def capture(self) -> None:
        """Fix the sizes that steps are padded to. Largest first, so the others fit in its memory."""
        self._token_sizes, self._batch_sizes = buckets(self._max_tokens), buckets(self._spare_slot)
        for size in reversed(self._token_sizes):
            self._upload_rows(size)
            for adapted in {False, self._upload_adapters(size)}:
                self._decoders[size, adapted] = self._device.capture(partial(self._decode, size, adapted))
        for size in reversed(self._batch_sizes):
            self._upload_picks(size)
            for kind in product(
                {False, self._upload_adapters(size)}, {False, self._shape.vocab > LARGEST_VOCAB}
            ):
                self._samplers[size, *kind] = self._device.capture(partial(self._sample, size, *kind))

    def launch(self, batch: list[Work]) -> Launched:
        """Enqueue a step. It changes no sequence unless it succeeds."""
        return self.sample(batch, self.decode(batch)) if batch else Launched([])

    def decode(self, batch: list[Work]) -> Decoded:
        """The first half of `launch`. No other step may come between the two."""
        new = [work for work in batch if not work.sequence.slot_ready]
        for sequence, start, _, _ in new:
            assert sequence.slot is not None
            self._model.occupy(sequence.slot, sequence.handler)
            if start:
                blocks = np.array(sequence.blocks, np.int64)
                self._device.upload(blocks, self._table[sequence.slot, : len(blocks)])
        picks = self._run_decoder(batch)
        if new:  # Only now, so that the device need not wait for it.
            self._sampler.admit([work.sequence for work in new])
        is_text = self._shape.gives_top_logprobs
        return Decoded(picks, self._scorer.score(self._hidden, batch, self._batch_sizes) if is_text else [])

    def mark(self) -> Download:
        """A download that is ready when all that has been enqueued has ended."""
        return self._device.download(self._sampled[:1])

    def sample(self, batch: list[Work], decoded: Decoded) -> Launched:
        """The second half of `launch`."""
        launched = Launched([work.sequence for work in batch if work.samples], scores=decoded.scores)
        picks = decoded.picks
        if len(launched.sequences) < len(batch):
            picks = picks[[work.samples for work in batch]]
        if self._shape.state_width:
            launched.states = self._state_fetcher.fetch(self._states, batch)
        if launched.sequences:
            size, asking = bucket_for(len(picks), self._batch_sizes), _asking(launched.sequences)
            self._upload_picks(size, picks)
            if self._shape.gives_top_logprobs:
                self._sampler.upload_masks(launched.sequences)
            greedy = self._shape.vocab > LARGEST_VOCAB and not any(
                sequence.job.sampling.temperature for sequence in launched.sequences
            )
            # A graph always keeps the logits, since it cannot know whether anyone will ask.
            kind = size, self._upload_adapters(size, launched.sequences), greedy
            self._samplers.get(kind, partial(self._sample, *kind, bool(asking)))()
            for mode, rows in asking.items():
                self._fetch_logprobs(mode, rows, size, launched)
            launched.samples = self._device.download(self._sampled[: len(picks)])
        launched.last = launched.samples or launched.states.download or self.mark()
        for scores in launched.scores:
            scores.commit()
        for sequence, reached in launched.states.reached:
            sequence.states_sent = reached
        return launched

    def _run_decoder(self, work: list[Work]) -> np.ndarray:
        """Run the decoder, and return `Decoded.picks`."""
        each = [(start, count, s.slot, s.launched, s.prompt_rows + s.sampled) for s, start, count, _ in work]
        starts, counts, slots, steps, on_host = np.array(each, np.int64).T
        ends = counts.cumsum()
        size = bucket_for(int(ends[-1]), self._token_sizes)
        owners = np.arange(len(work)).repeat(counts)
        offsets = np.arange(len(owners)) - (ends - counts)[owners]

        columns = np.empty((self._width, len(owners)), np.int64)
        columns[POSITION] = starts[owners] + offsets
        columns[CACHE_ROW, ends - counts] = [s.cache_row(start) for s, start, _, _ in work]
        for n in np.flatnonzero(counts > 1).tolist():
            own = slice(ends[n] - counts[n], ends[n])
            columns[CACHE_ROW, own] = work[n].sequence.cache_rows(columns[POSITION, own])
        columns[SLOT] = slots[owners]
        columns[IN_SLOT] = columns[POSITION] >= on_host[owners]
        columns[EMBEDDING] = self._upload_embeddings(work)
        columns[FIELDS:] = np.concatenate([s.rows[start : start + count] for s, start, count, _ in work]).T
        if self._rotary is not None:
            axes = np.concatenate([s.rotary(start, start + count) for s, start, count, _ in work])
            self._device.upload(axes, self._rotary[: len(axes)])

        tile_tokens = self._tile_tokens(size)
        [firsts] = (offsets % tile_tokens == 0).nonzero()
        lengths = np.minimum((counts[owners] - offsets)[firsts], tile_tokens)
        tiles = np.array([firsts, lengths, columns[POSITION, firsts], columns[SLOT, firsts]]).T
        self._upload_rows(size, columns, tiles)
        kind = size, self._upload_adapters(size, [one.sequence for one in work], counts)
        self._decoders.get(kind, partial(self._decode, *kind))()
        return np.array([ends - 1, slots, steps]).T

    def _upload_embeddings(self, work: list[Work]) -> np.ndarray:
        """Upload the rows' embeddings, and return each row's index in `_embeddings`."""
        found: dict[int, np.ndarray] = {}
        encoded: list[tuple[np.ndarray, np.ndarray | torch.Tensor]] = []
        rows = 0
        for sequence, start, count, _ in work:
            for places, values, _ in sequence.encodings if start < sequence.prompt_rows else ():
                first, last = places.searchsorted([start, start + count]).tolist()
                if first < last:
                    encoded.append((places[first:last] + (rows - start), values[first:last]))
            if own := sequence.embeddings:
                found |= {rows + n: own[start + n] for n in range(count) if start + n in own}
            rows += count
        numbers = np.zeros(rows, np.int64)
        if found:
            self._embeddings[1 : 1 + len(found)] = self._device.upload(np.stack(list(found.values())))
            numbers[list(found)] = range(1, 1 + len(found))
        at = 1 + len(found)
        if any(values.shape[1] < self._embeddings.shape[1] for _, values in encoded):
            self._embeddings[at : at + sum(len(places) for places, _ in encoded)].zero_()
        for places, values in encoded:
            self._embeddings[at : at + len(places), : values.shape[1]] = self._device.take(values)
            numbers[places] = np.arange(at, at + len(places))
            at += len(places)
        return numbers

    def _fetch_logprobs(self, mode: str, numbers: list[int], size: int, launched: Launched) -> None:
        """Compute logprobs outside the graph, so that only the rows that ask pay for it."""
        asking, rows = [launched.sequences[row] for row in numbers], self._device.upload(np.array(numbers))
        _, slots, steps = self._picks[: 3 * size].view(3, size)[:, rows]
        top = max(sequence.job.sampling.logprobs or 0 for sequence in asking)
        ids, processed = self._sampled[rows, :-1], mode == "processed_logprobs"
        logprobs = self._sampler.logprobs(rows, slots, steps, ids, processed, top)
        launched.logprobs.append((asking, self._device.download(logprobs)))

    def _allocate_cache(self, blocks: int) -> None:
        shape, rows, empty = self._shape, (blocks + 1) * BLOCK_SIZE, self._device.memory.empty
        cache_shape = shape.layers, 2, rows, shape.kv_heads, shape.head_dim
        self._cache = empty("kv_cache", cache_shape, self._device.cache_dtype)
        # States may come from the residual stream, beyond float16's range. Any card can store bfloat16.
        dtype = torch.bfloat16 if self._device.dtype == torch.float16 else self._device.dtype
        self._states = empty("kv_cache", (rows, shape.state_width), dtype)

    def _tile_tokens(self, size: int) -> int:
        if not (self._device.is_ported or self._token_sizes):
            return size  # Plain attention takes a request's rows whole.
        # Small steps are mostly decodes, which would leave a tall tile empty.
        query_rows = 16 if size <= max(256, 2 * self._spare_slot) else 64
        return max(1, query_rows * self._shape.kv_heads // self._shape.heads)

    def _tile_count(self, size: int) -> int:
        return min(size, size // self._tile_tokens(size) + self._spare_slot)

    def _upload_rows(self, size: int, columns: np.ndarray = NOTHING, tiles: np.ndarray = NOTHING) -> None:
        """Pad `columns` `[fields and ids, rows]` and `tiles` `[tiles, 4]`, and send them as one array."""
        host = np.zeros(self._width * size + 4 * self._tile_count(size), np.int64)
        padded = host[: self._width * size].reshape(self._width, size)
        padded[CACHE_ROW], padded[SLOT] = SCRATCH * BLOCK_SIZE, self._spare_slot
        padded[: len(columns), : columns.shape[1]] = columns
        host[self._width * size :][: tiles.size] = tiles.ravel()
        self._device.upload(host, self._rows[: len(host)])

    def _upload_picks(self, size: int, picks: np.ndarray = NOTHING) -> None:
        padded = np.zeros((3, size), np.int64)
        padded[1] = self._spare_slot
        padded[: picks.shape[1], : len(picks)] = picks.T
        self._device.upload(padded.ravel(), self._picks[: 3 * size])

    def _upload_adapters(
        self, size: int, sequences: list[Sequence] | None = None, counts: np.ndarray | int = 1
    ) -> bool:
        """Whether to run a graph with adapters, for `counts` rows of each sequence, or for padding alone."""
        if self._loras is None or (sequences and all(one.adapter is None for one in sequences)):
            return False
        self._loras.upload(
            [None if one.adapter is None else one.job.lora for one in sequences or ()], counts, size
        )
        return True

    def _adapters(self, size: int, adapted: bool) -> AbstractContextManager[None]:
        return self._loras.applied(size) if self._loras and adapted else nullcontext()

    def _decode(self, size: int, adapted: bool) -> None:
        columns = self._rows[: self._width * size].view(self._width, size)
        tiles = self._rows[self._width * size :][: 4 * self._tile_count(size)].view(-1, 4)
        positions, cache_rows, slots, in_slot, numbers = columns[:FIELDS]
        ids = columns[FIELDS:].T.clone(memory_format=torch.contiguous_format)
        ids[:, : self._shape.codebooks] += self._latest[slots] * in_slot[:, None]
        self._table[slots, positions // BLOCK_SIZE] = cache_rows // BLOCK_SIZE
        rotary = None if self._rotary is None else self._rotary[:size]
        tile_tokens = self._tile_tokens(size)
        layout = Layout(positions, cache_rows, tiles, self._table, tile_tokens, 0, rotary, size == 1)
        with self._adapters(size, adapted):
            hidden, states = self._model.step(ids, self._embeddings[numbers], layout, self._cache)
        self._hidden[:size] = hidden
        if self._shape.state_width:
            self._states[cache_rows] = states.to(self._states.dtype)

    def _sample(self, size: int, adapted: bool, greedy: bool = False, keep_logits: bool = True) -> None:
        tokens, slots, steps = self._picks[: 3 * size].view(3, size)
        model = partial(self._model.sample, self._hidden[tokens])
        with self._adapters(size, adapted):
            ids, faults = self._sampler.sample(slots, steps, model, keep_logits, greedy)
        self._latest[slots] = ids
        torch.cat([ids, faults[:, None]], dim=1, out=self._sampled[:size])


def _asking(sequences: list[Sequence]) -> dict[str, list[int]]:
    """For each `logprobs_mode`, the rows that want logprobs."""
    by_mode: dict[str, list[int]] = {}
    for row, sequence in enumerate(sequences):
        if sequence.job.sampling.logprobs is not None:
            by_mode.setdefault(sequence.job.sampling.logprobs_mode or "raw_logprobs", []).append(row)
    return by_mode
