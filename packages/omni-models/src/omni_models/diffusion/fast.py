"""The fast path of a GPU: a denoiser's repeated blocks are compiled, and a decoder's norms are fused."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from diffusers.models.autoencoders.vae import Decoder
from diffusers.models.resnet import ResnetBlock2D
from torch import nn

from omni_core.kernels.image.norm import group_norm_silu

COMPILED_ENCODERS = {"Flux2KleinPipeline"}
"""Pipelines with so few steps, and prompts padded so far, that the text encoder is worth compiling too."""


def fuse_norms(vae: nn.Module) -> None:
    decoder = getattr(vae, "decoder", None)
    if type(decoder) is not Decoder:
        return
    blocks: list[Any] = [
        one for one in decoder.modules() if type(one) is ResnetBlock2D and not one.time_emb_proj
    ]
    places = [(block, "nonlinearity", [block.norm1, block.norm2]) for block in blocks]
    for owner, activation, norms in [*places, (decoder, "conv_act", [decoder.conv_norm_out])]:
        if type(getattr(owner, activation)) is nn.SiLU and all(type(norm) is nn.GroupNorm for norm in norms):
            setattr(owner, activation, nn.Identity())
            for norm in norms:
                norm.forward = partial(_norm_and_activate, norm)


def _norm_and_activate(norm: nn.GroupNorm, x: torch.Tensor) -> torch.Tensor:
    return group_norm_silu(x, norm.num_groups, norm.weight, norm.bias, norm.eps)


@contextmanager
def compiling(pipeline: str, networks: Mapping[str, nn.Module]) -> Iterator[None]:
    """Compile the blocks that run within this one, for any size. The blocks of one class share their code."""
    for name, network in networks.items():
        is_encoder = name == "text_encoder" and pipeline in COMPILED_ENCODERS
        classes = getattr(network, "_no_split_modules" if is_encoder else "_repeated_blocks", None) or ()
        for block in network.modules():
            if type(block).__name__ in classes:
                block.forward = torch.compile(block.forward, dynamic=True)
    # Otherwise sizes that happen to be equal now would have to stay so, and constants would become inputs.
    shapes = torch.fx.experimental._config.patch(use_duck_shape=False)  # type: ignore[attr-defined]  # noqa: SLF001
    with shapes, torch._dynamo.config.patch(specialize_float=True):  # noqa: SLF001
        yield
