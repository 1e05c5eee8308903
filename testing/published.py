"""The published checkpoints' metadata, where a copy lies beside the repository."""

import shutil
from pathlib import Path

import pytest

CHECKPOINTS = Path(__file__).parents[2] / "shared" / "checkpoints"


def assemble(name, folder):
    """A folder with a checkpoint's configs and tokenizer, and no weights."""
    if not CHECKPOINTS.is_dir():
        pytest.skip("the published checkpoints' metadata is not at hand")
    for source in (name, "tokenizer"):
        for file in (CHECKPOINTS / source).rglob("*.*"):
            target = folder / file.relative_to(CHECKPOINTS / source)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
    return folder
