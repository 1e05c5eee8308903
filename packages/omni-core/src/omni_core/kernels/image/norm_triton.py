"""Three kernels: sums over runs of pixels, each channel's factor and offset from those, and their use."""

import torch
import triton
import triton.language as tl

RUNS = 512
"""The most runs that an image is summed in."""
TILE = 8192


@triton.jit(do_not_specialize=["pixels", "run"])
def _sum_kernel(
    x: tl.tensor,
    sums: tl.tensor,
    pixels: int,
    run: int,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Sums of each value's distance from its channel's first, and of its square: small where it is flat."""
    image, channel = tl.program_id(1).to(tl.int64), tl.arange(0, WIDTH)
    x += image * pixels * CHANNELS
    first = tl.load(x + channel, channel < CHANNELS, 0).to(tl.float32)
    total, squares = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)
    for start in range(0, run, ROWS):
        row = tl.program_id(0).to(tl.int64) * run + start + tl.arange(0, ROWS)
        inside = (row[:, None] < pixels) & (channel[None] < CHANNELS)
        values = tl.load(x + row[:, None] * CHANNELS + channel[None], inside, 0).to(tl.float32)
        values = tl.where(inside, values - first[None], 0)
        total += values
        squares += values * values
    sums += (image * tl.num_programs(0) + tl.program_id(0)) * 2 * CHANNELS + channel
    tl.store(sums, tl.sum(total, 0), channel < CHANNELS)
    tl.store(sums + CHANNELS, tl.sum(squares, 0), channel < CHANNELS)


@triton.jit(do_not_specialize=["pixels", "runs"])
def _affine_kernel(
    x: tl.tensor,
    sums: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    affine: tl.tensor,
    pixels: int,
    runs: int,
    eps: float,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    RUNS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    image, run = tl.program_id(1).to(tl.int64), tl.arange(0, RUNS)[:, None]
    own, channel = tl.arange(0, WIDTH) < GROUP, tl.program_id(0) * GROUP + tl.arange(0, WIDTH)
    sums += (image * runs + run) * 2 * CHANNELS + channel[None]
    shifts = tl.sum(tl.load(sums, (run < runs) & own[None], 0), 0) / pixels
    variances = tl.sum(tl.load(sums + CHANNELS, (run < runs) & own[None], 0), 0) / pixels - shifts * shifts
    means = tl.load(x + image * pixels * CHANNELS + channel, own, 0).to(tl.float32) + shifts
    mean = tl.sum(means, 0) / GROUP
    variance = tl.sum(tl.where(own, variances + (means - mean) * (means - mean), 0), 0) / GROUP
    factor = tl.load(weight + channel, own, 0).to(tl.float32) * tl.rsqrt(tl.maximum(variance, 0) + eps)
    affine += image * 2 * CHANNELS + channel
    tl.store(affine, factor, own)
    tl.store(affine + CHANNELS, tl.load(bias + channel, own, 0).to(tl.float32) - mean * factor, own)


@triton.jit(do_not_specialize=["pixels"])
def _apply_kernel(
    x: tl.tensor,
    affine: tl.tensor,
    out: tl.tensor,
    pixels: int,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    image, channel = tl.program_id(1).to(tl.int64), tl.arange(0, WIDTH)[None]
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    at, inside = (image * pixels + row) * CHANNELS + channel, (row < pixels) & (channel < CHANNELS)
    affine += image * 2 * CHANNELS + channel
    factor, offset = tl.load(affine, channel < CHANNELS), tl.load(affine + CHANNELS, channel < CHANNELS)
    values = tl.load(x + at, inside).to(tl.float32) * factor + offset
    tl.store(out + at, (values * tl.sigmoid(values)).to(out.dtype.element_ty), inside)


def group_norm_silu(
    x: torch.Tensor, groups: int, weight: torch.Tensor, bias: torch.Tensor, eps: float
) -> torch.Tensor:
    x = x.contiguous(memory_format=torch.channels_last)
    images, channels, pixels = len(x), x.shape[1], x.shape[2] * x.shape[3]
    width, group = triton.next_power_of_2(channels), channels // groups
    rows = max(1, TILE // width)
    run = triton.cdiv(pixels, RUNS * rows) * rows
    runs = triton.cdiv(pixels, run)
    sums = x.new_empty((images, runs, 2, channels), dtype=torch.float32)
    affine, out = sums.new_empty((images, 2, channels)), torch.empty_like(x)
    _sum_kernel[runs, images](x, sums, pixels, run, channels, rows, width, num_warps=8)
    _affine_kernel[groups, images](
        x, sums, weight, bias, affine, pixels, runs, eps, channels, group, RUNS, triton.next_power_of_2(group)
    )
    _apply_kernel[triton.cdiv(pixels, rows), images](
        x, affine, out, pixels, channels, rows, width, num_warps=8
    )
    return out
