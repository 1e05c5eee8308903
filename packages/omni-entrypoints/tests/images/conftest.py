"""One engine for each small pipeline, and direct calls of the same pipelines."""

from functools import cache

import diffusers
import numpy as np
import pytest
import torch

from omni_entrypoints import Omni
from testing.checkpoints import tiny_diffusion


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return cache(lambda kind: tiny_diffusion.write(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="session")
def direct(folder_of):
    """Gives the pixels of a direct call: `[count, height, width, 3]`, or a video's frames."""
    load = cache(lambda kind, auto: auto.from_pretrained(folder_of(kind)))

    def call(kind, prompt, seed, auto=diffusers.DiffusionPipeline, **arguments):
        generator = torch.Generator().manual_seed(seed)
        made = load(kind, auto)(prompt=prompt, generator=generator, output_type="np", **arguments)[0]
        return np.round(255 * made.reshape(-1, *made.shape[-3:]))

    return call


@pytest.fixture(scope="module")
def painter(folder_of):
    """Stable Diffusion, which also edits and repaints."""
    with Omni(folder_of("unet"), device="cpu") as omni:
        yield omni


@pytest.fixture(scope="module")
def filmer(folder_of):
    with Omni(folder_of("wan"), device="cpu") as omni:
        yield omni
