"""Builds Transformers' audio and vision encoders so that Omni's loader can fill them."""

import copy
import pkgutil
from typing import Any

import torch
from torch import nn

from omni_models.qwen_thinker.config import Config

AUDIO_CHUNKS = 64
"""Seconds of sound that pass Qwen3-Omni's convolutions together. The published 500 take gigabytes."""


class PatchEmbedding(nn.Module):
    """A convolution whose kernel is its whole input, as a matrix product: cuDNN would plan for each size."""

    def __init__(self, proj: nn.Conv3d) -> None:
        super().__init__()
        self.proj = proj

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(patches, self.proj.weight.flatten(1), self.proj.bias)


def audio_tower(config: Config) -> Any:
    tower = _build(config.variant.audio_tower, config.published["audio_config"])
    if config.variant.audio_rows_per_chunk:
        tower.conv_chunksize = AUDIO_CHUNKS
    table = tower.positional_embedding
    _derive_by_building(table, table.length, table.channels)
    return tower


def vision_tower(config: Config) -> Any:
    tower = _build(config.variant.vision_tower, config.published["vision_config"])
    tower.patch_embed = PatchEmbedding(tower.patch_embed.proj)
    _derive_by_building(tower.rotary_pos_emb, tower.config)
    return tower


def _build(name: str, settings: dict[str, Any]) -> Any:
    kind = pkgutil.resolve_name(name)
    return kind(kind.config_class(**copy.deepcopy(settings), attn_implementation="sdpa"))


def _derive_by_building(module: Any, *arguments: Any) -> None:
    """No checkpoint holds this module's buffers. Its constructor computes them, off the meta device."""

    def derive() -> None:
        for name, buffer in type(module)(*arguments).named_buffers():
            module.get_buffer(name).copy_(buffer)

    module.derive = derive
