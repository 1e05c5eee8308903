"""Plants in random weights what trained ones have: a few channels that are 1,000 times the others."""

import torch

from omni_core.weights import derive
from omni_models.layers.decoder import Decoder, GatedMLP
from omni_models.layers.streaming import ResidualUnit
from omni_models.qwen2_5_omni import bigvgan, dit

CHANNELS = [0, 1]


@torch.inference_mode()
def plant_outliers(model, factor=1000):
    """In residual streams, norms, values, MLPs and convolutions. What reads a large channel is as much
    smaller, so that the other channels still decide the result."""
    for module in model.modules():
        if isinstance(module, Decoder):
            _in_decoder(module, factor)
        elif isinstance(module, ResidualUnit):
            _between(module.conv1, module.conv2, factor)
        elif isinstance(module, bigvgan.Block):
            _between(module.convs1[0], module.convs2[0], factor)
        elif isinstance(module, dit.Layer):
            _between(module.ff["ff"][0], module.ff["ff"][3], factor)
    derive(model)


@torch.inference_mode()
def plant_overflow(model):
    """Gated activations in the millions in each decoder's last layer, which pass into the residual stream.
    The weights themselves fit float16."""
    for decoder in (module for module in model.modules() if isinstance(module, Decoder)):
        for gate_up, _ in _mlps(decoder.layers[-1]):
            for half in gate_up.chunk(2, -2):
                half[..., :16, :] *= 3000


def _between(first, second, factor):
    first.weight[..., CHANNELS, :] *= factor
    first.bias[CHANNELS] *= factor
    second.weight[..., CHANNELS] /= factor


def _mlps(layer):
    dense = [(mlp.gate_up, mlp.down_proj.weight) for mlp in layer.modules() if isinstance(mlp, GatedMLP)]
    return dense if isinstance(layer.mlp, GatedMLP) else [(layer.mlp.gate_up, layer.mlp.down), *dense]


def _in_decoder(decoder, factor):
    for layer in decoder.layers:
        attention = layer.self_attn
        values = attention.qkv[-attention.widths[2] :].unflatten(0, (-1, attention.size))
        values[:, CHANNELS] *= factor
        attention.o_proj.weight.unflatten(1, (-1, attention.size))[..., CHANNELS] /= factor
        for gate_up, down in _mlps(layer):
            gate_up.chunk(2, -2)[1][..., CHANNELS, :] *= factor
            down[..., CHANNELS] /= factor
    first, writer, last = decoder.layers[0], decoder.layers[-2:][0], decoder.layers[-1]
    first.input_layernorm.weight[CHANNELS] *= factor
    first.self_attn.qkv[:, CHANNELS] /= factor
    # Massive activations in the residual stream. They come late, since random layers after them see little.
    for _, down in _mlps(writer):
        down[..., 8:16, :] *= factor
    for norm in (last.input_layernorm, last.post_attention_layernorm, decoder.norm):
        norm.weight[8:16] /= factor
