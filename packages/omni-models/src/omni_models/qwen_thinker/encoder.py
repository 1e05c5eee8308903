"""The encoder stage: Transformers' audio and vision towers, on one clip, image or video a step."""

import copy
import math
import pkgutil
from collections.abc import Hashable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import msgspec
import numpy as np
import torch
from torch import nn

from omni_core.deployment import Deployment
from omni_core.device.precision import Float32Activations
from omni_core.runners.oneshot import Items, OneShotModel, OneShotRunner
from omni_core.stage import Job, StageContext
from omni_core.weights import Checkpoint, load_model
from omni_models.qwen_thinker.config import DEFAULT_CONTEXT, Config
from omni_models.qwen_thinker.messages import Encoded, Pixels, Spectrogram
from omni_models.qwen_thinker.options import cache_bytes, item_limits

VIDEO_ROWS = 2048
"""The most rows of a video that are encoded together, unless one step of its grid has more."""
AUDIO_CHUNKS = 64
"""Seconds of audio that pass Qwen3-Omni's convolutions together. The published 500 take gigabytes."""


class _Rows(msgspec.Struct):
    digest: bytes
    values: np.ndarray


class MediaItems(Items):
    def begin(self) -> Iterable[Any]:
        return self.job.input.items


class MediaEncoder(OneShotModel):
    def __init__(self, config: Config, deployment: Deployment, context: StageContext) -> None:
        self._config, self._device = config, context.device
        # A context that has grown for long answers is far more than the largest image takes.
        image_rows = config.preprocessor.max_pixels // config.thinker.vision_config.row_side**2
        default_rows = min(config.default_context, max(DEFAULT_CONTEXT, image_rows))
        self._context_rows = deployment.options("thinker", 0).max_model_len or default_rows
        limits = item_limits(deployment)
        self._towers = nn.ModuleDict()
        with context.device.stream():
            # A video may have an audio track.
            towers = ("audio_tower", audio_tower, limits["audio"]), ("visual", vision_tower, limits["image"])
            for name, build, limit in towers:
                if limit or limits["video"]:
                    section = *config.layout.section, "vision_config" if name == "visual" else "audio_config"
                    checkpoint = Checkpoint(config.folder, f"{config.layout.prefix}{name}.", section=section)
                    self._towers[name] = load_model(partial(build, config), checkpoint, context)
            if context.device.is_gpu:
                # cuDNN's attention compiles a kernel for each new length, and media come in all lengths.
                torch.backends.cuda.enable_cudnn_sdp(False)
                if "audio_tower" in self._towers:
                    with torch.inference_mode():
                        self.run(self._silence(500))  # Loads its kernels.

    def items(self, job: Job) -> Items:
        return MediaItems(job)

    def key(self, item: Spectrogram | Pixels) -> Hashable:
        return item.digest

    def largest_item(self) -> Spectrogram | Pixels:
        """An item that fills the thinker's context. An image row takes more memory than an audio row."""
        if "visual" not in self._towers:
            return self._silence(self._context_rows * self._config.variant.frames_per_audio_row)
        side = math.isqrt(self._context_rows) * self._config.thinker.vision_config.row_side
        return Pixels(b"", np.zeros((1, side, side, 3), np.uint8))

    def run(self, item: Spectrogram | Pixels) -> "_Rows":
        with Float32Activations() if self._device.dtype == torch.float16 else nullcontext():
            if isinstance(item, Spectrogram):
                return _Rows(item.digest, self._encode_audio(item))
            return _Rows(item.digest, self._encode_pixels(item.frames))

    def deliver(self, job: Job, result: _Rows) -> None:
        job.send(Encoded([(result.digest, result.values)]))

    def _silence(self, frames: int) -> Spectrogram:
        return Spectrogram(
            b"", np.zeros((self._config.preprocessor.feature_size, frames), np.float32), frames
        )

    def _encode_audio(self, item: Spectrogram) -> np.ndarray:
        features = torch.tensor(item.features, device=self._device.torch)
        lengths = torch.tensor([item.frames], device=self._device.torch)
        # Padding reaches Qwen3-Omni's last row through the convolutions' biases, so it is passed on.
        is_padded = features.shape[1] > item.frames
        chunk = {"padded_feature": features[None], "chunk_lengths": lengths} if is_padded else {}
        rows = self._towers["audio_tower"](features, feature_lens=lengths, **chunk).last_hidden_state
        return rows.float().cpu().numpy()

    def _encode_pixels(self, frames: np.ndarray) -> np.ndarray:
        """Neither tower attends across steps of the grid, so a video is encoded a few steps at a time."""
        vision = self._config.thinker.vision_config
        rows_per_step = frames.shape[1] * frames.shape[2] // vision.row_side**2
        count = max(VIDEO_ROWS // rows_per_step, 1) * vision.temporal_patch_size
        parts = []
        for start in range(0, len(frames), count):
            pixels = torch.tensor(frames[start : start + count], device=self._device.torch)
            patches, grid = cut_patches(self._config, pixels, self._device.dtype)
            output = self._towers["visual"](patches, grid_thw=torch.tensor([grid], device=pixels.device))
            rows = torch.cat([output.pooler_output, *output.get("deepstack_features", ())], dim=1)
            parts.append(rows.float().cpu().numpy())
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


def cut_patches(
    config: Config, frames: torch.Tensor, dtype: torch.dtype
) -> tuple[torch.Tensor, tuple[int, int, int]]:
    """Uint8 `[frames, height, width, 3]` to normalised `[patches, 3 * frames a patch * patch area]`, with the
    patches that merge into one row side by side; and their grid. The last frame repeats to fill a patch."""
    vision, settings = config.thinker.vision_config, config.preprocessor
    depth, merge, side = vision.temporal_patch_size, vision.spatial_merge_size, vision.patch_size
    frames = torch.cat([frames, frames[-1:].expand(-len(frames) % depth, -1, -1, -1)])
    mean, deviation = torch.tensor([settings.image_mean, settings.image_std], device=frames.device) * 255
    values = frames.float().sub_(mean).div_(deviation).to(dtype)
    steps, height, width = len(frames) // depth, frames.shape[1] // side, frames.shape[2] // side
    values = values.view(steps, depth, height // merge, merge, side, width // merge, merge, side, 3)
    return values.permute(0, 2, 5, 3, 6, 8, 1, 4, 7).flatten(5).flatten(0, 4), (steps, height, width)


class PatchEmbedding(nn.Module):
    """A convolution whose kernel is its whole input, as a matrix product: cuDNN would plan for each size."""

    def __init__(self, proj: nn.Conv3d) -> None:
        super().__init__()
        self.proj = proj

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(patches, self.proj.weight.flatten(1), self.proj.bias)


def audio_tower(config: Config) -> Any:
    tower = _build_tower(config.variant.audio_tower, config.published["audio_config"])
    if config.variant.audio_rows_per_chunk:
        tower.conv_chunksize = AUDIO_CHUNKS
    table = tower.positional_embedding
    _derive_by_building(table, table.length, table.channels)
    return tower


def vision_tower(config: Config) -> Any:
    tower = _build_tower(config.variant.vision_tower, config.published["vision_config"])
    tower.patch_embed = PatchEmbedding(tower.patch_embed.proj)
    _derive_by_building(tower.rotary_pos_emb, tower.config)
    return tower


def _build_tower(name: str, settings: dict[str, Any]) -> Any:
    kind = pkgutil.resolve_name(name)
    return kind(kind.config_class(**copy.deepcopy(settings), attn_implementation="sdpa"))


def _derive_by_building(module: Any, *arguments: Any) -> None:
    """No checkpoint holds this module's buffers. Its constructor computes them, off the meta device."""

    def derive() -> None:
        for name, buffer in type(module)(*arguments).named_buffers():
            module.get_buffer(name).copy_(buffer)

    module.derive = derive


def build(config: Config, deployment: Deployment, context: StageContext) -> OneShotRunner:
    return OneShotRunner(context, partial(MediaEncoder, config, deployment, context), cache_bytes(deployment))
