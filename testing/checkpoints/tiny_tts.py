"""Configs and a tokenizer for a Qwen3-TTS with the published structure and almost no width.

There are no weights: run it with `load_format="dummy"`. Only the standard library is imported, since
the reference implementation's environment uses this too.
"""

from testing.checkpoints.tiny_files import byte_pairs, write_files

WIDTH = 48
"""Of the talker, and so of a speaker embedding."""
VOCODER_WINDOW = 24
ENCODER_WINDOW = 50
"""In the codec encoder's steps, which are two to a frame."""
SPEAKERS = {
    "serena": 3066,
    "vivian": 3065,
    "uncle_fu": 3010,
    "ryan": 3061,
    "aiden": 2861,
    "ono_anna": 2873,
    "sohee": 2864,
    "eric": 2875,
    "dylan": 2878,
}
LANGUAGES = {
    "chinese": 2055,
    "english": 2050,
    "german": 2053,
    "italian": 2070,
    "portuguese": 2071,
    "spanish": 2054,
    "japanese": 2058,
    "korean": 2064,
    "french": 2061,
    "russian": 2069,
}
DIALECTS = {"beijing_dialect": 2074, "sichuan_dialect": 2062}
CONTROL_TOKENS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<tts_pad>",
    "<tts_text_bos>",
    "<tts_text_eod>",
]


def write(folder, kind="custom_voice", *, size="1b7", predictor_layers=1, words=()):
    """`kind` is "custom_voice", "voice_design" or "base". With `size` "0b6" the code predictor is as
    wide as the talker, and so has no projection. A token is a byte, or one of `words`."""
    vocab, merges = byte_pairs(["assistant", "user", "\n\n", *words])
    control = {token: len(vocab) + n for n, token in enumerate(CONTROL_TOKENS)}
    files = {
        "config.json": _model(kind, size, predictor_layers, vocab | control),
        "generation_config.json": {"do_sample": True, "temperature": 0.9, "repetition_penalty": 1.05},
        "preprocessor_config.json": {"processor_class": "Qwen3TTSProcessor"},
        "tokenizer_config.json": {
            "tokenizer_class": "Qwen2Tokenizer",
            "added_tokens_decoder": {
                id: {"content": token, "special": True} for token, id in control.items()
            },
            "eos_token": "<|im_end|>",
            "pad_token": "<|endoftext|>",
            "unk_token": None,
        },
        "speech_tokenizer/config.json": _codec(),
        "speech_tokenizer/preprocessor_config.json": {
            "feature_extractor_type": "EncodecFeatureExtractor",
            "sampling_rate": 24000,
        },
    }
    return write_files(folder, files, vocab, merges)


def _decoder(width, layers):
    return {
        "hidden_size": width,
        "intermediate_size": 64,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1000000,
        "max_position_embeddings": 32768,
        "num_code_groups": 16,
    }


def _model(kind, size, predictor_layers, ids):
    speakers = SPEAKERS if kind == "custom_voice" else {}
    dialects = {"eric": "sichuan_dialect", "dylan": "beijing_dialect"}
    predictor = _decoder(WIDTH if size == "0b6" else 32, predictor_layers) | {"vocab_size": 2048}
    config = {
        "architectures": ["Qwen3TTSForConditionalGeneration"],
        "model_type": "qwen3_tts",
        "tokenizer_type": "qwen3_tts_tokenizer_12hz",
        "tts_model_size": size,
        "tts_model_type": kind,
        "im_start_token_id": ids["<|im_start|>"],
        "im_end_token_id": ids["<|im_end|>"],
        "tts_pad_token_id": ids["<tts_pad>"],
        "tts_bos_token_id": ids["<tts_text_bos>"],
        "tts_eos_token_id": ids["<tts_text_eod>"],
        "talker_config": _decoder(WIDTH, 2)
        | {
            "code_predictor_config": predictor,
            "rope_scaling": {"interleaved": True, "mrope_section": [4, 2, 2], "rope_type": "default"},
            "vocab_size": 3072,
            "text_hidden_size": 40,
            "text_vocab_size": 288,
            "codec_pad_id": 2148,
            "codec_bos_id": 2149,
            "codec_eos_token_id": 2150,
            "codec_think_id": 2154,
            "codec_nothink_id": 2155,
            "codec_think_bos_id": 2156,
            "codec_think_eos_id": 2157,
            "codec_language_id": LANGUAGES | (DIALECTS if speakers else {}),
            "spk_id": speakers,
            "spk_is_dialect": {name: dialects.get(name, False) for name in speakers},
        },
    }
    if kind == "base":
        config["speaker_encoder_config"] = {
            "enc_dim": WIDTH,
            "enc_channels": [16, 16, 16, 16, 48],
            "enc_attention_channels": 8,
            "enc_res2net_scale": 4,
            "enc_se_channels": 8,
            "sample_rate": 24000,
        }
    return config


def _codec():
    return {
        "architectures": ["Qwen3TTSTokenizerV2Model"],
        "model_type": "qwen3_tts_tokenizer_12hz",
        "encoder_valid_num_quantizers": 16,
        "input_sample_rate": 24000,
        "output_sample_rate": 24000,
        "decode_upsample_rate": 1920,
        "encode_downsample_rate": 1920,
        "decoder_config": {
            "latent_dim": 40,
            "codebook_dim": 16,
            "codebook_size": 2048,
            "decoder_dim": 32,
            "hidden_size": 24,
            "intermediate_size": 48,
            "head_dim": 16,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "num_hidden_layers": 2,
            "num_quantizers": 16,
            "max_position_embeddings": 8000,
            "rms_norm_eps": 1e-5,
            "rope_theta": 10000,
            "sliding_window": VOCODER_WINDOW,
            "upsample_rates": [8, 5, 4, 3],
            "upsampling_ratios": [2, 2],
        },
        "encoder_config": {
            "_frame_rate": 12.5,
            "sampling_rate": 24000,
            "codebook_dim": 16,
            "codebook_size": 2048,
            "vector_quantization_hidden_dimension": 16,
            "num_quantizers": 32,
            "num_semantic_quantizers": 1,
            "num_filters": 2,
            "upsampling_ratios": [8, 6, 5, 4],
            "upsample_groups": 32,
            "hidden_size": 32,
            "intermediate_size": 48,
            "head_dim": 16,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "num_hidden_layers": 2,
            "sliding_window": ENCODER_WINDOW,
        },
    }
