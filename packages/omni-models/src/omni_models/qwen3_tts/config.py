"""The parts of a Qwen3-TTS checkpoint's JSON files that Omni reads."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec

from omni_core.hub import read_config
from omni_models.layers.config import DecoderConfig, FrameVocoderConfig, PredictorConfig

CODEC_FOLDER = "speech_tokenizer"
TASKS = {"custom_voice": "CustomVoice", "voice_design": "VoiceDesign", "base": "Base"}


class TalkerConfig(DecoderConfig, kw_only=True):
    code_predictor_config: PredictorConfig
    vocab_size: int
    num_code_groups: int
    text_hidden_size: int
    text_vocab_size: int
    codec_pad_id: int
    codec_bos_id: int
    codec_eos_token_id: int
    codec_think_id: int
    codec_nothink_id: int
    codec_think_bos_id: int
    codec_think_eos_id: int
    codec_language_id: dict[str, int]
    spk_id: dict[str, int] = {}
    spk_is_dialect: dict[str, str | bool] = {}


class SpeakerEncoderConfig(msgspec.Struct):
    mel_dim: int = 128
    enc_dim: int = 1024
    enc_channels: tuple[int, ...] = (512, 512, 512, 512, 1536)
    enc_kernel_sizes: tuple[int, ...] = (5, 3, 3, 3, 1)
    enc_dilations: tuple[int, ...] = (1, 2, 3, 4, 1)
    enc_attention_channels: int = 128
    enc_res2net_scale: int = 8
    enc_se_channels: int = 128
    sample_rate: Literal[24000] = 24000


class ModelConfig(msgspec.Struct):
    talker_config: TalkerConfig
    tokenizer_type: Literal["qwen3_tts_tokenizer_12hz"]
    tts_model_type: Literal["base", "custom_voice", "voice_design"]
    tts_model_size: str
    tts_pad_token_id: int
    tts_bos_token_id: int
    tts_eos_token_id: int
    speaker_encoder_config: SpeakerEncoderConfig = msgspec.field(default_factory=SpeakerEncoderConfig)


class VocoderConfig(FrameVocoderConfig, kw_only=True):
    latent_dim: int
    codebook_dim: int


class MimiConfig(msgspec.Struct):
    num_filters: int
    upsampling_ratios: tuple[int, ...]
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    head_dim: int
    codebook_size: int
    codebook_dim: int
    num_quantizers: int
    num_semantic_quantizers: int
    kernel_size: int = 7
    residual_kernel_size: int = 3
    last_kernel_size: int = 3
    compress: int = 2
    norm_eps: float = 1e-5
    rope_theta: float = 10000.0
    # Only these values are implemented, so a config with others does not decode.
    num_residual_layers: Literal[1] = 1
    hidden_act: Literal["gelu"] = "gelu"
    pad_mode: Literal["constant"] = "constant"
    use_causal_conv: Literal[True] = True


class CodecConfig(msgspec.Struct):
    decoder_config: VocoderConfig
    encoder_config: MimiConfig
    encoder_valid_num_quantizers: int = 16
    output_sample_rate: int = 24000


class GenerationConfig(msgspec.Struct):
    do_sample: bool = True
    temperature: float = 0.9
    top_k: int = 50
    top_p: float = 1.0
    repetition_penalty: float = 1.05
    max_new_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    subtalker_dosample: bool = True
    subtalker_temperature: float = 0.9
    subtalker_top_k: int = 50
    subtalker_top_p: float = 1.0


class Config(msgspec.Struct):
    folder: Path
    model: ModelConfig
    codec: CodecConfig
    generation: GenerationConfig

    @property
    def task(self) -> str:
        return TASKS[self.model.tts_model_type]

    @property
    def seconds_per_frame(self) -> float:
        return self.codec.decoder_config.samples_per_frame / self.codec.output_sample_rate


def read(folder: str | Path) -> Config:
    folder = Path(folder)
    generation = folder / "generation_config.json"
    return Config(
        folder,
        read_config(folder / "config.json", ModelConfig),
        read_config(folder / CODEC_FOLDER / "config.json", CodecConfig),
        read_config(generation, GenerationConfig) if generation.exists() else GenerationConfig(),
    )
