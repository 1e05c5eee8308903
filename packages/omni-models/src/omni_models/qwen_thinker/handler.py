"""One request in the thinker: its prompt, which waits for the encoder, its text, and the talker's share."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from omni_core.errors import StageError
from omni_core.runners.autoregressive.handler import Rows
from omni_core.stage import Job
from omni_models.processing.reply import Prose
from omni_models.processing.vocabulary import Vocabulary
from omni_models.qwen_thinker.config import Config
from omni_models.qwen_thinker.messages import Encoded, ThinkerInput, Thought
from omni_models.qwen_thinker.spoken_tokens import SpokenTokens
from omni_models.text.handler import TextHandler


@dataclass(frozen=True)
class _Wanted:
    listed: frozenset[int]
    first_of_reply: int | None

    def __contains__(self, row: object) -> bool:
        assert isinstance(row, int | np.integer)
        return row in self.listed or (self.first_of_reply is not None and int(row) >= self.first_of_reply)


class MultimodalHandler(TextHandler):
    def __init__(self, vocabulary: Vocabulary, config: Config, job: Job) -> None:
        super().__init__(vocabulary, [config.thinker.eos_token_id], job)
        self._input: ThinkerInput = job.input
        self._width = config.thinker.embedding_width
        self._rows = Rows(np.array(self._input.ids, np.int64)[:, None], positions=self._input.positions)
        if self._input.positions is not None:
            # The reference goes on from the last row, even where a wide video has reached further.
            self._rows.next_position = float(self._input.positions[-1].max()) + 1
        self._arrived = 0
        self._spoken = SpokenTokens(vocabulary, starts_in_prose=not self._input.reply_prefix)
        self._prompt_states: list[np.ndarray] = []
        self._prompt_states_left = len(self._input.state_rows)
        self._reply_states: list[np.ndarray] = []
        self._awaited = deque[int]()
        """Indices into `_reply_states`, of the tokens that were sent without their state."""
        if job.has_downstream:
            self.reads_last_state = self._input.reply_states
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
        if count := min(self._prompt_states_left, len(states)):
            self._prompt_states.append(states[:count])
            self._prompt_states_left -= count
        # A copy, because a view would keep the whole batch's states alive.
        self._reply_states.extend(states[count:].copy())

    def _speak(self, prose: list[Prose], tokens: list[int], last: bool) -> None:
        spoken = self._spoken.add(tokens, self._detokenizer.newest, prose)
        if last:
            spoken += self._spoken.finish()
        if self._input.reply_states:
            self._awaited.extend(index for _, index in spoken)
        states, self._prompt_states = self._prompt_states, []
        while self._awaited and self._awaited[0] < len(self._reply_states):
            states.append(self._reply_states[self._awaited.popleft()][None])
        if spoken or states:
            ids = [token for token, _ in spoken]
            self.job.send(Thought(ids, np.concatenate(states) if states else None))

    def _begin_if_whole(self) -> None:
        if self._arrived == len(self._input.media):
            self._begin(self._input.ids, self._rows)
