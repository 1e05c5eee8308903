"""A causal language model: embeddings, the shared decoder and a head."""

from functools import partial

import torch

from omni_core.kernels.layout import Layout
from omni_core.kernels.matmul.linear import linear
from omni_core.runners.autoregressive.model import AutoregressiveModel, SampleFn
from omni_core.runners.autoregressive.runner import AutoregressiveRunner
from omni_core.stage import Stage, StageContext
from omni_core.weights import Checkpoint, load_model
from omni_models import vllm_shim
from omni_models.grammar.client import GrammarClient
from omni_models.layers import decoder
from omni_models.layers.config import TIED_HEAD
from omni_models.processing.vocabulary import Vocabulary
from omni_models.text.config import Config, ModelConfig
from omni_models.text.handler import ThinkerHandler

SECONDS_PER_TOKEN = 0.3
"""About how long a token takes to say."""


class LanguageModel(AutoregressiveModel):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        vocab, width = config.vocab_size, config.hidden_size
        qk_norm, qkv_bias = config.model_type == "qwen3", config.model_type == "qwen2"
        self.model = decoder.TokenDecoder(config, vocab, width, qk_norm=qk_norm, qkv_bias=qkv_bias)
        self.lm_head = None if config.tie_word_embeddings else decoder.Head(width, vocab)
        self.shape = decoder.shape(
            config,
            vocab=vocab,
            id_limits=(vocab,),
            seconds_per_step=SECONDS_PER_TOKEN,
            gives_top_logprobs=True,
        )

    def embed(self, ids: torch.Tensor) -> torch.Tensor:
        # The runner lets -1 through, for "no id". As an index it would end every request on a GPU.
        return self.model.embed_tokens(ids[:, 0].clamp(min=0))

    def forward(self, x: torch.Tensor, layout: Layout, cache: torch.Tensor) -> torch.Tensor:
        return self.model(x, layout, cache)

    def sample(self, hidden: torch.Tensor, draw: SampleFn) -> torch.Tensor:
        logits = self.lm_head(hidden) if self.lm_head else linear(hidden, self.model.embed_tokens.weight)
        return draw(logits, 0)[:, None]


def load_language_model(config: Config, context: StageContext) -> LanguageModel:
    model = config.model
    assert isinstance(model, ModelConfig)
    tied = TIED_HEAD if model.tie_word_embeddings else {}
    # Some checkpoints store a tied head a second time.
    checkpoint = Checkpoint(config.folder, unused=tuple(tied), tied=tied, schema=ModelConfig)
    return load_model(lambda: LanguageModel(model), checkpoint, context)


def build(config: Config, context: StageContext) -> Stage:
    handler = partial(ThinkerHandler, Vocabulary(config.tokenizer_folder), config.eos_ids)
    if context.options.uses_vllm:
        thinker = vllm_shim.Thinker(folder=config.folder, seconds_per_token=SECONDS_PER_TOKEN)
        return vllm_shim.build(context, thinker, handler)
    grammars = GrammarClient(
        config.tokenizer_folder, config.model.vocab_size, config.eos_ids, context.step_timeout
    )
    return AutoregressiveRunner(context, partial(load_language_model, config, context), handler, grammars)
