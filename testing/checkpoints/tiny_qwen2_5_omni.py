"""Has Transformers write a Qwen2.5-Omni with the published structure and layout, and almost no width.

Its talker all but never stops by itself, so give it `max_tokens`. Text is about one token a byte.
"""

import torch

from testing.checkpoints.tiny_files import byte_pairs, preprocessor, write_files

WIDTH = 64
VOCAB = 320
VOICES = ("Ethan", "Chelsie")
SPECIAL = {
    "pad_token": "<|endoftext|>",
    "turn_token": "<|im_start|>",
    "eos_token": "<|im_end|>",
    "audio_token": "<|AUDIO|>",
    "audio_bos_token": "<|audio_bos|>",
    "audio_eos_token": "<|audio_eos|>",
    "vision_bos_token": "<|vision_bos|>",
    "vision_eos_token": "<|vision_eos|>",
    "vision_pad_token": "<|vision_pad|>",
    "image_token": "<|IMAGE|>",
    "video_token": "<|VIDEO|>",
}
TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe brief.<|im_end|>\n{% endif %}"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{% if part.type == 'audio' %}<|audio_bos|><|AUDIO|><|audio_eos|>"
    "{% elif part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_bos|><|{{ part.type | upper }}|><|vision_eos|>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCABULARY, MERGES = byte_pairs(["assistant", "user", "system", "\n\n"])
IDS = {role: len(VOCABULARY) + n for n, role in enumerate(SPECIAL)}


def write(folder):
    from transformers import Qwen2_5OmniConfig, Qwen2_5OmniForConditionalGeneration

    folder = describe(folder)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(25)
        model = Qwen2_5OmniForConditionalGeneration(Qwen2_5OmniConfig.from_pretrained(folder)).eval()
        _redraw(model)
        voices = {
            name: {
                "bos_token": VOCAB - 1 - n,
                "cond": torch.randn(1, 12),
                "ref_mel": torch.randn(1, 40 + 10 * n, 80) * (1 + n),
            }
            for n, name in enumerate(VOICES)
        }
        _level(model.token2wav.code2wav_bigvgan_model)
    rotary = model.token2wav.code2wav_dit_model.rotary_embed
    rotary.register_buffer("inv_freq", rotary.inv_freq, persistent=True)  # The published files hold it.
    model.save_pretrained(folder, max_shard_size="3MB")
    torch.save(voices, folder / "spk_dict.pt")
    return describe(folder)  # Saving rewrote the configs in today's dialect.


def describe(folder):
    """Only the configs and the tokenizer, which is enough for `load_format="dummy"`."""
    named = {role: token for role, token in SPECIAL.items() if role not in ("turn_token", "vision_pad_token")}
    files = {
        "config.json": _config(),
        "generation_config.json": {"_from_model_config": True},
        "chat_template.json": {"chat_template": TEMPLATE},
        "preprocessor_config.json": preprocessor(
            processor_class="Qwen2_5OmniProcessor",
            chunk_length=30,
            image_mean=[0.48, 0.46, 0.41],
            image_std=[0.27, 0.26, 0.28],
            patch_size=14,
        ),
        "tokenizer_config.json": {
            "tokenizer_class": "Qwen2Tokenizer",
            "processor_class": "Qwen2_5OmniProcessor",
            "added_tokens_decoder": {
                IDS[role]: {"content": token, "special": True} for role, token in SPECIAL.items()
            },
            "extra_special_tokens": {r: t for r, t in named.items() if r not in ("pad_token", "eos_token")},
            "bos_token": None,
            "unk_token": None,
            **named,
        },
    }
    return write_files(folder, files, VOCABULARY, MERGES)


def _redraw(model):
    """A fresh model ignores its codes: Snake parameters and biases start at zero."""
    for name, tensor in model.state_dict().items():
        tensor.normal_()
        if tensor.dim() == 1:
            tensor.mul_(0.2).add_(1) if name.endswith("weight") else tensor.mul_(0.1)
        elif not name.endswith(("embed_tokens.weight", "codec_embed.weight", "bos_eos_token.weight")):
            tensor.mul_(tensor[0].numel() ** -0.5 * (0.5 if "resblocks" in name else 1))
    # The reference's talker fails on a reply that starts with a mark of media.
    model.thinker.lm_head.weight[IDS["audio_token"] : IDS["video_token"] + 1] *= 0.01


def _level(vocoder):
    """Bring the waveform to a level that the final clamp leaves alone, and make it follow the mel."""
    vocoder.conv_pre.weight.sub_(vocoder.conv_pre.weight.mean(2, keepdim=True)).mul_(4)
    last, levels = vocoder.conv_post, []
    last.weight -= last.weight.mean(2, keepdim=True)
    with last.register_forward_hook(lambda _, __, output: levels.append(output.square().mean().sqrt())):
        vocoder(torch.randn(1, 80, 24) * 1.5)
    last.weight *= 0.1 / levels[0]


def _decoder(width, sections):
    return {
        "hidden_act": "silu",
        "hidden_size": width,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": width // 16,
        "num_key_value_heads": 2,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1000000.0,
        "rope_scaling": {"mrope_section": sections, "rope_type": "default", "type": "default"},
        "use_sliding_window": False,
        "sliding_window": 32768,
    }


def _config():
    media = {
        "audio_token_index": IDS["audio_token"],
        "image_token_index": IDS["image_token"],
        "video_token_index": IDS["video_token"],
        "audio_start_token_id": IDS["audio_bos_token"],
        "audio_end_token_id": IDS["audio_eos_token"],
        "vision_start_token_id": IDS["vision_bos_token"],
        "vision_end_token_id": IDS["vision_eos_token"],
        "position_id_per_seconds": 25,
        "seconds_per_chunk": 2,
    }
    thinker = media | {
        "model_type": "qwen2_5_omni_thinker",
        "bos_token_id": IDS["turn_token"],
        "eos_token_id": IDS["eos_token"],
        "pad_token_id": IDS["pad_token"],
        "vision_token_id": IDS["vision_pad_token"],
        "user_token_id": VOCABULARY["user"],
        "text_config": _decoder(WIDTH, [2, 3, 3])
        | {"model_type": "qwen2_5_omni_text", "vocab_size": VOCAB, "tie_word_embeddings": False},
        "audio_config": {
            "model_type": "qwen2_5_omni_audio_encoder",
            "d_model": 32,
            "encoder_attention_heads": 2,
            "encoder_ffn_dim": 48,
            "encoder_layers": 2,
            "num_hidden_layers": 2,
            "num_mel_bins": 128,
            "max_source_positions": 1500,
            "n_window": 100,
            "output_dim": WIDTH,
        },
        "vision_config": {
            "model_type": "qwen2_5_omni_vision_encoder",
            "depth": 2,
            "fullatt_block_indexes": [1],
            "embed_dim": 32,
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_heads": 2,
            "in_channels": 3,
            "in_chans": 3,
            "out_hidden_size": WIDTH,
            "patch_size": 14,
            "spatial_patch_size": 14,
            "spatial_merge_size": 2,
            "temporal_patch_size": 2,
            "tokens_per_second": 25,
            "window_size": 112,
        },
    }
    talker = media | _decoder(32, [4, 4, 0])
    talker |= {
        "model_type": "qwen2_5_omni_talker",
        "num_key_value_heads": 1,
        "head_dim": 16,
        "embedding_size": WIDTH,
        "vocab_size": 8448,
        "spatial_merge_size": 2,
        "tts_codec_pad_token_id": 8292,
        "tts_codec_start_token_id": 8293,
        "tts_codec_end_token_id": 8294,
        "tts_codec_mask_token_id": 8296,
        "tts_text_pad_token_id": VOCAB - 5,
        "tts_text_start_token_id": VOCAB - 4,
        "tts_text_end_token_id": VOCAB - 3,
    }
    dit = {
        "model_type": "qwen2_5_omni_dit",
        # The published file has `dim`, `depth` and `heads`, which the reference ignores for these.
        "hidden_size": 32,
        "num_hidden_layers": 4,
        "num_attention_heads": 2,
        "look_backward_layers": [0, 3],
        "look_ahead_layers": [2],
        "head_dim": 16,
        "ff_mult": 2,
        "emb_dim": 16,
        "num_embeds": 8193,
        "mel_dim": 80,
        "repeats": 2,
        "enc_emb_dim": 12,
        "enc_dim": 8,
        "enc_channels": [8, 8, 8, 8, 24],
        "enc_kernel_sizes": [5, 3, 3, 3, 1],
        "enc_dilations": [1, 2, 3, 4, 1],
        "enc_attention_channels": 4,
        "enc_res2net_scale": 2,
        "enc_se_channels": 4,
    }
    bigvgan = {
        "model_type": "qwen2_5_omni_bigvgan",
        "mel_dim": 80,
        "upsample_initial_channel": 128,
        "upsample_rates": [5, 3, 2, 2, 2, 2],
        "upsample_kernel_sizes": [11, 7, 4, 4, 4, 4],
        "resblock_kernel_sizes": [3, 7, 11],
        "resblock_dilation_sizes": [[1, 3, 5]] * 3,
    }
    return {
        "architectures": ["Qwen2_5OmniModel"],
        "model_type": "qwen2_5_omni",
        "enable_audio_output": True,
        "enable_talker": True,
        "thinker_config": thinker,
        "talker_config": talker,
        "token2wav_config": {
            "model_type": "qwen2_5_omni_token2wav",
            "dit_config": dit,
            "bigvgan_config": bigvgan,
        },
    }
