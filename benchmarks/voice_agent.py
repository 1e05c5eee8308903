"""The cascade of Qwen3-ASR 1.7B, a thinker of Qwen3 4B's size and Qwen3-TTS 1.7B, with random weights.

Random weights never end a text, so each part has a fixed length. They also have heads of their own: one that
is tied to the embeddings only repeats the prompt's last token, a line break, and nothing would be said.
"""

import json
import shutil
from pathlib import Path

from tokenizers import Regex, decoders

from benchmarks.setting import CASCADE, QWEN3_ASR, TTS, Run
from omni_models.processing.vocabulary import read_byte_pairs, read_tokenizer_config

HEARD_TOKENS = 16
"""A turn of 4 s: three tokens name its language, and the rest are its words."""
THINKER = {
    "model_type": "qwen3",
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000,
    "vocab_size": 151936,
}
SMALL_THINKER = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n"
)


def serve_words(run: Run) -> list[str]:
    """The arguments of `omni serve`, but for its device and `--load-format dummy`."""
    parts = {  # A quick run's tokens are single bytes, and fewer than 16 might hold no letter.
        "listener": (_listener(run), HEARD_TOKENS),
        "thinker": (_thinker(run), max(run.sizes.tokens, HEARD_TOKENS)),
        "speaker": (run.folder(TTS), run.sizes.turn_frames),
    }
    sampling = {"ignore_eos": True, "repetition_penalty": 2.0}  # With the penalty, no token is repeated.
    overrides = {
        part: {"model": str(model), "default_sampling_params": sampling | {"max_tokens": length}}
        for part, (model, length) in parts.items()
    }
    return [CASCADE, "--stage-overrides", json.dumps(overrides)]


def _listener(run: Run) -> Path:
    folder = shutil.copytree(run.folder(QWEN3_ASR), run.scratch / "listener", dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    return folder


def _thinker(run: Run) -> Path:
    """It has the tokenizer of every Qwen3 model, but writes each token as a word, as English mostly is."""
    source, folder = Path(run.folder(TTS)), run.scratch / "thinker"
    tokenizer, added = read_byte_pairs(source), read_tokenizer_config(source).added_tokens_decoder
    tokenizer.add_special_tokens([token.content for _, token in sorted(added.items())])
    tokenizer.decoder = decoders.Sequence([decoders.Replace(Regex("^Ġ?"), "Ġ"), decoders.ByteLevel()])
    small = SMALL_THINKER | {"vocab_size": tokenizer.get_vocab_size()}
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    (folder / "config.json").write_text(json.dumps(THINKER | small if run.quick else THINKER))
    return folder
