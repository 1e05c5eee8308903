"""What the processor tells each Qwen3-TTS stage, and what the encoder tells the talker."""

import msgspec
import numpy as np

from omni_core.runners.autoregressive.handler import PredictorSampling


class EncoderInput(msgspec.Struct):
    samples: np.ndarray
    """Mono float32 at 24 kHz. Empty asks for the fingerprint alone."""
    digest: bytes
    wants_codes: bool
    for_saving: bool = False
    """Whether the caller gets a `VoiceEncoding`. Otherwise the voice goes to the talker."""


class Voice(msgspec.Struct):
    speaker: np.ndarray | None
    """The x-vector: float32 `[talker width]`. A designed voice has none."""
    codes: np.ndarray | None = None
    """The clip's frames `[R, codebooks]`, for in-context cloning."""


class TalkerInput(msgspec.Struct, kw_only=True):
    text: list[int]
    """The ids of the text to speak, without the chat template's tokens. An answer's come from the thinker."""
    role: list[int]
    """The three ids of `<|im_start|>assistant\\n`."""
    instruction: list[int] = []
    """The ids of the instructions, as a user's turn in the chat template."""
    transcript: list[int] = []
    """The ids of the reference clip's transcript, without the chat template's tokens."""
    language_id: int | None = None
    speaker_id: int | None = None
    voice: Voice | None = None
    """A voice the caller gave. One from the encoder stage arrives as a chunk."""
    adapter_voice: bool = False
    """Whether the voice is that of the request's LoRA adapter, which the talker holds."""
    streaming_text: bool
    residual_filter: PredictorSampling
    """How the code predictor samples."""
    limits_frames: bool = False
    """For an answer: whether the length of its text, once that is known, limits its frames."""
