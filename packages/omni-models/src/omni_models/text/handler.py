"""One request in the thinker: its prompt, which may arrive late, and its text."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from omni_core.outputs import Text
from omni_core.runners.autoregressive.handler import RequestHandler, Rows
from omni_core.stage import Job
from omni_models.processing.detokenizer import Detokenizer
from omni_models.processing.reply import Prose, ReplyParser, ReplyPart
from omni_models.processing.vocabulary import Vocabulary
from omni_models.text.messages import TextChunk, ThinkerInput
from omni_models.text.transcripts import Transcripts


class TextHandler(RequestHandler):
    """Outputs tokens and their text, and passes their prose to `_speak`. `_begin` sets the prompt."""

    writes_text = True

    def __init__(self, vocabulary: Vocabulary, eos_ids: Sequence[int], job: Job) -> None:
        super().__init__(job)
        self.eos_ids = eos_ids
        self._vocabulary = vocabulary
        self._parser = ReplyParser(job.input.reply_prefix) if job.has_downstream else None
        if constraints := job.input.constraints:
            self.bad_words, self.grammar = constraints.bad_words, constraints.grammar

    def emit(self, codes: np.ndarray, is_stop: bool) -> str | None:
        token = int(codes[0])
        text = self._detokenizer.flush() if is_stop else self._detokenizer.add(token)
        self._output(text + self._detokenizer.stop_text(token) if is_stop else text, [token])
        if self._parser:
            self._speak(_prose(self._parser.add(text)), [] if is_stop else [token], last=False)
        return self._detokenizer.stop

    def flush(self) -> None:
        if text := self._detokenizer.flush():
            self._output(text, [])
        if self._parser:
            self._speak(_prose([*self._parser.add(text), *self._parser.finish()]), [], last=True)

    @abstractmethod
    def _speak(self, prose: list[Prose], tokens: list[int], last: bool) -> None:
        """Send the next stage the prose that has become final with `tokens`, which hold no end token."""

    def _begin(self, ids: list[int], rows: Rows | None = None) -> None:
        self.prompt = rows or Rows(np.array(ids, dtype=np.int64)[:, None])
        self.penalized_ids = ids
        self._detokenizer = Detokenizer(self._vocabulary, self.job.sampling, ids)

    def _output(self, text: str, tokens: list[int]) -> None:
        logprobs = [self.logprobs] if tokens and self.logprobs else []
        text = text if self.job.sampling.detokenize else ""
        self.job.output(Text(text, tokens, logprobs, self.prompt_logprobs))
        self.prompt_logprobs = None


class ThinkerHandler(TextHandler):
    def __init__(self, vocabulary: Vocabulary, eos_ids: Sequence[int], job: Job) -> None:
        super().__init__(vocabulary, eos_ids, job)
        self._input: ThinkerInput = job.input
        self._transcripts = Transcripts()
        if self._input.around is None:
            self._begin(self._input.ids)

    def receive(self, payload: TextChunk) -> None:
        self._transcripts.add(payload)
        self.job.consumed()

    def close(self) -> None:
        if self._input.around is None:
            return
        text = self._transcripts.fill(self._input.around, self._input.question_clips, self._vocabulary.escape)
        self._begin(self._vocabulary.encode(text))

    def _speak(self, prose: list[Prose], tokens: list[int], last: bool) -> None:
        if prose:
            self.job.send(TextChunk("".join(part.text for part in prose)))


def _prose(parts: list[ReplyPart]) -> list[Prose]:
    return [part for part in parts if isinstance(part, Prose)]
