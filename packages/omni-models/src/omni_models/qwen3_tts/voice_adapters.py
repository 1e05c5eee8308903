"""A LoRA adapter that brings a speaker's embedding is a voice.

Training recipes write that embedding into a spare row of the codec's table, which a config.json names. The
row stands once in the prompt and is never sampled, so here the prompt has the embedding itself.
"""

import msgspec
import numpy as np

from omni_core.adapters import Adapter, AdapterFit, AdapterManager
from omni_core.errors import InvalidRequestError
from omni_core.lora.peft import read_tensors
from omni_core.stage import Job
from omni_models.qwen3_tts.cloning import MAX_EMBEDDING_VALUE

EMBEDDING = "target_speaker_embedding"
FILES = ("speaker_embedding.safetensors", "adapter_model.safetensors")
"""Where the embedding may be. The second is for a trainer, whose tensors all come as that file."""


class _Speakers(msgspec.Struct):
    spk_id: dict[str, int] = {}


class _Config(msgspec.Struct):
    talker_config: _Speakers = msgspec.field(default_factory=_Speakers)


class VoiceAdapters:
    """Keeps the embeddings of the adapters that `weights` applies."""

    def __init__(self, weights: AdapterManager, width: int, presets: set[str]) -> None:
        self._weights, self._width, self._presets = weights, width, presets
        self._embeddings: dict[int, np.ndarray] = {}

    def load(self, adapter: Adapter) -> AdapterFit:
        fit = self._weights.load(adapter)
        if EMBEDDING not in fit.unused:
            return fit
        try:
            speakers, embedding = self._speakers(adapter), self._embedding(adapter)
        except InvalidRequestError:
            self._weights.drop(adapter.key)
            raise
        self._embeddings[adapter.key] = embedding
        return AdapterFit(
            [*fit.used, EMBEDDING], [name for name in fit.unused if name != EMBEDDING], speakers
        )

    def drop(self, key: int) -> None:
        self._weights.drop(key)
        self._embeddings.pop(key, None)

    def speaker(self, job: Job) -> np.ndarray:
        if not job.lora or job.lora.key not in self._embeddings:
            raise InvalidRequestError("The adapter has just been replaced by one without a voice.", "voice")
        return self._embeddings[job.lora.key]

    def _embedding(self, adapter: Adapter) -> np.ndarray:
        found = (read_tensors(file, adapter.files[file]) for file in FILES if file in adapter.files)
        if (tensor := next((one[EMBEDDING] for one in found if EMBEDDING in one), None)) is None:
            raise InvalidRequestError(f"{EMBEDDING} must be in {FILES[0]}.")
        embedding = tensor.float().flatten().numpy()
        if len(embedding) != self._width or not (np.abs(embedding) <= MAX_EMBEDDING_VALUE).all():
            raise InvalidRequestError(
                f"{EMBEDDING} is {list(tensor.shape)}, and must be {self._width} numbers within "
                f"±{MAX_EMBEDDING_VALUE}. Check which model it was trained on."
            )
        return embedding

    def _speakers(self, adapter: Adapter) -> list[str]:
        text = adapter.files.get("config.json", b"{}").removeprefix(b"\xef\xbb\xbf")
        try:
            config = msgspec.json.decode(text, type=_Config)
        except ValueError as error:
            raise InvalidRequestError(f"Its config.json cannot be read: {error}.") from error
        return sorted(config.talker_config.spk_id.keys() - self._presets)
