"""What makes a pipeline faster than its direct call: compiled blocks, fused norms, and no unused work."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from diffusers.models.autoencoders.vae import Decoder
from diffusers.models.resnet import ResnetBlock2D
from torch import nn
from torch._dynamo import config as dynamo_config
from torch.fx.experimental import _config as shapes_config
from torch.nn import functional as F

from omni_core.kernels.image.norm import group_norm_silu
from omni_models.diffusion.index import parameters


def skip_unread_layers(pipeline: Any, encoder: Any) -> None:
    """FLUX.2-klein runs a whole language model, and reads three of its inner layers."""
    if pipeline.__name__.startswith("Flux2Klein"):
        # One more than is read, since the last one's output is normalised.
        needed = max(parameters(pipeline.__call__)["text_encoder_out_layers"].default) + 1
        encoder.config.num_hidden_layers = min(encoder.config.num_hidden_layers, needed)
        encoder.forward = partial(encoder.forward, logits_to_keep=1)


def fuse_norms(network: nn.Module) -> None:
    for module in list(network.modules()):
        if type(module).__name__ == "Qwen3RMSNorm":
            module.forward = partial(_rms_norm, module)
        elif type(module) is Decoder:
            _fuse(module, "conv_act", module.conv_norm_out)
        elif type(module) is ResnetBlock2D and module.time_emb_proj is None:
            _fuse(module, "nonlinearity", module.norm1, module.norm2)


def _rms_norm(norm: Any, x: torch.Tensor) -> torch.Tensor:
    return F.rms_norm(x, norm.weight.shape, norm.weight, norm.variance_epsilon)


def _fuse(block: nn.Module, activation: str, *norms: Any) -> None:
    """Move an activation into the norms that it follows."""
    if type(getattr(block, activation)) is nn.SiLU and all(type(norm) is nn.GroupNorm for norm in norms):
        setattr(block, activation, nn.Identity())
        for norm in norms:
            norm.forward = partial(
                group_norm_silu, groups=norm.num_groups, weight=norm.weight, bias=norm.bias, eps=norm.eps
            )


@contextmanager
def compiling(networks: Iterable[nn.Module]) -> Iterator[None]:
    """Compile a denoiser's repeated blocks for any size, as they first run. Those of a class share code."""
    for network in networks:
        for block in network.modules():
            if type(block).__name__ in (getattr(network, "_repeated_blocks", None) or ()):
                block.forward = torch.compile(block.forward, dynamic=True)
    # Otherwise sizes that happen to be equal now would have to stay so, and constants would become inputs.
    with shapes_config.patch(use_duck_shape=False), dynamo_config.patch(specialize_float=True):  # type: ignore[attr-defined]
        yield
