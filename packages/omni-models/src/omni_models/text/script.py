"""One request in the thinker: its prompt, which may arrive late, and its text."""

from collections.abc import Sequence

import numpy as np

from omni_core.errors import InvalidRequestError
from omni_core.outputs import Text
from omni_core.runners.autoregressive.script import Rows, Script
from omni_core.stage import Job
from omni_models.text.detokenizer import Detokenizer
from omni_models.text.messages import ThinkerInput, Words
from omni_models.text.vocabulary import Vocabulary


class TextScript(Script):
    """Gives the caller tokens and their text, once `_begin` has been given the prompt."""

    def __init__(self, vocabulary: Vocabulary, eos_ids: Sequence[int], job: Job) -> None:
        super().__init__(job)
        self.eos_ids = eos_ids
        self._vocabulary = vocabulary

    def emit(self, codes: np.ndarray, is_stop: bool) -> str | None:
        token = int(codes[0])
        self._pass_on(self._detokenizer.flush() if is_stop else self._detokenizer.add(token), [token])
        return self._detokenizer.stop

    def flush(self) -> None:
        if text := self._detokenizer.flush():
            self._pass_on(text, [])

    def _begin(self, ids: list[int], rows: Rows | None = None) -> None:
        self.prompt = rows or Rows(np.array(ids, dtype=np.int64)[:, None])
        self.penalized_ids = ids
        self._detokenizer = Detokenizer(self._vocabulary, self.job.sampling, ids)

    def _pass_on(self, text: str, tokens: list[int]) -> None:
        logprobs = [self.logprobs] if tokens and self.logprobs else []
        self.job.output(Text(text if self.job.sampling.detokenize else "", tokens, logprobs))


class ThinkerScript(TextScript):
    def __init__(self, vocabulary: Vocabulary, eos_ids: Sequence[int], job: Job) -> None:
        super().__init__(vocabulary, eos_ids, job)
        self._input: ThinkerInput = job.input
        self._heard: list[str] = []
        if self._input.around is None:
            self._begin(self._input.ids)

    def receive(self, payload: Words) -> None:
        self._heard.append(payload.text)
        self.job.consumed()

    def close(self) -> None:
        if self._input.around is None:
            return
        if not self._heard:
            raise InvalidRequestError(
                "No speech was heard in the audio. Record it again, or type the question.",
                "audio",
            )
        before, after = self._input.around
        self._begin(self._vocabulary.encode(before + " ".join(self._heard) + after))

    def _pass_on(self, text: str, tokens: list[int]) -> None:
        super()._pass_on(text, tokens)
        if text:
            self.job.send(Words(text))
