"""The Omni thinkers as one model for vLLM's registry: vLLM's decoders, fed by our encoder and our positions.

So media are encoded once, by the same stage and cache on either engine, and vLLM loads no encoder.
"""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.models.interfaces import SupportsEagle3, SupportsMRoPE, SupportsMultiModal
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.model_executor.models.qwen3_omni_moe_thinker import Qwen3MoeLLMForCausalLM
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper, maybe_prefix
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.processing import BaseDummyInputsBuilder, BaseMultiModalProcessor, BaseProcessingInfo
from vllm.sequence import IntermediateTensors

from omni_models.vllm_shim.prompt import MODALITY
from omni_models.vllm_shim.rotary import Rotary
from omni_models.vllm_shim.versions import WithoutTokenizer, thinker_config


class Limits(BaseProcessingInfo):
    def get_supported_mm_limits(self) -> Mapping[str, int | None]:
        return {MODALITY: None}

    def get_mm_max_tokens_per_item(self, seq_len: int, mm_counts: Mapping[str, int]) -> Mapping[str, int]:
        return {MODALITY: seq_len}


class NoDummies(BaseDummyInputsBuilder):
    """There is no encoder to profile."""

    def get_dummy_text(self, mm_counts: Mapping[str, int]) -> str:
        return ""

    def get_dummy_mm_data(self, seq_len: int, mm_counts: Mapping[str, int], mm_options: Any) -> Any:
        return {}


class NoProcessor(WithoutTokenizer, BaseMultiModalProcessor):
    """vLLM wants one for every model with media, but prompts arrive processed."""

    def _get_mm_fields_config(self, hf_inputs: Any, hf_processor_mm_kwargs: Any) -> Any:
        return {}

    def _get_prompt_updates(self, mm_items: Any, hf_processor_mm_kwargs: Any, out_mm_kwargs: Any) -> Any:
        return []


@MULTIMODAL_REGISTRY.register_processor(NoProcessor, info=Limits, dummy_inputs=NoDummies)
class EmbeddedThinker(nn.Module, SupportsMultiModal, SupportsMRoPE, SupportsEagle3):
    hf_to_vllm_mapper = WeightsMapper(
        orig_to_new_prefix={
            "thinker.model.": "language_model.model.",
            "thinker.lm_head.": "language_model.lm_head.",
        }
    )
    packed_modules_mapping: ClassVar[dict[str, list[str]]] = {
        "qkv_proj": ["q_proj", "k_proj", "v_proj"],
        "gate_up_proj": ["gate_proj", "up_proj"],
    }

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = thinker_config(vllm_config.model_config.hf_config)
        text = self.config.text_config
        self._is_sparse = self.config.model_type.startswith("qwen3")
        if self._is_sparse:
            decoder, architecture = Qwen3MoeLLMForCausalLM, "Qwen3MoeForCausalLM"
        else:
            # Qwen2 is Llama with these biases, and has no class of its own in every version.
            decoder, architecture, text.qkv_bias = LlamaForCausalLM, "LlamaForCausalLM", True
        self.language_model = decoder(
            vllm_config=vllm_config.with_hf_config(text, architectures=[architecture]),
            prefix=maybe_prefix(prefix, "language_model"),
        )
        head = vllm_config.model_config.get_head_size()
        rotary = Rotary(text.rope_parameters, head, self._is_sparse, token_axis=int(self._is_sparse))
        for layer in self.language_model.model.layers:
            layer.self_attn.rotary_emb = rotary
        levels = len(getattr(self.config.vision_config, "deepstack_visual_indexes", ()))
        tokens = vllm_config.scheduler_config.max_num_batched_tokens
        # What DeepStack adds after the first layers. CUDA graphs hold its address.
        self._deep = torch.zeros(levels, tokens, text.hidden_size)
        self._state_layer: int | None = None

    def get_language_model(self) -> nn.Module:
        return self.language_model

    def set_aux_hidden_state_layers(self, layers: tuple[int, ...]) -> None:
        (self._state_layer,) = layers
        if self._state_layer < self.config.text_config.num_hidden_layers:
            SupportsEagle3.set_aux_hidden_state_layers(self, layers)

    def get_mrope_input_positions(
        self, input_tokens: list[int], mm_features: Any
    ) -> tuple[torch.Tensor, int]:
        """`[3, tokens]`, and how far later positions lie from their rows' numbers."""
        carried = [feature.data["shifts"].data for feature in mm_features]
        shifts = torch.cat(carried) if carried else torch.zeros(1, 3, dtype=torch.int64)
        rows = torch.arange(len(input_tokens))  # After a preemption, they may include generated tokens.
        return shifts[rows.clamp(max=len(shifts) - 1)].T + rows, int(shifts[-1, 0])

    def embed_multimodal(self, rows: Iterable[torch.Tensor], **others: Any) -> list[torch.Tensor]:
        return [item.to(self._deep.dtype) for item in rows]

    def embed_input_ids(
        self,
        input_ids: torch.Tensor,
        multimodal_embeddings: Any = None,
        *,
        is_multimodal: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`[tokens]` to `[tokens, hidden]`. A media row is `[(1 + DeepStack levels) * hidden]`."""
        x = self.language_model.embed_input_ids(input_ids)
        self._deep.zero_()
        if multimodal_embeddings is not None and len(multimodal_embeddings):
            assert is_multimodal is not None
            places = is_multimodal.nonzero()[:, 0].to(x.device)
            rows = torch.cat(list(multimodal_embeddings)).view(len(places), -1, x.shape[1])
            x[places], self._deep[:, places] = rows[:, 0], rows[:, 1:].transpose(0, 1)
        return x

    def forward(
        self,
        input_ids: torch.Tensor | None,
        positions: torch.Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: torch.Tensor | None = None,
        **others: Any,
    ) -> Any:
        deep = {f"deepstack_input_embeds_{n}": x[: positions.shape[-1]] for n, x in enumerate(self._deep)}
        extra = {"deepstack_input_embeds": IntermediateTensors(deep)} if deep else {}
        if not self._is_sparse:
            positions = positions.T  # Llama is compiled for tokens along the first axis.
        hidden = self.language_model.model(
            input_ids, positions, intermediate_tensors, inputs_embeds=inputs_embeds, **extra
        )
        # vLLM's own states lack the final norm, and hold what DeepStack added after their layer.
        if self._state_layer == self.config.text_config.num_hidden_layers:
            return hidden, [hidden]
        if self._state_layer and self._state_layer <= len(deep):
            hidden, (states,) = hidden
            return hidden, [states - self._deep[self._state_layer - 1, : len(states)]]
        return hidden

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return self.language_model.compute_logits(hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
        prefixes = tuple(self.hf_to_vllm_mapper.orig_to_new_prefix)
        own = ((name, tensor) for name, tensor in weights if name.startswith(prefixes))
        return AutoWeightsLoader(self).load_weights(own, mapper=self.hf_to_vllm_mapper)
