"""The published Qwen checkpoints' configs and tokenizer, without their weights.

They come from the hub, or from the folder that `OMNI_TEST_CONFIGS` names. That has a folder for each
checkpoint, and `tokenizer/` for the files that they share.
"""

import os
import shutil
from pathlib import Path
from unittest import SkipTest  # pytest honours it, and the reference's environment has no pytest.

from huggingface_hub import snapshot_download

FILES = ["*config.json", "chat_template.json", "model.safetensors.index.json", "vocab.json", "merges.txt"]


def assemble(name, folder):
    """Copy one checkpoint's files into `folder`. Skips the test if they cannot be had."""
    for source in _sources(name):
        for file in (file for pattern in FILES for file in source.rglob(pattern)):
            target = folder / file.relative_to(source)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
    return folder


def _sources(name):
    if local := os.environ.get("OMNI_TEST_CONFIGS"):
        sources = [Path(local, name), Path(local, "tokenizer")]
        assert all(map(Path.is_dir, sources)), f"OMNI_TEST_CONFIGS should hold {name}/ and tokenizer/"
        return sources
    try:
        return [Path(snapshot_download(f"Qwen/{name}", allow_patterns=FILES))]
    except OSError as error:
        raise SkipTest(f"Qwen/{name} could not be downloaded, and OMNI_TEST_CONFIGS is not set") from error
