"""The talker and the vocoder, each on its runner. Only workers import this file."""

from functools import partial

import numpy as np
import torch
from torch import nn

from byte_talker import Config
from omni_core.device.allocator import Memory
from omni_core.kernels.layout import Layout, StreamBatch
from omni_core.runners.autoregressive.handler import FrameHandler, Rows
from omni_core.runners.autoregressive.model import AutoregressiveModel, SampleFn
from omni_core.runners.autoregressive.runner import AutoregressiveRunner
from omni_core.runners.vocoder.streaming import StreamingModel, StreamingVocoderRunner
from omni_core.stage import Job, StageContext
from omni_core.weights import Checkpoint, load_model
from omni_models.layers.decoder import Decoder, Linear, shape
from omni_models.layers.streaming import Conv, Upsample


class Talker(AutoregressiveModel):
    """A Llama decoder. The runner gives it batching, the paged KV cache, sampling and CUDA graphs."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width, vocab = config.talker.hidden_size, config.end_id + 1
        self.embed_tokens = nn.Embedding(vocab + 1 + 256, width)
        self.model = Decoder(config.talker)
        self.head = Linear(width, vocab, bias=False)
        limits = (self.embed_tokens.num_embeddings,)
        self.shape = shape(
            config.talker, vocab=vocab, id_limits=limits, seconds_per_step=config.seconds_per_frame
        )

    def embed(self, ids: torch.Tensor) -> torch.Tensor:
        """`[tokens, 1]` to `[tokens, hidden]`. An id of -1 means none, and must not be used as an index."""
        return self.embed_tokens(ids[:, 0].clamp(min=0))

    def forward(self, x: torch.Tensor, layout: Layout, cache: torch.Tensor) -> torch.Tensor:
        return self.model(x, layout, cache)

    def sample(self, hidden: torch.Tensor, draw: SampleFn) -> torch.Tensor:
        """`[batch, hidden]` to `[batch, 1]`: there is one codebook."""
        return draw(self.head(hidden), 0)[:, None]


class TalkerHandler(FrameHandler):
    """One request's prompt and end token. The base class sends each frame on to the vocoder."""

    def __init__(self, config: Config, job: Job) -> None:
        super().__init__(job)
        self.prompt, self.eos_ids = Rows(np.array(job.input)[:, None]), (config.end_id,)


class Vocoder(StreamingModel):
    """Two causal convolutions. Each keeps the end of a request's last chunk in that request's slot."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.codebooks, self.codebook_size = 1, config.codebook_size
        self.samples_per_frame, self.seconds_per_frame = config.samples_per_frame, config.seconds_per_frame
        width = config.vocoder_width
        self.embedding = nn.Embedding(config.codebook_size, width)
        self.mix = Conv(width, width, taps=3)
        self.upsample = Upsample(width, 1, taps=2, rate=config.samples_per_frame)

    def allocate(self, memory: Memory, slots: int, max_frames: int) -> list[torch.Tensor]:
        layers = self.mix, self.upsample
        return [state for layer in layers for state in layer.allocate(memory, slots, max_frames)]

    def forward(self, codes: torch.Tensor, streams: StreamBatch) -> torch.Tensor:
        """`[batch, frames, 1]` to `[batch, frames * samples_per_frame]`."""
        x = self.mix(self.embedding(codes[..., 0]), streams).relu()
        return self.upsample(x, streams)[..., 0].tanh()


def build_talker(folder: str, config: Config, context: StageContext) -> AutoregressiveRunner:
    load = partial(load_model, partial(Talker, config), Checkpoint(folder, "talker."), context)
    return AutoregressiveRunner(context, load, partial(TalkerHandler, config))


def build_vocoder(folder: str, config: Config, context: StageContext) -> StreamingVocoderRunner:
    load = partial(load_model, partial(Vocoder, config), Checkpoint(folder, "vocoder."), context)
    return StreamingVocoderRunner(context, load)
