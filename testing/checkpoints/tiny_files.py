"""What the small checkpoints' files have in common. Only the standard library is imported."""

import json
from itertools import accumulate
from pathlib import Path


def write_files(folder, files, vocab, merges):
    """`files` holds each JSON file's content by its name. The tokenizer's two files go beside them."""
    folder = Path(folder)
    for name, content in (files | {"vocab.json": vocab}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=1))
    (folder / "merges.txt").write_text("".join(f"{a} {b}\n" for a, b in merges), encoding="utf-8")
    return folder


def byte_pairs(words):
    """A token for each byte, and the merges that make each of `words` one token."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    letters = [chr(byte if byte in visible else 256 + hidden.index(byte)) for byte in range(256)]
    merges = []
    for word in words:
        spelled = [letters[byte] for byte in word.encode()]
        merges += zip(accumulate(spelled), spelled[1:], strict=False)
    tokens = letters + [left + right for left, right in merges]
    return {token: id for id, token in enumerate(tokens)}, merges


def preprocessor(**own):
    """An Omni model's preprocessor_config.json."""
    return {
        "feature_extractor_type": "WhisperFeatureExtractor",
        "feature_size": 128,
        "sampling_rate": 16000,
        "hop_length": 160,
        "n_fft": 400,
        "dither": 0.0,
        "return_attention_mask": True,
        "image_processor_type": "Qwen2VLImageProcessor",
        "min_pixels": 3136,
        "max_pixels": 12845056,
        "temporal_patch_size": 2,
        "merge_size": 2,
        **own,
    }
