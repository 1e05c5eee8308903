"""Cuts a long text into segments that are spoken one after another in the same voice."""

import copy
from collections import deque
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from omni_core import InvalidRequestError
from omni_core.orchestrator import Orchestrator
from omni_core.outputs import Audio, Finished, Output
from omni_core.request import Plan, Request, Speech
from omni_models.processing.speech import sentences
from omni_models.processing.speech.plain import has_speech
from omni_models.processing.validate import check_unicode

MAX_CHARACTERS = 200_000
# In bytes of UTF-8, which follow the time that a text takes to say more closely than its characters do.
SHORT_BYTES = 2048
"""The longest text that is not split."""
SEGMENT_BYTES = 400
"""The target size of a segment: short enough for its audio to serve as a clip to clone."""


class Segment(NamedTuple):
    text: str
    after_pause: bool = False


def check(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise InvalidRequestError(
            f"input has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Send it in parts.",
            "input",
        )
    check_unicode(text, "input")


def split(text: str, most: int = SEGMENT_BYTES) -> list[Segment]:
    """Split a text into segments, each with as many sentences of one paragraph as fit in `most` bytes.
    Segments with nothing to say are dropped, unless that is all of them."""
    segments: list[Segment] = []
    for sentence, starts_paragraph in sentences.split(text):
        if segments and not starts_paragraph and _size(segments[-1].text + sentence) <= most:
            segments[-1] = Segment(segments[-1].text + sentence, segments[-1].after_pause)
        else:
            segments.append(Segment(sentence, starts_paragraph))
    spoken = (segment for segment in segments if has_speech(segment.text))
    kept = [Segment(segment.text.strip(), segment.after_pause and n > 0) for n, segment in enumerate(spoken)]
    return kept or segments[:1]


def saying(request: Request, text: str) -> Request:
    assert request.speech is not None
    return replace(request, speech=replace(request.speech, text=text))


class SegmentedText:
    """The segments of one text that are still to be spoken, and the voice to speak them in."""

    def __init__(self, orchestrator: Orchestrator, request: Request, speech: Speech) -> None:
        self._planner = partial(orchestrator.plan, loras=orchestrator.loras)
        self._request, self._speech = request, speech
        self._pause_samples = round(sentences.PARAGRAPH_PAUSE * orchestrator.pipeline.sample_rate)
        self.owes_pause = False
        """Whether silence is to come before the next audio."""
        self.codes: list[np.ndarray] = []
        self.is_reference = False
        """Whether the newest segment samples a new voice, and so is the reference for the rest."""
        self._reference_text = ""
        """The transcript of `codes`."""
        self.ends: dict[str, Finished] = {}
        """Each stage's end, summed over the segments so far."""
        check(speech.text)
        by_sentence = _is_timed_by_sentence(orchestrator, speech)
        is_short = not (by_sentence or _is_long(speech.text))
        most = 0 if by_sentence else SEGMENT_BYTES
        self.left = deque([Segment(speech.text)] if is_short else split(speech.text, most))
        self.first = self.plan_next()
        if is_short and self.is_reference and _size(speech.text) > SEGMENT_BYTES:
            self.left = deque(split(speech.text))
            self.first = self.plan_next()
        self.texts = [self._said, *(segment.text for segment in self.left)]
        if self.left:
            # What cannot fit fails before any audio.
            self._planner(saying(self.request, max((segment.text for segment in self.left), key=_size)))
            self.first.max_samples = None

    @property
    def request(self) -> Request:
        return replace(self._request, speech=self._speech)

    def plan_next(self) -> Plan:
        """Plan the next segment. It blocks."""
        self._said = self.left.popleft().text
        plan = self._planner(saying(self.request, self._said))
        self._speech = replace(self._speech, ref_audio=plan.ref_audio or self._speech.ref_audio)
        # A heading alone is too little to keep a voice by, so what follows it is added.
        is_too_short = 0 < _size(self._reference_text) < SEGMENT_BYTES // 4
        self.is_reference = plan.draws_voice or is_too_short
        return plan

    def note(self, stage: str, chunk: Output) -> None:
        """Take account of a chunk. A paragraph's first audio gets its pause here, in place."""
        if isinstance(chunk, Audio) and self.owes_pause:
            chunk.samples, self.owes_pause = np.pad(chunk.samples, (self._pause_samples, 0)), False
        if isinstance(chunk, Audio) and self.is_reference and chunk.codes is not None:
            self.codes.append(chunk.codes.copy())
        elif isinstance(chunk, Finished):
            before = self.ends.get(stage, Finished("stop"))
            self.ends[stage] = replace(
                before if before.reason == "length" else chunk,
                tokens_in=before.tokens_in + chunk.tokens_in,
                tokens_out=before.tokens_out + chunk.tokens_out,
                seconds=before.seconds + chunk.seconds,
            )

    def end_segment(self) -> None:
        if self.is_reference and self.codes:
            self._reference_text = f"{self._reference_text} {self._said}".lstrip()
            codes = np.concatenate(self.codes)
            self._speech = replace(self._speech, ref_codes=codes, ref_text=self._reference_text)

    def fork(self) -> "SegmentedText":
        """A copy for another sample. Call it before anything is spoken."""
        other = copy.copy(self)
        other.left, other.ends, other.codes = self.left.copy(), {}, []
        return other


def begin(
    orchestrator: Orchestrator, request: Request, series: bool = False
) -> tuple[Plan, SegmentedText | None]:
    """Plan a request, or its first segment. It blocks. With `series`, a short text is segmented too."""
    text = request.speech.text if request.speech else request.prompt or ""
    # Logprobs are of one sequence.
    is_long = _is_long(text) and request.sampling[0].logprobs is None
    if is_long and not request.speech and orchestrator.pipeline.numbered[0].output in (None, "audio"):
        # A model that writes no text reads a bare prompt aloud.
        request = replace(request, speech=Speech(text=text, voice=request.voice), prompt=None, voice=None)
    if not (request.speech and (is_long or series or _is_timed_by_sentence(orchestrator, request.speech))):
        return orchestrator.plan(request), None
    segmented_text = SegmentedText(orchestrator, request, request.speech)
    return segmented_text.first, segmented_text


def _is_timed_by_sentence(orchestrator: Orchestrator, speech: Speech) -> bool:
    """Whether each sentence is a segment. Its times are then exact, and need no aligner."""
    if not (speech.times and speech.text):
        return False
    return speech.times == "sentence" or orchestrator.processor.reading(speech).by_sentence


def _is_long(text: str) -> bool:
    return len(text) > SHORT_BYTES or _size(text) > SHORT_BYTES


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))
