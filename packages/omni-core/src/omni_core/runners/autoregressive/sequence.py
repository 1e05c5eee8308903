"""One request in the autoregressive runner. It keeps every input row, so preemption only replays."""

import hashlib
import math
import os
from collections.abc import Callable, Collection
from functools import partial

import numpy as np

from omni_core.device.budget import BLOCK_SIZE
from omni_core.errors import InvalidRequestError, StageError
from omni_core.outputs import FinishReason, Logprobs, PromptLogprobs
from omni_core.runners.autoregressive.handler import Encoding, RequestHandler, Rows
from omni_core.runners.autoregressive.masks import TokenMask
from omni_core.runners.autoregressive.model import ModelSpec
from omni_core.stage import UNBOUNDED

MARK_BYTES = 16
NO_POSITIONS = np.zeros((0, 3), np.float32)


class Sequence:
    def __init__(
        self,
        handler: RequestHandler,
        shape: ModelSpec,
        max_model_len: int,
        seed: int,
        gives_processed: bool = False,
    ) -> None:
        self.handler, self.job, self.seed = handler, handler.job, seed
        self.rank = (self.job.priority, self.job.id)
        self._shape, self._max_model_len = shape, max_model_len
        handler.reads_last_state &= not self.job.prefill_only
        sampling = self.job.sampling
        asked = sampling.stop_token_ids or []
        self.end_ids = {*handler.eos_ids, *asked}
        self.stop_ids = set(asked) if sampling.ignore_eos else self.end_ids
        self._check_vocabulary(self.end_ids, "stop_token_ids")
        if sampling.logprobs and not shape.gives_top_logprobs:
            raise InvalidRequestError(
                f"Stage '{self.job.stage}' gives logprobs of the sampled ids alone. Set logprobs to 0.",
                "logprobs",
            )
        if sampling.logprobs_mode == "processed_logprobs" and not gives_processed:
            raise InvalidRequestError(
                f"Stage '{self.job.stage}' gives only raw logprobs on this engine. Leave logprobs_mode out, "
                "or start with engine='native'.",
                "logprobs_mode",
            )
        self.mask: TokenMask | None = None
        self.is_late = False
        """Whether it stays out of the steps until its grammar has made its next mask."""
        self.scored = UNBOUNDED
        """Until all its `prompt_logprobs` have been launched: for how many rows they have been."""
        if (sampling.text_options or handler.grammar) and not self.job.prefill_only:
            self._take_text_options()
        self.rows = np.zeros((0, len(shape.id_limits)), np.int32)
        """The prompt's ids, then room for all it may generate. What has not reached the host is zero."""
        self.prompt_rows = 0
        """The prompt's length, or 0 until it is known."""
        self.limit = 0
        """The most samples it may draw, counting the one that `RequestHandler.reads_last_state` adds."""
        self._ending: Callable[[], None] | None = None
        """The call that finishes the job, set once the last sample is known."""
        self.sampled = self.fed = 0
        """Generated rows that hold their sample, and that hold their `Feed`."""
        self.embeddings: dict[int, np.ndarray] = {}
        self.encodings: list[Encoding] = []
        self._marks = bytearray()
        """For each row of a prompt with encodings, a hash of its encoding's digest, or zeros."""
        self._salt = b""
        self._positions = NO_POSITIONS
        self._next_position = 0.0
        self._plain_rows = math.inf
        """Leading rows whose position is their own number, on every axis."""
        self.states_sent = 0
        """Rows whose states, if the handler wants them, are on their way to it."""
        self.in_flight = 0
        """Samples launched and not yet collected."""
        self.computed = 0
        """Rows whose keys and values are in the cache, or on their way."""
        self.queued = False
        self.adapter: int | None = None
        """The key of the LoRA adapter that must be on the device for its steps."""
        self.slot: int | None = None
        self.slot_ready = False
        """Whether the slot on the device holds its settings, its history and its newest sample."""
        self.blocks: list[int] = []
        self.published = 0
        """Leading blocks that the prefix cache has been offered."""
        self._hashes: list[bytes] = []

    @property
    def launched(self) -> int:
        return self.sampled + self.in_flight

    @property
    def length(self) -> int:
        """Rows that the next sample depends on."""
        return self.prompt_rows + self.sampled + self.in_flight

    @property
    def reusable_rows(self) -> int:
        """Rows that may come from the prefix cache: those whose logits nobody needs."""
        return min(self.length - 1, self.scored)

    @property
    def runnable(self) -> bool:
        launched = self.sampled + self.in_flight
        return (
            launched < self.limit
            and launched <= self.fed
            and not self.is_late
            and self.in_flight < self.job.send_credit
            and self.in_flight < self.job.output_credit
            # The newest sample lives in the slot until it is collected.
            and (self.slot_ready or not self.in_flight)
        )

    def pull(self) -> None:
        """Take from the handler whatever the next step needs and has arrived. Ids are checked here,
        because a bad index on the device would end every request."""
        if not self.prompt_rows:
            if self.handler.prompt is None:
                return
            self._begin(self.handler.prompt)
        if self.fed < self.sampled + self.in_flight < self.limit:
            if (feed := self.handler.feed(self.fed)) is None:
                return
            row, limits = self.prompt_rows + self.fed, self._shape.id_limits
            if self._shape.codebooks + len(feed.ids) != len(limits):
                raise StageError(f"its handler feeds the ids {feed.ids}, which do not complete a row")
            for column, id_ in enumerate(feed.ids, self._shape.codebooks):
                if not -1 <= id_ < limits[column]:
                    raise InvalidRequestError(f"The input ids {feed.ids} are outside the model's vocabulary.")
                self.rows[row, column] = id_
            if feed.embedding is not None:
                self._embed(row, feed.embedding)
            self.fed += 1

    def close(self, reason: FinishReason) -> bool:
        """Handle the end of the stage before. Returns whether the request finished, having no prompt."""
        self.handler.close()
        self.pull()
        if self.prompt_rows:
            self.limit = min(self.limit, self.handler.max_samples or self.limit)
            return False
        if not self.handler.may_stay_silent:
            raise StageError("the stage before it ended without giving it a prompt")
        self.job.finish(reason)
        return True

    def accept(self, codes: np.ndarray, logprobs: Logprobs | None) -> bool:
        """Record a sample and pass it on. Returns whether it finished the request."""
        handler, first = self.handler, codes.item(0)
        if self.job.prefill_only:
            handler.flush()
            self.job.finish("length", tokens_in=self.prompt_rows)
            return True
        self.rows[self.prompt_rows + self.sampled, : len(codes)] = codes
        self.sampled += 1
        if self._ending is None:
            self.job.made(handler.seconds_per_step or self._shape.seconds_per_step)
            handler.logprobs = logprobs
            is_stop = first in self.stop_ids
            matched = handler.emit(codes, is_stop)
            stopped = is_stop or matched is not None
            if not stopped and self.sampled < self.limit - handler.reads_last_state:
                return False
            stop = first if is_stop and first not in handler.eos_ids else matched
            stop_token = (first, logprobs.chosen) if is_stop and logprobs else None
            reason: FinishReason = "stop" if stopped else "length"
            self._ending = partial(self.job.finish, reason, stop, self.prompt_rows, self.sampled, stop_token)
            if handler.reads_last_state and not is_stop:
                return False
        handler.flush()
        self._ending()
        return True

    def cache_row(self, position: int) -> int:
        return self.blocks[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE

    def cache_rows(self, positions: np.ndarray) -> np.ndarray:
        return np.array(self.blocks)[positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE

    def rotary(self, start: int, stop: int) -> np.ndarray:
        """Float32 `[stop - start, 3]`: the rows' time, height and width."""
        if stop > (known := len(self._positions)):
            # Twice as many, so that a step that decodes only takes a slice.
            later = (self._next_position + np.arange(2 * stop - known)).astype(np.float32)
            self._positions = np.concatenate([self._positions, later[:, None].repeat(3, 1)])
            self._next_position += len(later)
        return self._positions[start:stop]

    def hashes(self, rows: int, skip: int = 0) -> list[bytes]:
        """A hash for each full block within `rows` but the first `skip`, covering all that formed it and
        all before it."""
        known = min(rows, self.prompt_rows + min(self.sampled, self.fed)) // BLOCK_SIZE
        while len(self._hashes) < known:
            span = range(len(self._hashes) * BLOCK_SIZE, (len(self._hashes) + 1) * BLOCK_SIZE)
            digest = hashlib.blake2b(
                self._hashes[-1] if self._hashes else self.job.cache_salt, digest_size=16
            )
            digest.update(self.rows[span.start : span.stop].tobytes())
            if marks := self._marks[span.start * MARK_BYTES : span.stop * MARK_BYTES].rstrip(b"\0"):
                digest.update(len(marks).to_bytes(4) + marks + self._salt)
            for position in span if self.embeddings else ():
                if position in self.embeddings:
                    digest.update(position.to_bytes(4) + self.embeddings[position].tobytes())
            if span.stop > self._plain_rows:
                digest.update(self.rotary(span.start, span.stop).tobytes())
            self._hashes.append(digest.digest())
        return self._hashes[skip:known]

    def outdate_encodings(self) -> None:
        """The encoder's weights may change, after which equal digests no longer mean equal values. So no
        other request may share the blocks that these encodings go into."""
        self._salt, self._hashes = os.urandom(16), []

    def _take_text_options(self) -> None:
        handler, sampling = self.handler, self.job.sampling
        through_handler = {"bad_words": handler.bad_words, "structured_outputs": handler.grammar}
        for name in sampling.text_options:
            if not (handler.writes_text and through_handler.get(name, True)):
                raise InvalidRequestError(f"Stage '{self.job.stage}' takes no {name}. Leave it out.", name)
        self._check_vocabulary(sampling.logit_bias or (), "logit_bias")
        self._check_vocabulary(sampling.allowed_token_ids or (), "allowed_token_ids")
        # A tokenizer may have more tokens than the model, which cannot sample those anyway.
        bad_words = [word for word in handler.bad_words if max(word) < self._shape.vocab]
        if sampling.allowed_token_ids or bad_words or handler.grammar:
            has_grammar = handler.grammar is not None
            self.mask = TokenMask(self._shape.vocab, sampling.allowed_token_ids, bad_words, has_grammar)
        if sampling.prompt_logprobs is not None:
            if not self.job.wants_output:
                raise InvalidRequestError(
                    "prompt_logprobs come with the text. Add 'text' to modalities.", "prompt_logprobs"
                )
            self.scored = 0

    def _begin(self, prompt: Rows) -> None:
        count, extra = len(prompt.ids), self.handler.reads_last_state
        room = self._max_model_len - count - extra
        if count == 0:
            raise InvalidRequestError("The prompt is empty.", "prompt")
        if room < 1:
            raise InvalidRequestError(
                f"The prompt takes {count} tokens in stage '{self.job.stage}', which leaves no room in "
                f"its context of {self._max_model_len}. Shorten it, or raise max_model_len.",
                "prompt",
            )
        limits = self._shape.id_limits
        if prompt.ids.shape != (count, len(limits)) or ((prompt.ids < -1) | (prompt.ids >= limits)).any():
            raise InvalidRequestError("The prompt holds an id outside the model's vocabulary.", "prompt")
        self._check_vocabulary(set(self.handler.penalized_ids), "prompt")
        for position, embedding in prompt.embeddings.items():
            self._embed(position, embedding)
        for encoding in prompt.encodings:
            self._add_encoding(encoding, count)
        if prompt.positions is not None:
            if prompt.positions.shape != (count, 3):
                raise StageError(f"its prompt has {count} rows but positions {list(prompt.positions.shape)}")
            self._positions = prompt.positions.astype(np.float32)
            following = prompt.next_position
            self._next_position = float(prompt.positions.max()) + 1 if following is None else following
            moved = np.append(
                (prompt.positions != np.arange(count)[:, None]).any(1), self._next_position != count
            )
            self._plain_rows = int(moved.argmax()) if moved.any() else math.inf
        self.limit = 1 if self.job.prefill_only else min(self.job.sampling.max_tokens or room, room) + extra
        self.rows = np.zeros((count + self.limit, len(limits)), np.int32)
        self.rows[:count], self.prompt_rows = prompt.ids, count
        if self.scored == 0:
            top = min(self.job.sampling.prompt_logprobs or 0, self._shape.vocab)
            self.handler.prompt_logprobs = PromptLogprobs.blank(self.handler.penalized_ids, top)

    def _embed(self, position: int, embedding: np.ndarray) -> None:
        width = self._shape.embedding_width or self._shape.hidden
        if embedding.shape != (width,) or not np.isfinite(embedding).all():
            raise InvalidRequestError(f"An input embedding must be {width} finite numbers.")
        self.embeddings[position] = embedding.astype(np.float32, copy=False)

    def _add_encoding(self, encoding: Encoding, prompt_rows: int) -> None:
        rows, values, digest = encoding
        width = self._shape.embedding_width or self._shape.hidden
        if values.ndim != 2 or len(values) != len(rows) or values.shape[1] > width:
            raise StageError(f"it was given embeddings {list(values.shape)} for {len(rows)} rows of {width}")
        if len(rows):
            if rows[0] < 0 or rows[-1] >= prompt_rows:
                raise StageError("it was given embeddings for rows outside its prompt")
            self.encodings.append(encoding)
            self._marks = self._marks or bytearray(prompt_rows * MARK_BYTES)
            mark = hashlib.blake2b(digest, digest_size=MARK_BYTES).digest()
            np.frombuffer(self._marks, f"V{MARK_BYTES}")[rows] = mark

    def _check_vocabulary(self, ids: Collection[int], param: str) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self._shape.vocab:
            raise InvalidRequestError(f"Ids in {param} must be from 0 to {self._shape.vocab - 1}.", param)
