"""The times of the sentences and words of a text that is read aloud.

Each segment is aligned once its audio is whole, beside the segments after it, so no audio waits for this.
"""

import asyncio
from itertools import accumulate, groupby, islice
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from omni_core import UnavailableError
from omni_core.orchestrator import Orchestrator
from omni_core.outputs import Segment, Word
from omni_core.request import Clip, Speech
from omni_entrypoints.engine.aligner import WordAligner
from omni_entrypoints.threads import PER_SAMPLE, offload
from omni_models.processing.languages import NAMES
from omni_models.processing.speech import sentences
from omni_models.processing.speech.plain import plain_text
from omni_models.processing.speech.words import words_of, written_times

MOST_PENDING = 16
"""Segments whose audio may wait for the aligner. With more, their reader waits too."""
FRAME = 0.01
QUIET = 1e-4
"""A frame with less than this share of the power of its segment's loudest is silent."""
PAUSE_FRAMES = 15
"""A longer silence is a pause. Shorter ones occur within words, before a stop consonant."""
MARGIN_FRAMES = 10
"""Of the silence around a segment, the aligner hears this much."""
Timestamps = list[dict[str, str | int]]
_CODES = {name: code for code, name in NAMES.items()}


class SpeechTimes(NamedTuple):
    """In seconds of the model's audio, before any change of speed."""

    sentences: list[Segment]
    words: list[Word]

    def at_speed(self, speed: float | None) -> "SpeechTimes":
        scale = 1 / (speed or 1)
        return SpeechTimes(
            [Segment(one.text, one.start * scale, one.end * scale) for one in self.sentences],
            [Word(one.text, one.start * scale, one.end * scale) for one in self.words],
        )

    def word_timestamps(self) -> Timestamps:
        """The words in vLLM-Omni's shape."""
        return [
            {"word": word.text, "start_ms": round(1000 * word.start), "end_ms": round(1000 * word.end)}
            for word in self.words
        ]


class SpeechTimer:
    """One sample's. It is given each segment's audio, and then its text."""

    def __init__(self, orchestrator: Orchestrator, speech: Speech) -> None:
        self._rate, self._reading = orchestrator.pipeline.sample_rate, orchestrator.processor.reading(speech)
        self._language = self._reading.language or _CODES.get((speech.language or "").lower())
        self._aligner = WordAligner(orchestrator) if speech.times == "word" else None
        if self._aligner:
            self._aligner.check(self._language)
        self.text = speech.text
        self._chunks: list[np.ndarray] = []
        self._samples = 0
        self._tasks: list[asyncio.Task[SpeechTimes]] = []

    def add(self, samples: np.ndarray) -> None:
        self._chunks.append(samples)

    async def end_segment(self, text: str) -> None:
        chunks, self._chunks = self._chunks, []
        self._tasks.append(asyncio.create_task(self._time(chunks, text, self._samples / self._rate)))
        self._samples += sum(map(len, chunks))
        if len(self._tasks) > MOST_PENDING:
            # No deadline of its own, here and in `times`: the engine ends every stream.
            await asyncio.wait([self._tasks[-1 - MOST_PENDING]])

    async def times(self) -> SpeechTimes:
        """Call it when all audio has been read. It raises what the aligner has raised."""
        times = SpeechTimes([], [])
        for task in self._tasks:
            await asyncio.wait([task])
            if task.cancelled():
                raise UnavailableError("The request was aborted before its words were timed.")
            times.sentences.extend(task.result().sentences)
            times.words.extend(task.result().words)
        return times

    def close(self) -> None:
        for task in self._tasks:
            if not (task.cancel() or task.cancelled()):
                task.exception()  # Or asyncio would log one that `times` was never asked for.

    async def _time(self, chunks: list[np.ndarray], text: str, offset: float) -> SpeechTimes:
        cost = sum(map(len, chunks)) * PER_SAMPLE
        samples, loud, written, spoken = await offload(cost, self._prepare, chunks, text)
        if not (len(loud) and written):
            return SpeechTimes([], [])
        if self._aligner is None:
            start, end = (offset + FRAME * loud[[0, -1]]).tolist()
            return SpeechTimes([Segment(" ".join(written), start, end + FRAME)], [])
        first, frame = max(int(loud[0]) - MARGIN_FRAMES, 0), round(FRAME * self._rate)
        clip = Clip(samples[first * frame : (loud[-1] + 1 + MARGIN_FRAMES) * frame], self._rate)
        said = await self._aligner.align(clip, " ".join(spoken), self._language)
        return await offload(
            cost, self._as_written, said, loud - first, written, spoken, offset + first * FRAME
        )

    def _prepare(
        self, chunks: list[np.ndarray], text: str
    ) -> tuple[np.ndarray, np.ndarray, list[str], list[str]]:
        """A segment's samples, the numbers of its loud frames, and its sentences as written and as said."""
        samples, frame = np.concatenate([np.zeros(0, np.float32), *chunks]), round(FRAME * self._rate)
        power = np.square(samples[: len(samples) // frame * frame]).reshape(-1, frame).mean(1)
        [loud] = (power > QUIET * power.max(initial=QUIET)).nonzero()
        written = [plain for sentence in sentences.split(text) if (plain := plain_text(sentence.text))]
        return samples, loud, written, [*map(self._reading.spoken_form, written)]

    def _as_written(
        self, said: list[Word], loud: np.ndarray, written: list[str], spoken: list[str], offset: float
    ) -> SpeechTimes:
        heard = (Word(one.text, offset + one.start, offset + one.end) for one in on_sound(said, loud))
        times = SpeechTimes([], [])
        for sentence, form in zip(written, spoken, strict=True):
            own = [*islice(heard, len(words_of(form)))]
            if words := written_times(words_of(sentence), own, self._reading.spoken_form):
                times.sentences.append(Segment(sentence, words[0].start, words[-1].end))
                times.words.extend(words)
        return times


def on_sound(words: list[Word], loud: np.ndarray) -> list[Word]:
    """The words moved onto the sound, given the numbers of the loud frames.

    An aligner may count a pause to a word, and the start of a word to the comma before it. So each word is
    put in the stretch between pauses that it has most of, and a stretch's words fill it from edge to edge.
    """
    parts = np.split(loud, (np.diff(loud) > PAUSE_FRAMES).nonzero()[0] + 1)
    starts, ends = (FRAME * np.array([(part[0], part[-1] + 1) for part in parts])).T
    overlaps = (np.minimum(ends, word.end) - np.maximum(starts, word.start) for word in words)
    stretches = accumulate((int(overlap.argmax()) for overlap in overlaps), max)
    moved: list[Word] = []
    for at, group in groupby(zip(stretches, words, strict=True), itemgetter(0)):
        low, high = float(starts[at]), float(ends[at])
        own = [
            Word(one.text, *(min(max(time, low), high) for time in (one.start, one.end))) for _, one in group
        ]
        own[0].start, own[-1].end = low, high
        moved += own
    return moved
