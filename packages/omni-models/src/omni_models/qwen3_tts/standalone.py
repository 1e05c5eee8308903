"""The speaker encoder outside an engine, under vLLM-Omni's names, for scripts that compute and blend
speaker embeddings themselves."""

from typing import Any

import msgspec
import torch
from transformers import PreTrainedConfig
from transformers.audio_utils import mel_filter_bank as triangles

from omni_models.layers.ecapa import Ecapa
from omni_models.qwen3_tts.config import SpeakerEncoderConfig


class Qwen3TTSConfig(PreTrainedConfig):  # type: ignore[misc]
    """A checkpoint's config.json, for `AutoConfig`. Its sections are plain dicts."""

    model_type = "qwen3_tts"


class Qwen3TTSSpeakerEncoder(Ecapa):
    """The speaker encoder, for a Base checkpoint's tensors under `speaker_encoder.`."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(msgspec.convert(config, SpeakerEncoderConfig))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Log-mel spectrograms `[batch, time, mel_dim]` to embeddings `[batch, enc_dim]`."""
        return torch.stack([Ecapa.forward(self, mel.T) for mel in x])


def mel_filter_bank(
    sr: int, n_fft: int, n_mels: int, fmin: float = 0.0, fmax: float | None = None
) -> torch.Tensor:
    """Slaney's filters `[n_mels, n_fft / 2 + 1]`, as librosa makes them."""
    filters = triangles(n_fft // 2 + 1, n_mels, fmin, fmax or sr / 2, sr, norm="slaney", mel_scale="slaney")
    return torch.from_numpy(filters.T).float()
