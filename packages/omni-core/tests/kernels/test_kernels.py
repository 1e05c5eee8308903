"""Each Triton kernel against its plain function: on a GPU if there is one, else in the interpreter."""

import random

import pytest
import torch

from omni_core.kernels import antialias
from omni_core.kernels.attention import attend, rotate_and_attend, rotate_and_store
from omni_core.kernels.conv import Carry, Taps, carry, convolve, convolve_and_carry, residual_unit
from omni_core.kernels.draw import draw, draw_greedy
from omni_core.kernels.embedding import sum_rows
from omni_core.kernels.layout import Layout, StreamBatch
from omni_core.kernels.matmul.experts import add_experts
from omni_core.kernels.matmul.linear import (
    SMALLEST_WEIGHT,
    add_projected,
    linear,
    normalize,
    project,
    silu_gate,
)
from omni_core.kernels.penalty import BIAS, MASKED, SAMPLED, penalize, set_masks

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float32, torch.bfloat16, torch.float16] if DEVICE == "cuda" else [torch.float32]


@pytest.fixture(autouse=True)
def on_device():
    torch.manual_seed(0)
    with torch.device(DEVICE):
        yield


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    return request.param


def assert_near(got, expected):
    tolerance = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[expected.dtype]
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    assert (got.float() - expected.float()).abs().max() <= tolerance * expected.float().abs().max()


def paged(spans, width, tile_tokens, window=0):
    """A layout for sequences given as (first position, tokens), in shuffled blocks, with an unused tile."""
    table = torch.tensor(random.Random(0).sample(range(len(spans) * width), len(spans) * width)).view(
        -1, width
    )
    positions, rows, tiles = [], [], []
    for row, (start, count) in enumerate(spans):
        for at in range(0, count, tile_tokens):
            tiles.append((len(positions) + at, min(tile_tokens, count - at), start + at, row))
        positions += range(start, start + count)
        rows += [int(table[row, p // 16 % width]) * 16 + p % 16 for p in range(start, start + count)]
    tensors = map(torch.tensor, (positions, rows, [*tiles, (0, 0, 0, 0)]))
    return Layout(*tensors, table, tile_tokens, window)


@pytest.mark.parametrize(("size", "normed"), [(128, True), (24, False)])
def test_rotate_and_store(dtype, size, normed):
    layout = paged([(0, 3), (70, 1)], 5, 4)
    qkv = torch.randn(4, 4 + 2 * 2, size, dtype=dtype)
    norms = torch.randn(2, size, dtype=dtype) if normed else None
    frequencies = torch.rand(size // 2)
    if not normed:
        layout.rotary, frequencies = 50 * torch.rand(4, 3), torch.rand(3, size // 2)
    caches = torch.zeros(2, 2, 160, 2, size, dtype=dtype)
    expected = rotate_and_store.plain(qkv, norms, 1e-6, frequencies, layout, caches[0])
    assert_near(rotate_and_store.triton(qkv, norms, 1e-6, frequencies, layout, caches[1]), expected)
    assert_near(caches[1], caches[0])


@pytest.mark.parametrize(
    ("group", "size", "tile_tokens", "window", "spans"),
    [
        (2, 128, 8, 0, [(0, 19), (95, 1), (0, 1), (30, 9)]),
        (3, 24, 21, 0, [(10, 45), (64, 1)]),
        (8, 128, 8, 0, [(60, 30), (0, 3)]),
        (1, 64, 16, 72, [(0, 16), (65, 16), (500, 16)]),
    ],
)
def test_attention_matches_the_definition_and_reads_no_other_row(
    dtype, group, size, tile_tokens, window, spans
):
    layout = paged(spans, 6, tile_tokens, window)
    cache = torch.full((2, len(spans) * 96, 2, size), torch.nan, dtype=dtype)
    queries, expected = [], []
    for row, (start, count) in enumerate(spans):
        keys, values = torch.randn(2, start + count, 2, size, dtype=dtype)
        for p in range(max(0, start - window + 1) if window else 0, start + count):
            cache[:, layout.table[row, p // 16 % 6] * 16 + p % 16] = torch.stack([keys[p], values[p]])
        for p in range(start, start + count):
            queries.append(torch.randn(2 * group, size, dtype=dtype))
            seen = slice(max(0, p - window + 1) if window else 0, p + 1)
            k, v = (half[seen].float().repeat_interleave(group, 1) for half in (keys, values))
            weights = (torch.einsum("hd,nhd->hn", queries[-1].float(), k) / size**0.5).softmax(-1)
            expected.append(torch.einsum("hn,nhd->hd", weights, v).to(dtype))
    for function in (attend.plain, attend.triton):
        assert_near(function(torch.stack(queries), layout, cache), torch.stack(expected))


@pytest.mark.parametrize(
    ("size", "normed", "width", "starts"), [(128, True, 1, [0, 1, 15]), (24, False, 70, [0, 32, 1100])]
)
def test_single_tokens_attend_in_one_kernel_and_read_no_other_row(dtype, size, normed, width, starts):
    layout = paged([(start, 1) for start in starts], width, 1)
    layout.single = True
    qkv, frequencies = torch.randn(3, 4 + 2 * 2, size, dtype=dtype), torch.rand(size // 2)
    norms = torch.randn(2, size, dtype=dtype) if normed else None
    if not normed:
        layout.rotary, frequencies = 50 * torch.rand(3, 3), torch.rand(3, size // 2)
    cache = torch.full((2, 3 * width * 16, 2, size), torch.nan, dtype=dtype)
    for blocks, start in zip(layout.table, starts, strict=True):
        past = torch.arange(start)
        cache[:, blocks[past // 16] * 16 + past % 16] = torch.randn(2, start, 2, size, dtype=dtype)
    copy = cache.clone()
    expected = rotate_and_attend.plain(qkv, norms, 1e-6, frequencies, layout, cache)
    assert_near(rotate_and_attend.triton(qkv, norms, 1e-6, frequencies, layout, copy), expected)
    assert_near(copy.nan_to_num(1), cache.nan_to_num(1))


def test_one_long_sequence_does_not_pad_the_short_ones_beside_it():
    layout = paged([(2000, 1), *[(20 + n, 1) for n in range(15)]], 126, 1)
    assert sum(gather.cache_rows.numel() for gather in layout.gathers) == 2001 + 15 * 35


@pytest.mark.parametrize("few_rows", [0, 32])
@pytest.mark.parametrize("outputs", [8, SMALLEST_WEIGHT // 256])
def test_linear_reads_the_weights_as_they_are_now(outputs, few_rows, monkeypatch):
    monkeypatch.setattr("omni_core.kernels.matmul.linear.FEW_ROWS", few_rows)
    x, weight, bias = torch.randn(6, 256)[::2], torch.empty(outputs, 256), torch.randn(outputs)
    for _ in range(2):
        expected, total = (x.double() @ weight.normal_().double().T + bias).float(), bias.repeat(3, 1)
        add_projected.plain(total, x, weight)
        assert_near(total, expected)
        assert_near(linear(x, weight, bias), expected)


def random_norm(size, dtype):
    norm = torch.nn.RMSNorm(size, 0.5, dtype=dtype).requires_grad_(False)
    norm.weight.normal_()
    return norm


PRODUCTS = [(1, 22, 1100), (2, 16, 2048), (3, 22, 72), (18, 3100, 40)]
if DEVICE == "cuda":
    PRODUCTS += [(rows, *size) for rows in (1, 16, 64, 128, 256) for size in ((3072, 1024), (6144, 2048))]


@pytest.mark.parametrize(("rows", "outputs", "inputs"), PRODUCTS)
@pytest.mark.parametrize("extras", ["", "bias norm", "norm gate"])
def test_project(dtype, rows, outputs, inputs, extras):
    x, gated = torch.randn(2 * rows, inputs, dtype=dtype)[1::2], "gate" in extras
    weight = torch.randn(outputs << gated, inputs, dtype=dtype) / inputs**0.5
    bias = torch.randn(outputs, dtype=dtype) if "bias" in extras else None
    arguments = x, weight, bias, random_norm(inputs, dtype) if "norm" in extras else None, gated
    assert_near(project.triton(*arguments), project.plain(*arguments))


@pytest.mark.parametrize(("rows", "outputs", "inputs"), PRODUCTS)
@pytest.mark.parametrize("scaled", [False, True])
def test_add_projected(dtype, rows, outputs, inputs, scaled):
    x, weight = (
        torch.randn(rows, inputs, dtype=dtype),
        torch.randn(outputs, inputs, dtype=dtype) / inputs**0.5,
    )
    scale = torch.randn(outputs, dtype=dtype) if scaled else None
    expected, got = torch.randn(rows, outputs, dtype=dtype).repeat(2, 1, 1)
    add_projected.plain(expected, x, weight, scale)
    add_projected.triton(got, x, weight, scale)
    assert_near(got, expected)


SHARED_OUT = [(5, 40, 1100), (18, 72, 512)]
if DEVICE == "cuda":
    SHARED_OUT += [(16, 896, 4864), (64, 1024, 2048), (48, 2048, 6144)]


@pytest.mark.parametrize(("rows", "outputs", "inputs"), SHARED_OUT)
def test_add_projected_gives_the_sum_through_a_norm(dtype, rows, outputs, inputs):
    x, weight = (
        torch.randn(rows, inputs, dtype=dtype),
        torch.randn(outputs, inputs, dtype=dtype) / inputs**0.5,
    )
    norm, (expected, got) = (
        random_norm(outputs, dtype),
        torch.randn(rows, outputs, dtype=dtype).repeat(2, 1, 1),
    )
    normed = add_projected.triton(got, x, weight, None, norm)
    assert (normed.norm is None) == (DEVICE == "cpu" or dtype != torch.float32)
    assert_near(normed.applied(), add_projected.plain(expected, x, weight, None, norm).applied())
    assert_near(got, expected)


def test_normalize(dtype):
    x, norm = torch.randn(6, 72, dtype=dtype)[::2], random_norm(72, dtype)
    assert_near(normalize.triton(x, norm), normalize.plain(x, norm))


def test_sum_rows_skips_missing_ids(dtype):
    tables, ids = torch.randn(3, 5, 1100, dtype=dtype), torch.tensor([[9, 0, 4, 2], [9, -1, 1, -1]])[:, 1:]
    expected = torch.stack([tables[0, 0] + tables[1, 4] + tables[2, 2], tables[1, 1]])
    for function in (sum_rows.plain, sum_rows.triton):
        assert_near(function(tables, ids), expected)


@pytest.mark.parametrize("bans", [False, True])
def test_penalize(dtype, bans):
    flags, counts, columns = (torch.randint(limit, (4, 600)) for limit in (BIAS, 4, 1 if bans else 8))
    history = ((flags + BIAS * columns * (columns > 2) + SAMPLED * counts) * (torch.rand(600) < 0.5)).int()
    early = torch.tensor([[True, True, False, False], [True, False, True, False]])
    banned = torch.rand(2, 600) < 0.1 if bans else (None, None)
    arguments = (
        torch.randn(4, 600, dtype=dtype),
        history,
        torch.rand(4, 3 if bans else 8) + 0.5,
        early,
        *banned,
    )
    torch.testing.assert_close(penalize.triton(*arguments), penalize.plain(*arguments))


@pytest.mark.parametrize("kind", ["plain", "triton"])
def test_set_masks_changes_only_its_flag_in_its_rows(kind):
    history, allowed = torch.randint(1 << 20, (5, 1100)).int(), torch.rand(2, 1120) < 0.5
    expected, slots = history.clone(), torch.tensor([3, 1])
    expected[slots] = torch.where(allowed[:, :1100], history[slots] & ~MASKED, history[slots] | MASKED)
    getattr(set_masks, kind)(history, slots, (allowed.view(2, -1, 8) << torch.arange(8)).sum(2).byte())
    assert history.equal(expected)


MIXTURES = [(1, 72, 40, True, False), (2, 520, 136, False, True), (50, 72, 40, False, True)]
if DEVICE == "cuda":
    MIXTURES += [(tokens, 1024, 384, True, tokens > 1) for tokens in (1, 15, 63, 300)]


@pytest.mark.parametrize(("tokens", "hidden", "width", "normalize", "shares"), MIXTURES)
def test_experts_match_the_definition_beside_a_broken_row(dtype, tokens, hidden, width, normalize, shares):
    x, before, extra = torch.randn(3, tokens + 1, hidden, dtype=dtype)
    logits = torch.rand(tokens + 1, 6).argsort().to(dtype) - 4
    extra_gate = torch.randn(1, hidden, dtype=dtype) / hidden**0.5
    norm = random_norm(hidden, dtype) if tokens < 4 else None
    normed = (norm(x) if norm else x).float()
    gate_up = torch.randn(6, 2 * width, hidden, dtype=dtype) / hidden**0.5
    down = torch.randn(6, hidden, width, dtype=dtype) / width**0.5
    weights = logits.float().softmax(-1) * (logits >= -1)
    weights = weights / weights.sum(-1, keepdim=True) if normalize else weights
    gate, up = torch.einsum("ewh,th->tew", gate_up.float(), normed).chunk(2, -1)
    expected = torch.einsum("ehw,tew->th", down.float(), gate * gate.sigmoid() * up * weights[..., None])
    expected += before + shares * extra * (normed @ extra_gate.float().T).sigmoid()
    x[-1] = logits[-1] = torch.nan
    for function in (add_experts.plain, add_experts.triton):
        total = before.clone()
        function(total, x, logits, gate_up, down, 3, normalize, (extra, extra_gate) if shares else None, norm)
        assert_near(total[:-1], expected[:-1].to(dtype))


def test_silu_gate(dtype):
    x = torch.randn(3, 2 * 1100, dtype=dtype)
    assert_near(silu_gate.triton(x), silu_gate.plain(x))


@pytest.mark.parametrize(("tail", "activated", "start"), [(1, False, 0), (54, True, 0), (18, True, 57)])
def test_carry(dtype, tail, activated, start):
    streams = StreamBatch(*torch.tensor([[2, 0, 3], [0, 5, 9], [4, 1, 3]]), 4)
    x, snake = torch.randn(3, 40, 48, dtype=dtype), torch.rand(2, 48) if activated else None
    tails = torch.randn(4, tail, 48, dtype=dtype)
    tails[2] = torch.nan  # What the slot's last owner left must not reach a new one.
    others = tails.clone()
    joined = carry.plain(x, Carry(snake, tails, streams, start))
    assert_near(carry.triton(x, Carry(snake, others, streams, start)), joined)
    assert (joined[:, tail:] == 0).all(2).sum(1).tolist() == ([40, 7, 0] if start else [0, 0, 0])
    assert_near(others, tails)


@pytest.mark.parametrize("time", [13, 700, 4000] if DEVICE == "cuda" else [13])
@pytest.mark.parametrize(
    ("taps", "spacing", "channels", "outputs", "biases", "extra"),
    [
        (7, 3, 96, 96, 96, "snake"),
        (1, 1, 40, 40, 40, "residual"),
        (2, -1, 64, 144, 48, ""),
        (7, 1, 6, 1, 1, ""),
    ],
)
def test_convolve(dtype, time, taps, spacing, channels, outputs, biases, extra):
    x = torch.randn(3, time + (taps - 1) * abs(spacing), channels, dtype=dtype)
    weight = torch.randn(taps, outputs, channels, dtype=dtype) / (taps * channels) ** 0.5
    snake = torch.rand(2, outputs) if extra == "snake" else None
    residual = torch.randn(3, time, outputs, dtype=dtype) if extra == "residual" else None
    arguments = x, Taps(weight, torch.randn(biases, dtype=dtype), spacing), snake, residual
    assert_near(convolve.triton(*arguments), convolve.plain(*arguments))


def random_taps(dtype, taps, channels, outputs, biases, spacing=1):
    weight = torch.randn(taps, outputs, channels, dtype=dtype) / (taps * channels) ** 0.5
    return Taps(weight, torch.randn(biases, dtype=dtype), spacing)


def assert_carried_alike(kernel, arguments, channels, tail, start):
    """For a new stream, one that is past `start`, and one with padding that is in the middle of it."""
    streams = StreamBatch(*torch.tensor([[2, 0, 3], [0, 9, 1], [2, 2, 1]]), 2)
    snake, tails = torch.rand(2, channels), torch.randn(4, tail, channels, dtype=arguments[0].dtype)
    tails[2] = torch.nan
    others = tails.clone()
    expected = kernel.plain(*arguments, Carry(snake, tails, streams, start))
    got = kernel.triton(*arguments, Carry(snake, others, streams, start))
    for pair in zip((*got, others), (*expected, tails), strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("time", [6, 4000] if DEVICE == "cuda" else [6])
@pytest.mark.parametrize(("rate", "tail", "start"), [(1, 1, 0), (3, 18, 11)])
def test_convolve_and_carry(dtype, time, rate, tail, start):
    x, conv = torch.randn(3, time + 1, 64, dtype=dtype), random_taps(dtype, 2, 64, 48 * rate, 48, -1)
    assert_carried_alike(convolve_and_carry, (x, conv), 48, tail, start)


@pytest.mark.parametrize("time", [14, 700, 8000] if DEVICE == "cuda" else [14])
@pytest.mark.parametrize("channels", [24, 40, 96, *([192, 384] if DEVICE == "cuda" else [])])
def test_residual_unit(dtype, time, channels):
    x, carried = (torch.randn(3, time + tail, channels, dtype=dtype) for tail in (0, 18))
    first, second = (random_taps(dtype, taps, channels, channels, channels, 3) for taps in (7, 1))
    arguments = x, carried, first, torch.rand(2, channels), second
    assert_carried_alike(residual_unit, arguments, channels, 54, 9)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's NumPy sees the hash overflow.
@pytest.mark.parametrize("vocab", [100, 3072])
def test_draw(dtype, vocab):
    settings = [
        (0, 0, 1, 0),
        (0.9, 50, 1, 0),
        (1, 0, 0.8, 0),
        (2, 7, 0.6, 0),
        (1, 0, 1, 0.1),
        (1, 9999, 1, 0),
    ]
    filters = torch.tensor(settings * 4, dtype=torch.float32)
    logits = (2 * torch.randn(len(filters), vocab)).to(dtype)
    logits[:, ::3] = -torch.inf
    logits[1, 5], logits[2], logits[6, 4] = torch.nan, -torch.inf, torch.inf
    seeds, steps = torch.randint(-(2**63), 2**63 - 1, (len(filters),)), torch.arange(len(filters))
    faults = torch.zeros(2, len(filters), dtype=torch.int64)
    expected = draw.plain(logits, filters, seeds, steps, 3, faults[0])
    assert draw.triton(logits, filters, seeds, steps, 3, faults[1]).tolist() == expected.tolist()
    assert faults.nonzero()[:, 1].tolist() == [1, 2, 6] * 2
    assert draw_greedy(logits, own := 0 * faults[0])[::6].tolist() == expected[::6].tolist()
    assert own.equal(faults[0])


@pytest.mark.parametrize(("channels", "padding"), [(24, 25), (48, 1)])
def test_activate(dtype, channels, padding):
    steps = torch.arange(140)
    sources = torch.where(steps < 70, steps.clamp(10, 59), steps.clamp(80, 119))
    given = torch.randn(70, channels, dtype=dtype), torch.rand(2, channels) + 0.5, torch.randn(12) / 3
    assert_near(
        antialias.activate.triton(*given, sources, padding),
        antialias.activate.plain(*given, sources, padding),
    )
