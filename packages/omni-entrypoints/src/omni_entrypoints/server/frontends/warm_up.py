"""A new frontend's rehearsal of a request. A fork copies each page of memory when it first writes to it, and
has no threads yet, which would add tens of milliseconds to its first caller's wait."""

import contextlib
import io
import wave

from omni_entrypoints.engine.engine import Engine
from omni_entrypoints.inputs.media.sources import load_clip
from omni_entrypoints.server.playground import abilities
from omni_entrypoints.server.realtime import turn_model
from omni_entrypoints.server.settings import Settings
from omni_entrypoints.threads import offload


async def warm_up(engine: Engine, settings: Settings) -> None:
    """Decode a clip, and plan a request of each kind. Nothing is submitted."""
    with wave.open(file := io.BytesIO(), "wb") as silence:
        silence.setparams((1, 2, 16000, 0, "NONE", ""))
        silence.writeframes(bytes(32000))
    with contextlib.suppress(Exception):  # What fails here will fail for a caller too, who is told why.
        await load_clip(file.getvalue(), "audio", max_seconds=2)
        await offload(0, abilities, engine)
        if settings.turn_model:
            await turn_model.loader(settings.turn_model).get()
