"""The input buffer, and where in it a turn begins and ends."""

from collections.abc import Callable
from typing import NamedTuple

import msgspec
import numpy as np

from omni_core import InvalidRequestError
from omni_core.request import Clip
from omni_models.processing import voice_activity
from omni_models.processing.voice_activity import FRAME, Silero, trim_to_speech

RATE = voice_activity.RATE
MS = RATE // 1000
MAX_SECONDS = 240
QUIET_SECONDS = 30
"""The audio that turn detection keeps while nobody speaks, for a client that commits by itself."""
ONSET = 2 * FRAME
"""The shortest speech that starts a turn, in samples. Anything shorter is a click."""
PAUSE = 3 * FRAME
"""The silence that makes a pause, unless a `QUIET` frame does so sooner. Silero's score lags behind a word by
some 60 ms. A turn's audio ends where its last pause was found, so that the work on it can begin at once."""
QUIET, AUDIBLE = 1e-3, 3e-2
"""Shares of the power of the turn's loudest frame. An audible frame in a pause may be a word that Silero has
missed, so the turn then keeps all of that silence."""
QUESTIONS = (PAUSE, 7 * FRAME)
"""The silences after which the turn model is asked, until it says yes. It is surer the second time."""
WIDTH = 4
"""Bytes of a sample."""


class Detection(msgspec.Struct, frozen=True):
    threshold: float = 0.5
    prefix_padding_ms: int = 300
    silence_duration_ms: int = 500
    idle_timeout_ms: int | None = None
    create_response: bool = True
    interrupt_response: bool = True
    unfinished_ms: int | None = None
    """With a turn model: the silence that ends a turn which it calls unfinished."""


class TurnBoundary(NamedTuple):
    """A turn's start or, with its audio, its end."""

    ms: int
    clip: Clip | None = None
    waited_ms: int = 0
    """The silence between the end of the audio and the decision that the turn was over."""


class Microphone:
    """The input buffer. Positions are samples from the session's start. With `detection`, `add` blocks."""

    def __init__(self, judge: Callable[[np.ndarray], float] | None = None) -> None:
        self.detection: Detection | None = None
        self._judge = judge or Silero()
        # It grows at its end and shrinks at its start at a cost that does not depend on its length.
        self._held = bytearray()
        self._start = self._end = self._judged = 0
        self._speaking = False
        self._against = 0
        """For how long the frames have contradicted `_speaking`."""
        self._peak = 0.0
        self._pause: int | None = None
        self._is_audible = False
        self._verdicts: list[bool] = []
        """The turn model's, in this pause."""
        self._trimmed = 0
        """The position at the last `drop_silence`."""

    @property
    def seconds(self) -> float:
        return (self._end - self._start) / RATE

    @property
    def turn_seconds(self) -> float:
        """How much of the buffer is known to begin the next turn."""
        return self.seconds if self._speaking or not self.detection else 0.0

    @property
    def ms(self) -> int:
        """How much audio the session has had."""
        return self._end // MS

    @property
    def is_quiet(self) -> bool:
        """Whether no turn has begun, or is about to."""
        return not (self._speaking or self._against)

    @property
    def pause_ms(self) -> int | None:
        """Where the turn's audio ends if the present pause ends the turn. None outside a pause."""
        return None if self._pause is None or self._is_audible else self._pause // MS

    @property
    def question_ms(self) -> int | None:
        """The end of the audio that the turn model is to judge next, once there is any."""
        due = () if any(self._verdicts) else QUESTIONS[len(self._verdicts) :]
        if (
            self._speaking
            and self.detection
            and self.detection.unfinished_ms
            and due
            and self._against >= due[0]
        ):
            return (self._judged - self._against + due[0]) // MS
        return None

    @property
    def needs_verdict(self) -> bool:
        """Whether no more audio is judged before `decide`. Turns then do not depend on the model's speed."""
        least = self.detection.silence_duration_ms * MS if self.detection else 0
        return self.question_ms is not None and self._against >= least

    def would_judge(self, count: int) -> bool:
        """Whether adding this many samples would run Silero."""
        return self.detection is not None and self._end + count >= self._judged + FRAME

    def has_room(self, seconds: float) -> bool:
        """Whether the buffer can take this much more. With turn detection it frees space by itself."""
        return seconds + (0 if self.detection else self.seconds) <= MAX_SECONDS

    def drop_silence(self) -> None:
        """Free space, for a client that streams all the time and commits only after speech. It blocks."""
        if self.detection or self._end - self._trimmed < QUIET_SECONDS * RATE:
            return
        recent = max(self._end - RATE, self._start)  # A word may be beginning.
        speech = trim_to_speech(Clip(self._between(self._start, recent), RATE)).samples
        self._held[: WIDTH * (recent - self._start)] = speech.tobytes()
        self._start, self._trimmed = recent - len(speech), self._end

    def require_room(self, seconds: float) -> None:
        if not self.has_room(seconds):
            raise InvalidRequestError(
                f"The input buffer takes {MAX_SECONDS} s, and this audio was not added. Commit or clear the "
                "buffer, or send less at once.",
                "audio",
            )

    def add(self, samples: np.ndarray) -> list[TurnBoundary]:
        self._held += samples.tobytes()
        self._end += len(samples)
        if self.detection is None:
            self._judged = self._end
            self._set_speaking(False)
            return []
        boundaries = []
        while not self.needs_verdict:
            if self._is_over(self.detection):
                boundaries.append(self._end_turn())
            if self._judged + FRAME > self._end:
                break
            self._judged += FRAME
            frame = self._between(self._judged - FRAME, self._judged)
            if start := self._follow(self._judge(frame), self.detection):
                boundaries.append(start)
            self._find_pause(float(frame @ frame))
        return boundaries

    def decide(self, is_finished: bool) -> list[TurnBoundary]:
        """Take the verdict on the audio up to `question_ms`, and go on as `add` does."""
        self._verdicts.append(is_finished)
        return self.add(np.zeros(0, np.float32))

    def peek(self, until_ms: int | None = None, most: int | None = None) -> Clip:
        """A copy of the buffer up to `until_ms`, or of the last `most` samples of that."""
        end = self._end if until_ms is None else until_ms * MS
        return Clip(self._between(max(self._start, end - (most or end)), end), RATE)

    def take(self, since_ms: int = 0) -> Clip:
        """Remove and return the audio from `since_ms` on. A turn that has begun ends without a boundary."""
        self._forget(since_ms * MS)
        self._judged = self._end
        self._set_speaking(False)
        return self._cut(self._end)

    def _follow(self, chance: float, rules: Detection) -> TurnBoundary | None:
        # A lower bar for going on than for beginning, so that a soft syllable is no pause.
        is_speech = chance >= rules.threshold * (0.7 if self._speaking else 1)
        if is_speech == self._speaking:
            self._set_speaking(is_speech)
        else:
            self._against += FRAME
        if self._speaking:
            return None
        if self._against < ONSET:
            self._forget(self._judged - QUIET_SECONDS * RATE)
            return None
        self._set_speaking(True)
        self._forget(self._judged - ONSET - rules.prefix_padding_ms * MS)
        return TurnBoundary(self._start // MS)

    def _find_pause(self, power: float) -> None:
        if not self._speaking:
            self._peak = 0.0
        elif not self._against:
            self._peak = max(self._peak, power)
        elif self._pause is not None:
            self._is_audible |= power > AUDIBLE * self._peak
        elif self._against >= PAUSE or power <= QUIET * self._peak:
            self._pause = self._judged

    def _is_over(self, rules: Detection) -> bool:
        needed = max(rules.silence_duration_ms, 0 if any(self._verdicts) else rules.unfinished_ms or 0)
        is_full = self._judged + FRAME - self._start > MAX_SECONDS * RATE
        return self._speaking and (is_full or self._against >= max(needed * MS, 1))

    def _end_turn(self) -> TurnBoundary:
        end_ms = self.pause_ms or self._judged // MS
        self._set_speaking(False)
        return TurnBoundary(end_ms, self._cut(end_ms * MS), self._judged // MS - end_ms)

    def _set_speaking(self, speaking: bool) -> None:
        self._speaking, self._against = speaking, 0
        self._pause, self._is_audible, self._verdicts = None, False, []

    def _cut(self, end: int) -> Clip:
        clip = Clip(self._between(self._start, end), RATE)
        self._forget(self._judged)
        return clip

    def _between(self, start: int, end: int) -> np.ndarray:
        first, last = (WIDTH * (at - self._start) for at in (start, end))
        return np.frombuffer(self._held[first:last], np.float32)

    def _forget(self, before: int) -> None:
        if before > self._start:
            del self._held[: WIDTH * (before - self._start)]
            self._start = before
