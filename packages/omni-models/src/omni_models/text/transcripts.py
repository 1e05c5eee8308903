"""What a listener heard in a request's clips, and its place in a thinker's prompt."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from omni_core.errors import InvalidRequestError
from omni_models.text.messages import TextChunk


class Transcripts:
    def __init__(self) -> None:
        self._pieces: defaultdict[int, list[str]] = defaultdict(list)

    def add(self, chunk: TextChunk) -> None:
        self._pieces[chunk.clip].append(chunk.text)

    def fill(self, around: Sequence[str], question_clips: Sequence[int], escape: Callable[[str], str]) -> str:
        """The whole prompt. See `ThinkerInput` for the first two."""
        if question_clips and not any(self._pieces[clip] for clip in question_clips):
            raise InvalidRequestError(
                "No speech was heard in the audio. Record it again, or type the question.", "audio"
            )
        text, *rest = around
        return text + "".join(escape(" ".join(self._pieces[clip])) + after for clip, after in enumerate(rest))
