"""The speakers that come with a checkpoint."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from omni_core.errors import ConfigError, first_line

FILE = "spk_dict.pt"
DEFAULT = "chelsie"


class Voice(NamedTuple):
    name: str
    """In lower case."""
    token: int
    """The text id that tells the talker who speaks."""
    vector: np.ndarray
    """Float32 `[enc_emb_dim]`."""
    mel: np.ndarray
    """A recording: float32 `[frames, mel_dim]`."""


def read(path: Path, vocab: int, width: int, mel_dim: int) -> list[Voice]:
    """Sorted by name."""
    import torch

    try:
        voices = [
            Voice(
                name.lower(), int(own["bos_token"]), *(own[k][0].float().numpy() for k in ("cond", "ref_mel"))
            )
            for name, own in torch.load(path, map_location="cpu", weights_only=True).items()
        ]
    except Exception as error:
        raise ConfigError(
            f"Cannot read the voices in {path} ({first_line(error)}). Download it again, or "
            "start with text as the only output."
        ) from error
    fits = (
        0 <= v.token < vocab and v.vector.shape == (width,) and v.mel.shape[1:] == (mel_dim,) for v in voices
    )
    if not voices or not all(fits):
        raise ConfigError(
            f"{path} does not match its config.json: it must hold voices, each with a bos_token below "
            f"{vocab}, cond [1, {width}] and ref_mel [1, frames, {mel_dim}]."
        )
    return sorted(voices, key=lambda voice: voice.name)


def invent(width: int, mel_dim: int) -> list[Voice]:
    """Random voices under the published names, to go with random weights."""
    draw = np.random.default_rng(0).standard_normal
    return [
        Voice(name, token, draw(width, np.float32), draw((100, mel_dim), np.float32))
        for token, name in enumerate((DEFAULT, "ethan"))
    ]
