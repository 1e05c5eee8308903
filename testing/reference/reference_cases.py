"""The requests on which Omni's Qwen3-TTS is compared with the reference implementation.

`write_reference.py` runs them in the reference's environment, and the parity tests run them in ours.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from testing.checkpoints import tiny_tts

ROOT = Path(__file__).resolve().parents[2]
PUBLISHED = [
    f"Qwen3-TTS-12Hz-{name}"
    for name in ("0.6B-Base", "0.6B-CustomVoice", "1.7B-Base", "1.7B-CustomVoice", "1.7B-VoiceDesign")
]

CHECKPOINTS = {
    "custom": ("custom_voice", "1b7"),
    "custom_small": ("custom_voice", "0b6"),
    "design": ("voice_design", "1b7", ["iPhone", "YouTube"]),
    "base": ("base", "1b7"),
    "base_small": ("base", "0b6"),
}
"""Each one's kind, size, and words that are one token under Qwen's rule for splitting words.
The small ones favour their end token, so their cases stop before the frame limit."""


@dataclass(frozen=True)
class Sound:
    seed: int
    seconds: float
    rate: int = 24000
    channels: int = 1

    def pcm(self):
        """Gliding tones and noise as int16 `[samples, channels]`, different in each channel."""
        rng = np.random.default_rng(self.seed)
        time = np.arange(round(self.seconds * self.rate))[:, None, None] / self.rate
        pitch, wobble = rng.uniform([100, 1], [3000, 6], (self.channels, 4, 2)).transpose(2, 0, 1)
        tones = np.sin(2 * np.pi * pitch * time + 20 * np.sin(wobble * time)) * np.sin(3 * wobble * time)
        sound = 0.2 * tones.sum(-1) + rng.uniform(-0.05, 0.05, (len(time), self.channels))
        return (sound * 32767).astype(np.int16)


@dataclass(frozen=True)
class Case:
    """Fields have the names of a speech request's."""

    checkpoint: str
    text: str = "Good day."
    max_new_tokens: int = 6
    voice: str | None = None
    language: str | None = None
    instructions: str | None = None
    ref_audio: Sound | None = None
    ref_text: str | None = None
    x_vector_only_mode: bool | None = None
    speaker_embedding: list[float] | None = None
    non_streaming_mode: bool | None = None


LONG = "The quick brown fox jumps over the lazy dog, and then it runs home."
EMBEDDING = np.random.default_rng(0).standard_normal(tiny_tts.WIDTH).tolist()
PAST_WINDOW = 3 * tiny_tts.VOCODER_WINDOW

CASES = {
    "preset": Case("custom", LONG, PAST_WINDOW, voice="Ryan"),
    "preset_streaming": Case("custom", max_new_tokens=14, voice="serena", non_streaming_mode=False),
    "one_token": Case("custom", "A", voice="aiden", non_streaming_mode=False),
    "leading_newline": Case("custom", "\n  Grüße, 世界 ", voice="sohee"),
    "instruction": Case("custom", voice="vivian", language="English", instructions="Whisper it."),
    "dialect_auto": Case("custom", voice="eric"),
    "dialect_chinese": Case("custom", voice="Dylan", language="Chinese"),
    "dialect_english": Case("custom", voice="eric", language="English"),
    **{
        name: Case("custom", max_new_tokens=3, voice="uncle_fu", language=name) for name in tiny_tts.LANGUAGES
    },
    **{f"small_{name}": Case("custom_small", LONG, 40, voice=name) for name in ("ono_anna", "ryan", "eric")},
    "design": Case("design", max_new_tokens=12, instructions="A low, slow voice."),
    "design_streaming": Case("design", language="French", instructions="Vive.", non_streaming_mode=False),
    "mixed_case_words": Case("design", "iPhone\nYouTube", instructions="YouTube voice."),
    "x_vector": Case("base", max_new_tokens=14, ref_audio=Sound(1, 1.5), x_vector_only_mode=True),
    "x_vector_whole": Case("base", ref_audio=Sound(2, 1), x_vector_only_mode=True, non_streaming_mode=True),
    "embedding": Case("base", language="Korean", speaker_embedding=EMBEDDING),
    "embedding_whole": Case("base", speaker_embedding=EMBEDDING, non_streaming_mode=True),
    "text_shorter_than_clip": Case("base", "Hi.", 12, ref_audio=Sound(3, 2.03), ref_text="So."),
    "same_length_clip": Case("base", "Hi.", 12, ref_audio=Sound(4, 2.03), ref_text="So."),
    "text_as_long_as_clip": Case("base", ref_audio=Sound(5, 1.04), ref_text="Well"),
    "text_longer_than_clip": Case("base", LONG, PAST_WINDOW, ref_audio=Sound(6, 1.2), ref_text="Once more."),
    "in_context_whole": Case(
        "base", language="German", ref_audio=Sound(7, 1.3), ref_text="Ja.", non_streaming_mode=True
    ),
    "long_clip": Case("base", ref_audio=Sound(8, 12), ref_text=LONG),
    "small_in_context": Case("base_small", LONG, 40, ref_audio=Sound(9, 1.1), ref_text="Yes."),
    "small_embedding": Case("base_small", LONG, 40, speaker_embedding=EMBEDDING),
}
RECORDINGS = {
    f"{rate}_hz_{channels}_channels": Case(
        "base", max_new_tokens=3, ref_audio=Sound(rate, 1.2345, rate, channels), ref_text="Hm."
    )
    for rate in (8000, 16000, 44100, 48000)
    for channels in (1, 2)
}

TEXTS = [
    "My iPhone's eSIM won't work on macOS, and I'LL ask McDonald's.",
    "Watch YouTube on an iPad, or read JavaScript on GitHub.",
    "\nA line break first",
    "\n\n \r\n  and several, then blanks  \n",
    "   Blanks first",
    "Cafe\u0301 and café, 1234.50 €, https://example.com/a/\n/b",
    "今天天气很好，我们去公园吧。こんにちは、안녕하세요",
    "Привет, मैं ठीक हूँ 🙂👍🏽\t\u00a0\u200b",
]
"""For the published tokenizer."""
