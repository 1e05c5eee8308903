"""What has been said in a session, within bounds, and the messages that the model reads of it."""

import hashlib
import re
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from omni_core import InvalidRequestError
from omni_core.request import Clip, Message, Part, RgbImage, ToolCall

MAX_ITEMS = 1024
MAX_BYTES = 32 << 20
MAX_IMAGES = 8
"""They have a limit of their own, so that a camera's frames push out only each other."""
PACE = 15.0
"""Letters a second, for speech whose whole length is not known."""
_WIDE = "\u2e80-\ud7ff\uf900-\ufaff\uff00-\uffef"
_WORD = re.compile(rf"\s*(?:([{_WIDE}])|[^\s{_WIDE}]+)")


def new_id(kind: str) -> str:
    return f"{kind}_{uuid.uuid4().hex[:24]}"


@dataclass(eq=False)
class AudioPart:
    clip: Clip
    transcript: str | None = None
    failure: InvalidRequestError | None = None
    """Why the transcript is empty, if the recogniser refused the clip."""
    _padded: Clip | None = None

    @property
    def padded(self) -> Clip:
        """The clip with silence up to whole hundredths of a second, and at least a second. Its features then
        stay the same when Qwen3-Omni pads it to the prompt's longest clip. It is made and hashed once."""
        if self._padded is None:
            count, rate = len(self.clip.samples), self.clip.rate
            samples = np.zeros(max(count // (rate // 100) + 5, 100) * (rate // 100), np.float32)
            samples[:count] = self.clip.samples
            self.clip = Clip(samples[:count], rate)  # So that the samples are held only once.
            self._padded = Clip(samples, rate, hashlib.sha256(samples.data).digest())
        return self._padded


@dataclass(eq=False)
class ImagePart:
    source: str | RgbImage
    """A data URL, until it is decoded."""
    detail: str


class Clause(NamedTuple):
    """A stretch of a spoken answer whose times are known."""

    characters: int
    """Where it ends in the answer's text."""
    start: float
    end: float


@dataclass(eq=False)
class Item:
    """A message; or a tool call, with `call`; or a tool's result."""

    role: Literal["system", "user", "assistant", "tool"]
    parts: list[str | AudioPart | ImagePart]
    id: str = field(default_factory=lambda: new_id("item"))
    status: str = "completed"
    call: ToolCall | None = None
    call_id: str | None = None
    seconds: float | None = None
    """The length of the audio sent, if the item is a spoken answer."""
    pace: float = PACE
    clauses: list[Clause] = field(default_factory=list)
    cue: str = ""
    """The text that the model gets if the item's audio has no words."""

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))

    @property
    def audio_parts(self) -> list[AudioPart]:
        return [part for part in self.parts if isinstance(part, AudioPart)]

    @property
    def image_parts(self) -> list[ImagePart]:
        return [part for part in self.parts if isinstance(part, ImagePart)]

    @property
    def has_media(self) -> bool:
        return not all(isinstance(part, str) for part in self.parts)

    @property
    def size(self) -> int:
        audio = sum(audio.clip.samples.nbytes for audio in self.audio_parts)
        return audio + len(self.text) + (len(self.call.arguments) if self.call else 0)

    def spoken_whole(self) -> None:
        if self.clauses:  # Marks at the text's end are in no clause.
            self.clauses[-1] = self.clauses[-1]._replace(characters=len(self.text))
        if self.seconds:
            self.pace = sum(map(_letters, _WORD.finditer(self.text.rstrip()))) / self.seconds

    def cut(self, seconds: float) -> None:
        """Keep the words that were mostly said by then. Within a clause, or within all of an answer that has
        none, all letters are taken to last equally long."""
        text, end, left = self.text.rstrip(), 0, seconds * self.pace
        if self.clauses:
            at = max((at for at, clause in enumerate(self.clauses) if clause.start < seconds), default=0)
            clause, end = self.clauses[at], self.clauses[at - 1].characters if at else 0
            text = text[: clause.characters].rstrip()
            letters = sum(map(_letters, _WORD.finditer(text, end)))
            # The last clause's audio may be only the start of it.
            length = max(clause.end - clause.start, letters / (2 * self.pace), 1e-3)
            left = letters * (seconds - clause.start) / length
        for word in _WORD.finditer(text, end):
            if left <= _letters(word) / 2:
                break
            left, end = left - _letters(word), word.end()
        self.parts, self.seconds = [text[:end].rstrip()], seconds


def _letters(word: re.Match[str]) -> int:
    """A word's length in letters. A Chinese, Japanese or Korean character is a syllable, or three."""
    return 3 if word[1] else len(word[0])


class History:
    def __init__(self, dropped: Callable[[Item], None] = lambda item: None) -> None:
        self.items: list[Item] = []
        self._dropped = dropped
        self._evicted: deque[str | None] = deque(maxlen=2 * MAX_ITEMS)

    def was_evicted(self, id: str | None) -> bool:
        """Whether an item or a call of this id was evicted recently. A client may still name it."""
        return id is not None and id in self._evicted

    def get(self, id: str) -> Item | None:
        return next((item for item in self.items if item.id == id), None)

    def before(self, item: Item) -> str | None:
        place = self.items.index(item) if item in self.items else 0
        return self.items[place - 1].id if place else None

    def add(self, item: Item, place: int | None = None) -> None:
        """Insert an item, evicting the oldest turns if the history is full."""
        kept = self.items.copy()
        kept.insert(len(kept) if place is None else place, item)
        every = kept
        if count_images(kept) > MAX_IMAGES:
            for old in [one for one in every if one.image_parts and one is not item]:
                if count_images(kept) > MAX_IMAGES // 2:  # Half, for the reason that `newer` gives.
                    kept = [one for one in kept if one is not old]
        while len(kept) > MAX_ITEMS or sum(one.size for one in kept) > MAX_BYTES:
            if (fewer := newer(kept)) is None or item not in fewer:
                raise InvalidRequestError(
                    f"The conversation holds {MAX_ITEMS} items and {MAX_BYTES >> 20} MiB, and has no older "
                    "turn to drop. Delete some items.",
                    "item",
                )
            kept = fewer
        self.items = every
        self.evict(set(every) - set(kept))

    def evict(self, items: set[Item]) -> None:
        for item in [item for item in self.items if item in items]:
            self.items.remove(item)
            self._evicted += item.id, item.call_id
            self._dropped(item)


def count_images(items: Sequence[Item]) -> int:
    return sum(len(item.image_parts) for item in items)


def newer(items: Sequence[Item]) -> list[Item] | None:
    """The newer half of the turns, with every system message; None if there is only one turn.

    Any drop changes the prompt's start and so loses the prefix cache. Halving makes that rare.
    """
    starts = [place for place, item in enumerate(items) if item.role == "user"] or [0]
    cut = starts[len(starts) // 2]
    kept = [item for place, item in enumerate(items) if place >= cut or item.role == "system"]
    return kept if len(kept) < len(items) else None


def to_messages(items: Sequence[Item], transcribed: bool) -> tuple[list[Message], list[Clip], list[RgbImage]]:
    """Convert items to messages and their media. With `transcribed`, transcripts replace the audio."""
    messages: list[Message] = []
    clips, images = [], []
    for item in items:
        parts = []
        for part in item.parts:
            match part:
                case ImagePart(RgbImage() as image):
                    images.append(image)
                    parts.append(Part("image"))
                case AudioPart() if not transcribed:
                    clips.append(part.padded)
                    parts.append(Part("audio"))
                case (str() as text) | AudioPart(transcript=str() as text) if text:
                    parts.append(Part("text", text))
        call_ids = [item.call_id] if item.call_id else []
        if item.call:
            if not (messages and messages[-1].role == "assistant"):
                messages.append(Message("assistant", ""))
            messages[-1].tool_calls.append(item.call)
            messages[-1].call_ids += call_ids
        elif any(part.type != "text" for part in parts):
            messages.append(Message(item.role, [*parts, Part("text", item.cue)] if item.cue else parts))
        elif (text := "\n".join(part.text for part in parts) or item.cue) or item.role == "tool":
            messages.append(Message(item.role, text, call_ids=call_ids))
    return messages, clips, images
