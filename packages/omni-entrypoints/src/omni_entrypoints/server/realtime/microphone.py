"""The input buffer, and where in it a turn begins and ends."""

from collections.abc import Callable
from typing import Literal, NamedTuple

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
WIDTH = 4
"""Bytes of a sample."""


class Detection(msgspec.Struct, frozen=True):
    type: Literal["server_vad"] = "server_vad"
    threshold: float = 0.5
    prefix_padding_ms: int = 300
    silence_duration_ms: int = 500
    idle_timeout_ms: int | None = None
    create_response: bool = True
    interrupt_response: bool = True


class TurnBoundary(NamedTuple):
    """A turn's start or, with its audio, its end."""

    ms: int
    clip: Clip | None = None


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
            self._judged, self._speaking, self._against = self._end, False, 0
            return []
        boundaries = []
        while self._judged + FRAME <= self._end:
            self._judged += FRAME
            chance = self._judge(self._between(self._judged - FRAME, self._judged))
            if boundary := self._follow(chance, self.detection):
                boundaries.append(boundary)
        return boundaries

    def peek(self) -> Clip:
        """A copy of the buffer."""
        return Clip(self._between(self._start, self._end), RATE)

    def take(self, since_ms: int = 0) -> Clip:
        """Remove and return the audio from `since_ms` on. A turn that has begun ends without a boundary."""
        self._forget(since_ms * MS)
        self._judged, self._speaking, self._against = self._end, False, 0
        return self._cut()

    def _follow(self, chance: float, rules: Detection) -> TurnBoundary | None:
        # A lower bar for going on than for beginning, so that a soft syllable is no pause.
        is_speech = chance >= rules.threshold * (0.7 if self._speaking else 1)
        self._against = 0 if is_speech == self._speaking else self._against + FRAME
        if self._speaking:
            is_full = self._judged + FRAME - self._start > MAX_SECONDS * RATE
            if is_full or self._against >= max(rules.silence_duration_ms * MS, 1):
                self._speaking, self._against = False, 0
                return TurnBoundary(self._judged // MS, self._cut())
        elif self._against >= ONSET:
            self._speaking, self._against = True, 0
            self._forget(self._judged - ONSET - rules.prefix_padding_ms * MS)
            return TurnBoundary(self._start // MS)
        else:
            self._forget(self._judged - QUIET_SECONDS * RATE)
        return None

    def _cut(self) -> Clip:
        clip = Clip(self._between(self._start, self._judged), RATE)
        self._forget(self._judged)
        return clip

    def _between(self, start: int, end: int) -> np.ndarray:
        first, last = (WIDTH * (at - self._start) for at in (start, end))
        return np.frombuffer(self._held[first:last], np.float32)

    def _forget(self, before: int) -> None:
        if before > self._start:
            del self._held[: WIDTH * (before - self._start)]
            self._start = before
