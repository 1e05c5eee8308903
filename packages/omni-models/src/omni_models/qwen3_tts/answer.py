"""The talker's side of an answer that it speaks while a thinker writes it."""

from collections.abc import Callable

from msgspec.structs import replace

from omni_core.runners.autoregressive.handler import Feed
from omni_core.stage import Job
from omni_models.processing.speech.word_stream import WordStream
from omni_models.qwen3_tts.config import Config
from omni_models.qwen3_tts.handler import TalkerHandler, frames_for
from omni_models.qwen3_tts.messages import TalkerInput
from omni_models.text.messages import TextChunk


class AnswerHandler(TalkerHandler):
    """Gives the frames that the whole text would with `non_streaming_mode=False`."""

    may_stay_silent = True

    def __init__(
        self, config: Config, encode: Callable[[str], list[int]], job: Job, silence_ban_frames: int = 0
    ) -> None:
        super().__init__(config, job, silence_ban_frames)
        self._input: TalkerInput = job.input
        self._encode, self._words = encode, WordStream()
        self._text: list[int] = []
        self._is_whole = False
        clip = self._input.voice.codes if self._input.voice else None
        # A clone in context has the transcript, and then the text, beside each frame of its clip.
        self._in_prompt = 1 + (0 if clip is None else len(clip)) - len(self._input.transcript)
        """How many of the text's ids the prompt holds. Below 0, the transcript's last ones are fed first."""

    def receive(self, payload: TextChunk) -> None:  # type: ignore[override]
        self._extend(self._words.add(payload.text))
        self.job.consumed()

    def close(self) -> None:
        self._is_whole = True
        self._extend(self._words.flush())
        if self._input.limits_frames:
            self.max_samples = max(frames_for(len(self._text)), self.job.sampling.min_tokens)

    def feed(self, step: int) -> Feed | None:
        # Padding tells the model that the text is over, so a word that is only late is waited for.
        return super().feed(step) if self._is_whole or step + 1 < len(self._queue) else None

    def _extend(self, words: list[str]) -> None:
        ids = [id_ for word in words for id_ in self._encode(word)]
        self._text += ids
        if self.prompt is not None:
            self._queue[-1:-1] = ids  # The queue ends with the end of the text.
        elif self._text and (self._is_whole or len(self._text) >= self._in_prompt):
            self._begin(replace(self._input, text=self._text), self._input.voice)
