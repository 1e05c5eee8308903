"""What the processor tells the listener, and the sample rates of the audio that goes in and comes out."""

import msgspec
import numpy as np

LISTENER_RATE = 16000
SAMPLE_RATE = 24000


class ListenerInput(msgspec.Struct):
    windows: list[np.ndarray]
    """Mono float32 at `LISTENER_RATE`, each short enough for Whisper to hear whole. Silence has none."""
    language: str | None = None
    """One of Whisper's language codes, or None to detect the language."""
    clips: list[int] = []
    """For each window, the number of the clip that it is from. Empty if all are from the first."""
