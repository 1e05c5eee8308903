"""The thinker: Qwen2.5's dense decoder or Qwen3's sparse one, with three rotary axes and rows of media."""

from functools import partial
from pathlib import Path

import torch
from torch import nn

from omni_core.kernels.layout import Layout
from omni_core.runners.autoregressive.model import AutoregressiveModel, SampleFn
from omni_core.runners.autoregressive.runner import AutoregressiveRunner
from omni_core.stage import Stage, StageContext
from omni_core.weights import Checkpoint, load_model
from omni_models import vllm_shim
from omni_models.grammar.client import GrammarClient
from omni_models.layers import decoder
from omni_models.layers.config import TIED_HEAD, MoeConfig
from omni_models.layers.moe import sparse
from omni_models.processing.vocabulary import Vocabulary
from omni_models.qwen_thinker.config import WHOLE_MODEL, Config, TensorLayout
from omni_models.qwen_thinker.handler import MultimodalHandler
from omni_models.text.model import SECONDS_PER_TOKEN


class Thinker(AutoregressiveModel):
    """A row of media has the id -1. Its embedding is the input, then what each DeepStack layer adds."""

    def __init__(self, config: Config, state_layer: int | None) -> None:
        super().__init__()
        text = config.thinker.text_config
        self.model = decoder.TokenDecoder(
            text, text.vocab_size, text.hidden_size, mlp=sparse(text), **config.variant.decoder
        )
        self.lm_head = None if config.ties_head else decoder.Head(text.hidden_size, text.vocab_size)
        self.state_layer = state_layer
        self.shape = decoder.shape(
            text,
            vocab=text.vocab_size,
            id_limits=(text.vocab_size,),
            embedding_width=config.thinker.embedding_width,
            state_width=0 if state_layer is None else text.hidden_size,
            rotary_axes=3,
            gives_top_logprobs=True,
            default_max_model_len=config.default_context,
            seconds_per_step=SECONDS_PER_TOKEN,
        )

    def embed(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model.embed_tokens(ids[:, 0].clamp(min=0)) * (ids >= 0)

    def forward(self, x: torch.Tensor, layout: Layout, cache: torch.Tensor) -> torch.Tensor:
        return self.model(x, layout, cache)

    def step(
        self, ids: torch.Tensor, embeddings: torch.Tensor, layout: Layout, cache: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        media, *deep = embeddings.split(self.shape.hidden, dim=1)
        x = self.embed(ids) + media
        states = x.clone() if self.state_layer == 0 else None

        def after_layer(n: int, x: torch.Tensor) -> None:
            nonlocal states
            # Transformers records a layer's output before DeepStack adds to it.
            if n + 1 == self.state_layer and n + 1 < self.shape.layers:
                states = x.clone()
            if n < len(deep):
                x += deep[n]

        hidden = self.model(x, layout, cache, after_layer)
        return hidden, hidden if states is None else states

    def sample(self, hidden: torch.Tensor, draw: SampleFn) -> torch.Tensor:
        if self.lm_head is None:
            return draw(nn.functional.linear(hidden, self.model.embed_tokens.weight), 0)[:, None]
        return draw(self.lm_head(hidden), 0)[:, None]


def thinker_checkpoint(
    folder: Path, layout: TensorLayout = WHOLE_MODEL, ties_head: bool = False
) -> Checkpoint:
    tied = {layout.prefix + head: layout.prefix + table for head, table in TIED_HEAD.items() if ties_head}
    return Checkpoint(
        folder,
        layout.prefix,
        ("audio_tower.", "visual.", *(TIED_HEAD if ties_head else ())),
        tied=tied,
        section=(*layout.section, "text_config"),
        schema=MoeConfig,
    )


def load_thinker(config: Config, state_layer: int | None, context: StageContext) -> Thinker:
    checkpoint = thinker_checkpoint(config.folder, config.layout, config.ties_head)
    return load_model(lambda: Thinker(config, state_layer), checkpoint, context)


def load_text_table(folder: str | Path, vocab: int, width: int, context: StageContext) -> nn.Embedding:
    """A talker's copy of the thinker's embeddings, so that only ids cross the edge between them."""
    checkpoint = Checkpoint(folder, "thinker.model.embed_tokens.", owner="thinker", schema=None)
    return load_model(lambda: nn.Embedding(vocab, width), checkpoint, context)


def build(config: Config, state_layer: int | None, context: StageContext) -> Stage:
    handler = partial(MultimodalHandler, Vocabulary(config.tokenizer_folder), config)
    if context.options.uses_vllm:
        thinker = vllm_shim.Thinker(
            folder=config.folder,
            seconds_per_token=SECONDS_PER_TOKEN,
            media_width=config.thinker.embedding_width,
            state_layer=state_layer,
            checkpoint=thinker_checkpoint(config.folder),
            default_max_model_len=config.default_context,
        )
        return vllm_shim.build(context, thinker, handler)
    vocab, eos_ids = config.thinker.text_config.vocab_size, [config.thinker.eos_token_id]
    grammars = GrammarClient(config.tokenizer_folder, vocab, eos_ids, context.step_timeout)
    return AutoregressiveRunner(
        context, partial(load_thinker, config, state_layer, context), handler, grammars
    )
