"""The parts of an omni checkpoint's JSON files that its thinker reads."""

from pathlib import Path
from typing import Any, Literal

import msgspec

from omni_core.errors import ConfigError
from omni_core.hub import read_config
from omni_models.layers.config import MoeConfig

Kind = Literal["audio", "image", "video"]


class TextConfig(MoeConfig, kw_only=True):
    vocab_size: int
    tie_word_embeddings: Literal[False] = False


class AudioConfig(msgspec.Struct):
    n_window: int
    """Half the mel frames that the encoder's convolutions take at a time."""


class VisionConfig(msgspec.Struct):
    patch_size: int
    spatial_merge_size: int
    temporal_patch_size: int
    deepstack_visual_indexes: list[int] = []

    @property
    def row_side(self) -> int:
        """The side, in pixels, of the square that becomes one row of the prompt."""
        return self.patch_size * self.spatial_merge_size


class ThinkerConfig(msgspec.Struct, kw_only=True):
    text_config: TextConfig
    audio_config: AudioConfig
    vision_config: VisionConfig
    audio_token_id: int
    image_token_id: int
    video_token_id: int
    audio_start_token_id: int
    audio_end_token_id: int
    vision_start_token_id: int
    vision_end_token_id: int
    eos_token_id: int
    position_id_per_seconds: float
    seconds_per_chunk: float = 2.0

    @property
    def embedding_width(self) -> int:
        """Of a row of media: the decoder's input, then what each DeepStack layer adds."""
        return self.text_config.hidden_size * (1 + len(self.vision_config.deepstack_visual_indexes))

    @property
    def placeholders(self) -> dict[int, Kind]:
        return {self.audio_token_id: "audio", self.image_token_id: "image", self.video_token_id: "video"}


class PreprocessorConfig(msgspec.Struct, kw_only=True):
    sampling_rate: int
    hop_length: int
    n_fft: int
    feature_size: int
    chunk_length: int = 30
    """The most seconds of a clip that Qwen2.5-Omni takes."""
    image_mean: tuple[float, float, float]
    image_std: tuple[float, float, float]
    min_pixels: int
    max_pixels: int


class _ModelConfig(msgspec.Struct):
    model_type: Literal["qwen3_omni_moe", "qwen2_5_omni"]
    thinker_config: dict[str, Any]
    im_end_token_id: int | None = None
    enable_audio_output: bool = True
    talker_config: dict[str, Any] | None = None


class Config(msgspec.Struct, kw_only=True):
    folder: Path
    tokenizer_folder: Path
    is_qwen3: bool
    has_talker: bool
    thinker: ThinkerConfig
    preprocessor: PreprocessorConfig
    published: dict[str, Any]
    """`thinker_config` as it stands in the file, for Transformers' encoders."""


def read(folder: str | Path, tokenizer_folder: str | Path) -> Config:
    path = Path(folder, "config.json")
    model = read_config(path, _ModelConfig)
    # Qwen2.5-Omni writes `audio_token_index` where Qwen3-Omni writes `audio_token_id`.
    fields = {name.replace("_token_index", "_token_id"): v for name, v in model.thinker_config.items()}
    if model.im_end_token_id is not None:
        fields["eos_token_id"] = model.im_end_token_id
    try:
        thinker = msgspec.convert(fields, ThinkerConfig)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{path} describes a thinker that Omni cannot run: {error}.") from None
    return Config(
        folder=Path(folder),
        tokenizer_folder=Path(tokenizer_folder),
        is_qwen3=model.model_type == "qwen3_omni_moe",
        has_talker=model.enable_audio_output and bool(model.talker_config),
        thinker=thinker,
        preprocessor=read_config(Path(folder, "preprocessor_config.json"), PreprocessorConfig),
        published=model.thinker_config,
    )
