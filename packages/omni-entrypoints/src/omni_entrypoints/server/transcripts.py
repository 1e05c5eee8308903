"""The words of recent spoken replies, for a history that names a reply by its `audio.id` alone."""

import secrets
import sys
import time
from collections.abc import Callable, Sequence

from cachetools import TTLCache

from omni_entrypoints.inputs.chat import Turn

LIFETIME_SECONDS = 3600
MAX_BYTES = 64 << 20
ENTRY_BYTES = 512
"""The memory counted for an entry's id and the cache's own records."""


class Transcripts:
    """Transcripts by audio id. When it is full, the least recently used go first."""

    def __init__(self, max_bytes: int = MAX_BYTES, timer: Callable[[], float] = time.monotonic) -> None:
        self._texts: TTLCache[str, str] = TTLCache(
            max_bytes, LIFETIME_SECONDS, timer, lambda text: ENTRY_BYTES + sys.getsizeof(text)
        )

    @staticmethod
    def new_id() -> str:
        """A secret audio id. The request's id is logged, and whoever has this one can replay the reply."""
        return f"audio_{secrets.token_hex(16)}"

    def keep(self, audio_id: str, text: str) -> None:
        self._texts[audio_id] = text

    def fill(self, turns: Sequence[Turn]) -> None:
        """Give each turn the text of its audio, if that is known and the turn came without."""
        for turn in turns:
            if turn.audio and turn.audio.transcript is None:
                turn.audio.transcript = self._texts.get(turn.audio.id or "")
