"""One request in the thinker: its prompt, which waits for the encoder, its text, and the talker's share."""

from dataclasses import dataclass

import numpy as np

from omni_core.errors import StageError
from omni_core.runners.autoregressive.script import Rows
from omni_core.stage import Job
from omni_models.multimodal.config import Config
from omni_models.multimodal.messages import Encoded, ThinkerInput, Thought
from omni_models.text.script import TextScript
from omni_models.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class _Wanted:
    listed: frozenset[int]
    first_of_reply: int | None

    def __contains__(self, row: object) -> bool:
        assert isinstance(row, int | np.integer)
        return row in self.listed or (self.first_of_reply is not None and int(row) >= self.first_of_reply)


class MultimodalScript(TextScript):
    def __init__(self, vocabulary: Vocabulary, config: Config, job: Job) -> None:
        super().__init__(vocabulary, [config.thinker.eos_token_id], job)
        self._input: ThinkerInput = job.input
        self._width = config.thinker.embedding_width
        self._rows = Rows(np.array(self._input.ids, np.int64)[:, None], positions=self._input.positions)
        if self._input.positions is not None:
            # The reference goes on from the last row, even where a wide video has reached further.
            self._rows.next_position = float(self._input.positions[-1].max()) + 1
        self._arrived = self._sampled = 0
        self._states: list[np.ndarray] = []
        if job.has_downstream:
            reply = len(self._input.ids) if self._input.reply_states else None
            self.state_rows = _Wanted(frozenset(self._input.state_rows), reply)
        self._begin_if_whole()

    def receive(self, payload: Encoded) -> None:
        placement, embeddings = self._input.media[self._arrived], payload.embeddings
        if len(embeddings) != len(placement.rows):
            raise StageError(f"the encoder gave {len(embeddings)} rows in place of {len(placement.rows)}")
        if missing := self._width - embeddings.shape[1]:
            embeddings = np.pad(embeddings, ((0, 0), (0, missing)))  # Sound takes no part in DeepStack.
        rows = placement.rows.tolist()
        self._rows.ids[placement.rows] = -1
        self._rows.embeddings.update(zip(rows, embeddings, strict=True))
        self._rows.digests.update(dict.fromkeys(rows, placement.digest))
        self._arrived += 1
        self.job.consumed()
        self._begin_if_whole()

    def states(self, states: np.ndarray) -> None:
        self._states.append(states)

    def emit(self, codes: np.ndarray, is_stop: bool) -> str | None:
        stop = super().emit(codes, is_stop)
        self._sampled += 1
        is_last = is_stop or stop is not None or self._sampled == self.limit
        if self._states or not is_last:
            states = np.concatenate(self._states) if self._states else None
            self._states = []
            self.job.send(Thought([] if is_last else [int(codes[0])], states))
        return stop

    def _begin_if_whole(self) -> None:
        if self._arrived == len(self._input.media):
            self._begin(self._input.ids, self._rows)
