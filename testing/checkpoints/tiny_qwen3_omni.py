"""A Qwen3-Omni with the published structure and file layout, almost no width, and random weights.

Transformers writes the weights. The tokenizer has about one token a byte.
"""

import torch
from transformers import Qwen3OmniMoeConfig, Qwen3OmniMoeForConditionalGeneration

from testing.checkpoints import tiny_tts
from testing.checkpoints.tiny_files import byte_pairs, preprocessor, write_files

WIDTH = 48
"""Of the thinker."""
HIDDEN_LAYER = 4
"""The talker reads the residual stream after this many thinker layers: past DeepStack, before the last."""
VOCODER_WINDOW = 8
SPEAKERS = {"chelsie": 2301, "ethan": 2302, "aiden": 2303}
NAMED_TOKENS = {
    "image_token": "<|image_pad|>",
    "audio_token": "<|audio_pad|>",
    "video_token": "<|video_pad|>",
    "vision_bos_token": "<|vision_start|>",
    "vision_eos_token": "<|vision_end|>",
    "audio_bos_token": "<|audio_start|>",
    "audio_eos_token": "<|audio_end|>",
}
CONTROL_TOKENS = [*tiny_tts.CONTROL_TOKENS, *NAMED_TOKENS.values()]
MARKUP_TOKENS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
"""Added tokens that decoding keeps."""
_VOCAB, _MERGES = byte_pairs(["assistant", "user", "system", "\n\n"])
_ADDED = {token: len(_VOCAB) + n for n, token in enumerate(CONTROL_TOKENS + MARKUP_TOKENS)}
IDS = _VOCAB | _ADDED
EOS = IDS["<|im_end|>"]
"""The reference's `generate` must be told: `thinker_eos_token_id=EOS`."""

CHAT_TEMPLATE = r"""
{%- macro body(content) %}
  {%- if content is string %}{{ content }}{% else %}
    {%- for part in content or [] %}
      {%- if part.type == 'text' %}{{ part.text }}
      {%- elif 'audio' in part.type %}{{ '<|audio_start|><|audio_pad|><|audio_end|>' }}
      {%- elif 'image' in part.type %}{{ '<|vision_start|><|image_pad|><|vision_end|>' }}
      {%- elif 'video' in part.type %}{{ '<|vision_start|><|video_pad|><|vision_end|>' }}
      {%- endif %}
    {%- endfor %}
  {%- endif %}
{%- endmacro %}
{%- if tools %}
  {{- '<|im_start|>system\nAnswer in <tool_call></tool_call> tags to use one of:' }}
  {%- for tool in tools %}{{ '\n' ~ (tool | tojson) }}{% endfor %}
  {{- '<|im_end|>\n' }}
{%- endif %}
{%- for turn in messages %}
  {%- if turn.role == 'tool' %}
    {{- '<|im_start|>user\n<tool_response>\n' ~ body(turn.content) ~ '\n</tool_response>' }}
  {%- else %}
    {{- '<|im_start|>' ~ turn.role ~ '\n' ~ body(turn.content) }}
  {%- endif %}
  {%- for call in turn.tool_calls or [] %}
    {%- set f = call.function or call %}
    {{- '<tool_call>\n{"name": "' ~ f.name ~ '", "arguments": ' }}
    {{- (f.arguments if f.arguments is string else f.arguments | tojson) ~ '}\n</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n' }}
  {%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
{%- endif %}
""".strip()


def write(folder, *, talker=True, weights=True):
    """Without `talker` it is laid out like the Thinking and Captioner checkpoints. Without `weights`
    it takes no time, and runs with `load_format="dummy"`."""
    if weights:
        with torch.random.fork_rng(), torch.no_grad():
            torch.manual_seed(0)
            model = Qwen3OmniMoeForConditionalGeneration(Qwen3OmniMoeConfig(**_config(talker))).eval()
            _redraw(model)
            if talker:
                _level(model.code2wav)
        model.save_pretrained(folder, max_shard_size="6MB")
    # After saving, which writes a config.json in a newer dialect than the published one.
    files = {
        "config.json": _config(talker),
        "generation_config.json": {
            "talker_max_new_tokens": 4096,
            "talker_repetition_penalty": 1.05,
            "talker_temperature": 0.9,
            "talker_top_k": 50,
            "talker_top_p": 1.0,
        },
        "preprocessor_config.json": preprocessor(
            processor_class="Qwen3OmniMoeProcessor",
            n_samples=4800000,
            nb_max_frames=30000,
            padding_side="right",
            padding_value=0.0,
            image_mean=[0.5, 0.5, 0.5],
            image_std=[0.5, 0.5, 0.5],
            patch_size=16,
        ),
        "chat_template.json": {"chat_template": CHAT_TEMPLATE},
        "tokenizer_config.json": {
            "tokenizer_class": "Qwen2Tokenizer",
            "added_tokens_decoder": {
                id: {"content": token, "special": token in CONTROL_TOKENS, "normalized": False}
                for token, id in _ADDED.items()
            },
            "extra_special_tokens": NAMED_TOKENS,
            "bos_token": None,
            "eos_token": "<|im_end|>",
            "pad_token": "<|endoftext|>",
            "unk_token": None,
            **NAMED_TOKENS,
        },
    }
    return write_files(folder, files, _VOCAB, _MERGES)


def _redraw(model):
    """A fresh model ignores its codes: layer scales, routers and Snake parameters start near zero."""
    for name, tensor in model.state_dict().items():
        tensor.normal_()
        if name.endswith(("scale", "gamma")):
            tensor.uniform_(0.3, 0.8)
        elif tensor.dim() == 1:
            tensor.mul_(0.2).add_(1) if name.endswith("weight") else tensor.mul_(0.1)
        elif "experts" in name:
            tensor.mul_(tensor.shape[-1] ** -0.5)
        elif "codec_embedding" in name:
            # Sixteen are summed, and must not drown the text row that joins them.
            tensor.mul_(0.15)
        elif not name.endswith(("embed_tokens.weight", "code_embedding.weight")):
            tensor.mul_(tensor[0].numel() ** -0.5)


def _level(code2wav):
    """Bring the waveform to a level that the final clamp leaves alone."""
    last = code2wav.decoder[-1].conv
    levels = []
    with last.register_forward_hook(lambda _, __, output: levels.append((output.mean(), output.std()))):
        code2wav(torch.randint(2048, (1, 16, 8)))
    mean, deviation = levels[0]
    last.bias.sub_(mean).mul_(0.1 / deviation)
    last.weight.mul_(0.1 / deviation)


def _decoder(width, layers):
    return {
        "hidden_size": width,
        "hidden_act": "silu",
        "intermediate_size": 64,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "attention_bias": False,
        "rms_norm_eps": 1e-6,
        # Far below the published 1e6, so that each of the few frequencies turns within a short prompt.
        "rope_theta": 1000,
        "max_position_embeddings": 65536,
        "sliding_window": None,
    }


def _sparse(width, layers, shared):
    return _decoder(width, layers) | {
        "rope_scaling": {
            "interleaved": True,
            "mrope_interleaved": True,
            "mrope_section": [4, 2, 2],
            "rope_type": "default",
            "type": "default",
        },
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": shared,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    }


def _config(talker):
    media = {
        "audio_start_token_id": IDS["<|audio_start|>"],
        "audio_end_token_id": IDS["<|audio_end|>"],
        "audio_token_id": IDS["<|audio_pad|>"],
        "image_token_id": IDS["<|image_pad|>"],
        "video_token_id": IDS["<|video_pad|>"],
        "vision_start_token_id": IDS["<|vision_start|>"],
        "position_id_per_seconds": 13,
        "seconds_per_chunk": 2,
    }
    config = {
        "architectures": ["Qwen3OmniMoeForConditionalGeneration"],
        "model_type": "qwen3_omni_moe",
        "dtype": "float32",
        "enable_audio_output": talker,
        "assistant_token_id": IDS["assistant"],
        "system_token_id": IDS["system"],
        "user_token_id": IDS["user"],
        "im_start_token_id": IDS["<|im_start|>"],
        "im_end_token_id": EOS,
        "tts_pad_token_id": IDS["<tts_pad>"],
        "tts_bos_token_id": IDS["<tts_text_bos>"],
        "tts_eos_token_id": IDS["<tts_text_eod>"],
        "thinker_config": media
        | {
            "model_type": "qwen3_omni_moe_thinker",
            "user_token_id": IDS["user"],
            "vision_end_token_id": IDS["<|vision_end|>"],
            # As published, the table has more rows than the tokenizer has tokens.
            "text_config": _sparse(WIDTH, HIDDEN_LAYER + 1, 0)
            | {"model_type": "qwen3_omni_moe_text", "vocab_size": 296, "tie_word_embeddings": False},
            "audio_config": {
                "model_type": "qwen3_omni_moe_audio_encoder",
                "d_model": 32,
                "downsample_hidden_size": 4,
                "encoder_attention_heads": 2,
                "encoder_ffn_dim": 48,
                "encoder_layers": 2,
                "num_mel_bins": 128,
                "max_source_positions": 1500,
                "n_window": 50,
                "n_window_infer": 200,
                "conv_chunksize": 500,
                "output_dim": WIDTH,
            },
            "vision_config": {
                "model_type": "qwen3_omni_moe_vision_encoder",
                "depth": 4,
                "deepstack_visual_indexes": [0, 1, 2],
                "hidden_size": 32,
                "intermediate_size": 48,
                "num_heads": 2,
                "in_channels": 3,
                "image_size": 768,
                "patch_size": 16,
                "spatial_merge_size": 2,
                "temporal_patch_size": 2,
                "tokens_per_second": 2,
                "out_hidden_size": WIDTH,
            },
        },
    }
    if talker:
        config["talker_config"] = media | {
            "model_type": "qwen3_omni_moe_talker",
            "text_config": _sparse(32, 2, 48) | {"vocab_size": 3072},
            "code_predictor_config": _decoder(32, 1)
            | {"vocab_size": 2048, "num_code_groups": 16, "rope_scaling": None},
            "accept_hidden_layer": HIDDEN_LAYER,
            "thinker_hidden_size": WIDTH,
            "num_code_groups": 16,
            "spatial_merge_size": 2,
            "speaker_id": SPEAKERS,
            "codec_pad_id": 2148,
            "codec_bos_id": 2149,
            "codec_eos_token_id": 2150,
            "codec_nothink_id": 2155,
            "codec_think_bos_id": 2156,
            "codec_think_eos_id": 2157,
        }
        config["code2wav_config"] = {
            "codebook_size": 2048,
            "num_quantizers": 16,
            "decoder_dim": 32,
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "num_hidden_layers": 2,
            "max_position_embeddings": 8000,
            "rms_norm_eps": 1e-5,
            "rope_theta": 10000,
            "sliding_window": VOCODER_WINDOW,
            "upsample_rates": [8, 5, 4, 3],
            "upsampling_ratios": [2, 2],
        }
    return config
