"""Qwen3-Omni's code2wav: the mean of a frame's code embeddings, a windowed transformer, then upsampling."""

from functools import partial

import torch
from torch import nn

from omni_core.kernels.layout import StreamBatch
from omni_core.runners.vocoder.streaming import StreamingVocoderRunner
from omni_core.stage import StageContext
from omni_core.weights import Checkpoint, load_model
from omni_models.layers.config import FrameVocoderConfig
from omni_models.layers.streaming import WindowedDecoder
from omni_models.layers.vocoder import FrameVocoder
from omni_models.qwen3_omni.config import SAMPLE_RATE


class Vocoder(FrameVocoder):
    def __init__(self, config: FrameVocoderConfig) -> None:
        super().__init__(config, config.hidden_size, SAMPLE_RATE, trimmed=True)
        self.code_embedding = nn.Embedding(self.codebooks * self.codebook_size, config.hidden_size)
        self.pre_transformer = WindowedDecoder(config, config.sliding_window)

    def latents(self, codes: torch.Tensor, streams: StreamBatch) -> torch.Tensor:
        books = torch.arange(self.codebooks, device=codes.device)
        x = self.code_embedding(codes + books * self.codebook_size).mean(2)
        return self.pre_transformer.stream(x, streams)


def load_vocoder(folder: str, config: FrameVocoderConfig, context: StageContext) -> Vocoder:
    checkpoint = Checkpoint(folder, "code2wav.", section=("code2wav_config",), schema=FrameVocoderConfig)
    return load_model(lambda: Vocoder(config), checkpoint, context)


def build(folder: str, config: FrameVocoderConfig, context: StageContext) -> StreamingVocoderRunner:
    return StreamingVocoderRunner(context, partial(load_vocoder, folder, config, context))
