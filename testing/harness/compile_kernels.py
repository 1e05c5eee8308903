"""Compiles the Triton kernels for cards that this machine lacks, and prints their shared memory as JSON.

    python -m testing.harness.compile_kernels 75 86 [--all]

The published models' layers run on the meta device at the sizes of their graphs, so the tiles are those that
Omni chooses. Each kernel is compiled to machine code once, and each of its other tiles as far as its
shared memory. `--all` compiles every launch whole, in every dtype, which takes minutes for each card.
"""

import json
import re
import sys
from contextlib import contextmanager, nullcontext
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.jit import JITFunction

from omni_core.device.device import buckets
from omni_core.device.precision import with_range
from omni_core.kernels import (
    antialias,
    attention,
    conv,
    diffusion,
    draw,
    embedding,
    penalty,
    tiling_triton,
)
from omni_core.kernels.encoder.attention import attend_within, rotate_on_grid
from omni_core.kernels.encoder.cross import attend_across
from omni_core.kernels.image.norm import group_norm_silu
from omni_core.kernels.layout import Layout, StreamBatch
from omni_core.kernels.lora.experts import add_adapted_experts
from omni_core.kernels.lora.linear import add_adapted, project_adapted
from omni_core.kernels.lora.low_rank import ActiveAdapters, LowRank, RowAdapters
from omni_core.kernels.matmul import experts, linear
from omni_core.kernels.matmul.weight import Format, Quantized
from testing.harness.older_card import SHARED_BYTES

# Width, query heads, KV heads, head size and the MLP's width.
DECODERS = {
    "Qwen2.5-Omni 7B thinker": (3584, 28, 4, 128, 18944),
    "Qwen2.5-Omni 3B thinker": (2048, 16, 2, 128, 11008),
    "Qwen2.5-Omni 3B talker": (896, 14, 2, 64, 4864),
    "Qwen3-Omni thinker": (2048, 32, 4, 128, 768),
    "Qwen3-Omni talker": (1024, 16, 2, 128, 768),
    "Qwen3-TTS 1.7B talker": (2048, 16, 8, 128, 6144),
    "Qwen3-TTS 0.6B talker": (1024, 16, 8, 128, 3072),
    "SmolLM2 135M": (576, 9, 3, 64, 1536),
}
PREDICTOR = DECODERS["Qwen3-TTS 0.6B talker"]
VOCODERS = [(1024, 16, 16, 64, 3072), (512, 16, 16, 64, 1024)]
MIXTURES = [(2048, 768, 8), (1024, 384, 6)]
"""Width, an expert's width, and how many of the 128 a token takes."""
TILES = {
    "_attend": ("QUERIES", "KEYS", "DIMS", "SEEN"),
    "_project": ("M", "N", "K"),
    "_attend_within": ("QUERIES", "KEYS", "DIMS", "REST"),
    "_attend_across": ("QUERIES", "KEYS", "DIMS"),
    "_convolve": ("M", "N", "K", "mix"),
    "_project_queue": ("M", "N", "K", "GATED"),
    "_quantized_times_matrix": ("M", "N", "K", "KIND"),
    "_quantized_times_queue": ("M", "N", "K", "KIND"),
    "_quantized_times_vector": ("N", "SPANS", "KIND"),
    "_shrink_tile": ("M", "N", "K"),
    "_times_both": ("M", "N", "K"),
    "_adapted_times_matrix": ("M", "N", "K", "J", "GATED", "weight"),
    "_times_matrix": ("M", "N", "K", "GATED"),
}
"""The kernels with a matrix product, whose tiles lie in shared memory. The others only reduce there."""


def ids(*shape):
    return torch.empty(shape, dtype=torch.int64)


def layer(sizes, dtype, tokens, tile_tokens, tiles, blocks=512, window=0, single=False):
    width, heads, kv_heads, size, inner = sizes
    x, norm = torch.empty(tokens, width, dtype=with_range(dtype)), torch.nn.RMSNorm(width, 1e-6, dtype=dtype)
    for outputs, gated in ((2 * inner, True), ((heads + 2 * kv_heads) * size, False)):
        linear.project.triton(x, torch.empty(outputs, width, dtype=dtype), None, norm, gated)
    linear.add_projected.triton(
        x, x.new_empty(tokens, inner), torch.empty(width, inner, dtype=dtype), None, norm
    )
    layout = Layout(
        ids(tokens), ids(tokens), ids(tiles, 4), ids(1, blocks), tile_tokens, window, None, single
    )
    qkv, norms, cache = (
        torch.empty(shape, dtype=dtype)
        for shape in ((tokens, heads + 2 * kv_heads, size), (2, size), (2, 16, kv_heads, size))
    )
    attention.rotate_and_attend.triton(qkv, norms, 1e-6, torch.empty(size // 2), layout, cache)


def fp8_caches(dtype):
    for _, heads, kv_heads, size, _ in (DECODERS["Qwen3-Omni thinker"], DECODERS["Qwen2.5-Omni 3B talker"]):
        cache = torch.empty(2, 16, kv_heads, size, dtype=torch.float8_e4m3fn)
        for tokens, rows in ((1, 16), (4, 16), (256, 16), (1024, 64)):
            tiles, tile_tokens = ids(min(tokens, 256), 4), rows * kv_heads // heads
            layout = Layout(ids(tokens), ids(tokens), tiles, ids(1, 512), tile_tokens, single=tokens == 1)
            qkv = torch.empty(tokens, heads + 2 * kv_heads, size, dtype=dtype)
            attention.rotate_and_attend.triton(qkv, None, 0.0, torch.empty(size // 2), layout, cache, qkv[0])


def decoders(dtype):
    for sizes in DECODERS.values():
        for tokens in buckets(1024, fine=False):
            tile_tokens = (16 if tokens <= 256 else 64) * sizes[2] // sizes[1]
            for slots in (8, 128):
                tiles = min(tokens, tokens // tile_tokens + slots)
                layer(sizes, dtype, tokens, tile_tokens, tiles, single=tokens == 1)
    for batch in buckets(512, fine=False):
        for count in (1, 2):
            layer(PREDICTOR, with_range(dtype), batch * count, count, batch, blocks=1, single=count == 1)
    for width, inner, top_k in MIXTURES:
        gate_up, down = (
            torch.empty(128, *shape, dtype=dtype) for shape in ((2 * inner, width), (width, inner))
        )
        for tokens in (1, 64, 1024):
            x = torch.empty(tokens, width, dtype=with_range(dtype))
            shared = x, gate_up[0, :1]
            experts.add_experts.triton(x, x, x.new_empty(tokens, 128), gate_up, down, top_k, True, shared)
    linear.project.triton(torch.empty(3, 2048), torch.empty(2048, 2048, dtype=torch.float16))
    embedding.sum_rows.triton(torch.empty(15, 2048, 2048, dtype=dtype), ids(1, 15))
    for vocab in (8448, 3072):
        logits, flags = torch.empty(2, vocab, dtype=dtype), torch.empty(vocab, dtype=torch.bool)
        history, early = ids(2, vocab).int(), flags.new_empty(2, 2)
        logits = penalty.penalize.triton(logits, history, torch.empty(2, 3), early, flags, flags)
        penalty.penalize.triton(logits, history, torch.empty(2, 1003), early, None, None)
        penalty.set_masks.triton(history, ids(2), torch.empty(2, vocab // 8, dtype=torch.uint8))
        draw.draw.triton(logits, torch.empty(2, 4), ids(2), ids(2), 0, ids(2))


def quantized(dtype):
    """Eight bits take the most shared memory, and int4 with zero points has the most instructions."""
    norm = torch.nn.RMSNorm(2048, 1e-6, dtype=dtype)
    for format, sizes in ((Format("int4", 32, True), (1, 64)), (Format("fp8", 128), (1, 64, 512, 2048))):
        gate_up, down = (Quantized.empty((128, *shape), format) for shape in ((1536, 2048), (2048, 768)))
        for tokens in sizes:
            x = torch.empty(tokens, 2048, dtype=with_range(dtype))
            linear.project.triton(x, gate_up[0], None, norm, True)
            experts.add_experts.triton(x, x, x.new_empty(tokens, 128), gate_up, down, 8, True)
    linear.project.triton(x[:1], Quantized.empty((2048, 2048), Format("int8")))


def adapted(dtype):
    norm, wide = torch.nn.RMSNorm(2048, 1e-6, dtype=dtype), with_range(dtype)

    def lora(tokens, inputs, widths, *experts):
        rows = ActiveAdapters(RowAdapters(ids(tokens).int(), ids(tokens).int(), torch.empty(tokens)))
        down = torch.empty(8, *experts, len(widths), 16, inputs, dtype=wide)
        return LowRank(down, down.new_empty(8, *experts, sum(widths), 16), widths, rows)

    for tokens in (1, 16, 64, 128, 1024):
        for inputs, widths in ((2048, (2048, 1024, 1024)), (2048, (6144, 6144)), (1024, (3072, 3072))):
            x, weight = torch.empty(tokens, inputs, dtype=wide), torch.empty(sum(widths), inputs, dtype=dtype)
            project_adapted.triton(x, weight, lora(tokens, inputs, widths), None, None, len(widths) == 2)
        x = x.new_empty(tokens, 2048)
        add_adapted.triton(x, x, weight.new_empty(2048, 2048), lora(tokens, 2048, (2048,)), norm)
    stacks = (torch.empty(128, *shape, dtype=dtype) for shape in ((1536, 2048), (2048, 768)))
    loras = lora(tokens, 2048, (768, 768), 128), lora(tokens, 768, (2048,), 128)
    add_adapted_experts.triton(x, x, x.new_empty(tokens, 128), *stacks, 8, True, loras)


def convolve(dtype, rows, channels, outputs, taps):
    x, weight = (
        torch.empty(1, rows + taps - 1, channels, dtype=dtype),
        torch.empty(taps, outputs, channels, dtype=dtype),
    )
    snake, residual = torch.empty(2, outputs), x.new_empty(1, rows, outputs)
    conv.convolve.triton(
        x, conv.Taps(weight, x.new_empty(outputs)), *((snake, None) if taps > 2 else (None, residual))
    )


def upsampling(dtype, rows, rates, taps):
    channels = 1536
    for rate in rates:
        convolve(dtype, rows, channels, rate * channels // 2, 2)
        rows, channels = rows * rate, channels // 2
        for count in taps:
            convolve(dtype, rows, channels, channels, count)
    convolve(dtype, rows, channels, 1, 7)


def frame_vocoders(dtype):
    for batch, frames in ((1, 1), (1, 4), (1, 16), (4, 16), (16, 16), (128, 2), (2, 128)):
        for sizes in VOCODERS:
            layer(sizes, dtype, batch * frames, frames, batch, blocks=6, window=72)
        convolve(dtype, batch * frames, 512, 1024, 3)
        convolve(dtype, 4 * batch * frames, 1024, 1536, 7)
        rows, channels = 4 * batch * frames, 1536
        for rate in (8, 5, 4, 3):
            x, rows, channels = torch.empty(1, rows + 1, channels, dtype=dtype), rows * rate, channels // 2
            snake, bias = torch.empty(2, channels), x.new_empty(channels)
            reader = conv.Carry(snake, x.new_empty(2, 6, channels), StreamBatch(ids(1), ids(1), ids(1), 1))
            up = conv.Taps(x.new_empty(2, rate * channels, 2 * channels), bias, -1)
            x, carried = conv.convolve_and_carry.triton(x, up, reader)
            first, second = (conv.Taps(x.new_empty(taps, channels, channels), bias) for taps in (7, 1))
            conv.residual_unit.triton(x, carried, first, snake, second, reader)
        convolve(dtype, rows, channels, 1, 7)
    conv.carry.triton(x, reader)


def token2wav(dtype):
    for blocks in buckets(64, fine=False):
        convolve(dtype, 24 * blocks, 80, 1536, 7)
        upsampling(dtype, 24 * blocks, (5, 3, 2, 2, 2, 2), (3, 11))
    x, blocks = torch.empty(2, 24, 1024), diffusion.Blocks(ids(2, 3), ids(2), torch.empty(2, 2, 24, 64))
    weight = torch.empty(1024, 1024, dtype=dtype)
    parts = diffusion.project_in_parts.triton(x.to(dtype), weight, weight[0])
    diffusion.modulate.triton(x, parts, torch.empty(36, 3, 1024), ids(2), dtype)
    for behind in (False, True):
        diffusion.attend.triton(torch.empty(2, 24, 3, 16, 64, dtype=dtype), blocks, behind, False)
    antialias.activate.triton(x[0].to(dtype), torch.empty(2, 1024), torch.empty(12), ids(48), 3)


def towers(dtype):
    for tokens, heads, size in ((256, 16, 72), (4096, 16, 80), (256, 20, 64)):
        qkv = torch.empty(tokens, 3, heads, size, dtype=dtype)
        rotate_on_grid.triton(qkv, torch.empty(tokens, 2), torch.empty(size // 4), qkv)
        attend_within.triton(*qkv.unbind(1), ids(2, 4))
    for tile_tokens in (16, 128):
        layout, memory = (
            Layout(ids(4), ids(4), ids(2, 4), ids(2, 2), tile_tokens),
            torch.empty(2, 2, 20, 64, 1504, dtype=dtype),
        )
        attend_across.triton(torch.empty(4, 20, 64, dtype=dtype), layout, memory, 1500)
    x = torch.empty(1, 128, 64, 64, dtype=dtype)
    group_norm_silu.triton(x, 32, x[0, :, 0, 0], x[0, :, 0, 0], 1e-6)


@contextmanager
def layout_only():
    """Stop once Triton has laid out a kernel's shared memory, which takes a fraction of the time."""

    def no_ptx(backend, source, metadata, *_):
        metadata["name"] = ""
        return ""

    with (
        patch("triton.backends.nvidia.compiler.llvm.optimize_module"),
        patch.multiple(CUDABackend, make_ptx=no_ptx, make_cubin=lambda *_: b""),
    ):
        yield


def compile_for(capability, everything):
    """A row for each kernel that was compiled."""
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,  # Triton keeps its target and its kernels by device.
        get_current_stream=lambda device: 0,
        utils=SimpleNamespace(get_device_properties=lambda _: {"max_shared_mem": SHARED_BYTES[capability]}),
    )
    triton.runtime.driver.set_active(driver)
    tiling_triton._card.cache_clear()
    rows, assembled, run = {}, set(), JITFunction.run

    def compile_only(kernel, *args, grid, warmup, **options):
        name, given = kernel.fn.__name__, dict(zip(kernel.arg_names, args, strict=True))
        tiles = {key: given[key] for key in TILES.get(name, ()) if key in given}
        tiles = {key: torch.is_tensor(value) or value for key, value in tiles.items()}
        path = f"{kernel.fn.__module__}.{name}"
        form = path, given.get("KIND"), "keys" in given and given["keys"].dtype == torch.uint8
        key = (form, args[0].dtype, args[1].dtype, str(tiles | options)) if tiles else form
        if key in rows and not everything:
            return
        with layout_only() if form in assembled and not everything else nullcontext():
            compiled = run(kernel, *args, grid=grid, warmup=True, **options)
        assembled.add(form)
        rows[compiled.hash if everything else key] = {
            "kernel": path,
            "dtype": str(args[0].dtype),
            "tiles": tiles | options,
            "shared": compiled.metadata.shared,
            "mma": "mma." in compiled.asm["ptx"],
            "overlaps": bool(re.search(r"pendings = [1-9]", compiled.asm["ttgir"])),
            "chained": "griddepcontrol" in compiled.asm["ptx"],
        }

    default = torch.bfloat16 if capability >= 80 else torch.float16
    with patch.object(JITFunction, "run", compile_only), torch.device("meta"), torch.inference_mode():
        for dtype in dict.fromkeys([default, torch.float16, torch.float32]) if everything else [default]:
            decoders(dtype)
            fp8_caches(dtype)
            quantized(dtype)
            adapted(dtype)
            frame_vocoders(with_range(dtype))
            towers(with_range(dtype))
        token2wav(torch.float16)
        token2wav(torch.float32)
    return list(rows.values())


if __name__ == "__main__":
    capabilities = [int(argument) for argument in sys.argv[1:] if argument != "--all"]
    with TemporaryDirectory() as cache:  # Half-compiled kernels must not get into the real one.
        triton.knobs.cache.dir = cache
        print(json.dumps({number: compile_for(number, "--all" in sys.argv) for number in capabilities}))
