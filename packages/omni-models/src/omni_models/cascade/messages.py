"""What the processor tells the listener, and a speaker that is nested in one stage."""

import msgspec
import numpy as np

from omni_core.request import Clip, Leg


class ListenerInput(msgspec.Struct):
    pieces: list[list[Leg]]
    """For each piece of speech, the legs that the recogniser's own processor planned. Silence has none."""
    clips: list[int]
    """For each piece, the number of the clip that it is from."""
    digests: list[bytes] = []
    """For each piece of a question, a hash of its samples. Its words are kept under that."""


class Manner(msgspec.Struct):
    """The fields of `Speech` that say how an answer is spoken."""

    voice: str | None = None
    language: str | None = None
    instructions: str | None = None
    ref_audio: Clip | None = None
    ref_codes: np.ndarray | None = None
    ref_text: str | None = None
    x_vector_only_mode: bool | None = None
    speaker_embedding: np.ndarray | None = None


class SpeakerInput(msgspec.Struct):
    legs: list[Leg] = []
    """For a given text: the legs that the speech model's own processor planned."""
    manner: Manner | None = None
    """For an answer, whose sentences the stage plans itself as they come."""
