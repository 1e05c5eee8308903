"""The parts of a Qwen3-Omni checkpoint's config.json that describe its speech."""

from pathlib import Path

import msgspec

from omni_core.hub import read_config
from omni_models.layers.config import FrameVocoderConfig, MoeConfig, PredictorConfig
from omni_models.qwen_thinker.config import TextConfig

SAMPLE_RATE = 24000
DEFAULT_CONTEXT = 32768
"""The default `max_model_len` of the thinker, and of the talker, which reads all of the user's turns."""
MAX_FRAMES = 4096
"""The default for the talker's `max_tokens`."""


class TalkerDecoderConfig(MoeConfig, kw_only=True):
    vocab_size: int


class TalkerConfig(msgspec.Struct):
    text_config: TalkerDecoderConfig
    code_predictor_config: PredictorConfig
    num_code_groups: int
    thinker_hidden_size: int
    accept_hidden_layer: int
    speaker_id: dict[str, int]
    audio_token_id: int
    image_token_id: int
    video_token_id: int
    vision_start_token_id: int
    codec_pad_id: int
    codec_bos_id: int
    codec_eos_token_id: int
    codec_nothink_id: int
    codec_think_bos_id: int
    codec_think_eos_id: int


class _Thinker(msgspec.Struct):
    text_config: TextConfig


class SpeechConfig(msgspec.Struct):
    thinker_config: _Thinker
    talker_config: TalkerConfig
    code2wav_config: FrameVocoderConfig
    im_start_token_id: int
    user_token_id: int
    assistant_token_id: int
    tts_pad_token_id: int
    tts_bos_token_id: int
    tts_eos_token_id: int

    @property
    def text_vocab_size(self) -> int:
        return self.thinker_config.text_config.vocab_size


def read(folder: str | Path) -> SpeechConfig:
    return read_config(Path(folder, "config.json"), SpeechConfig)
