"""The products with adapters, against each row's own merged matrix.

On a GPU the sizes include the published models', and a 16-bit result may be twice as far off as the plain
function's. The interpreter runs small sizes in float32.
"""

import pytest
import torch

from omni_core.device.precision import with_range
from omni_core.kernels.lora.experts import add_adapted_experts
from omni_core.kernels.lora.linear import add_adapted, project_adapted
from omni_core.kernels.lora.low_rank import ActiveAdapters, LowRank, RowAdapters
from omni_core.kernels.matmul.weight import Format, Quantized
from testing.harness.quantized import random_weight

pytest.importorskip("triton")
GPU = torch.cuda.is_available()
DTYPES = [torch.bfloat16, torch.float16] if GPU else [torch.float32]
INT4 = Format("int4", 32)
SLOTS = 9
"""With rank 16, one more than a tile of B holds."""


@pytest.fixture(autouse=True)
def on_device(monkeypatch):
    if not GPU:  # So that few rows reach both kernels.
        monkeypatch.setattr("omni_core.kernels.lora.shrink_triton.MOST_SEPARATE", 100)
    torch.manual_seed(0)
    with torch.device("cuda" if GPU else "cpu"):
        yield


def random_rows(count):
    slots = torch.tensor([8, -1, 0, 4, 0, 7, 2], dtype=torch.int32).repeat(count)[:count].contiguous()
    return ActiveAdapters(RowAdapters(slots, slots, torch.rand(count) + 0.5))


def random_lora(rows, inputs, widths, rank, dtype, *experts):
    """Its slots are parts of wider ones, as in a stage."""
    shapes = (*experts, len(widths), rank, inputs), (*experts, sum(widths), rank)
    sizes = [torch.Size(shape).numel() for shape in shapes]
    slots = torch.randn(SLOTS, sum(sizes), dtype=with_range(dtype))
    down, up = (part.unflatten(1, shape) for part, shape in zip(slots.split(sizes, 1), shapes, strict=True))
    return LowRank(down.mul_(inputs**-0.5), up.mul_(rank**-0.5), widths, rows)


def matrix(shape, dtype, format):
    return random_weight(shape, format) if format else (torch.randn(shape) * shape[-1] ** -0.5).to(dtype)


def random_norm(size, dtype):
    norm = torch.nn.RMSNorm(size, 0.5, dtype=dtype).requires_grad_(False)
    norm.weight.normal_()
    return norm


def normed(x, norm):
    return x.double() * (x.double().square().mean(1, True) + norm.eps).rsqrt() * norm.weight if norm else x


def times_merged(x, weight, lora, rows, *expert):
    """In float64. `rows` are the numbers of the rows' adapters."""
    dense = weight[expert].decode() if isinstance(weight, Quantized) else weight[expert]
    out, slots, scales = x.double() @ dense.double().T, lora.rows.slots[rows], lora.rows.scales[rows, None]
    for slot in set(slots.tolist()) - {-1}:
        ups = lora.up[slot, *expert].double().split(lora.widths)
        change = torch.cat([b @ a.double() for a, b in zip(lora.down[slot, *expert], ups, strict=True)])
        out += x.double() @ change.T * scales * (slots == slot)[:, None]
    return out


def gate(x):
    return torch.nn.functional.silu(x.chunk(2, 1)[0]) * x.chunk(2, 1)[1]


def check(kernel, run, truth, dtype):
    plain, fast = ((run(one).double() - truth).norm() / truth.norm() for one in (kernel.plain, kernel.triton))
    assert plain < (5e-6 if dtype == torch.float32 else 0.02)
    assert fast <= {torch.float32: 5e-6, torch.float16: 0.002}.get(dtype, 2 * plain)


# Rows, rows for each adapter, inputs, rank, and the weights' format. No tile divides 160.
PRODUCTS = [(2, 1, 160, 16, None), (6, 2, 160, 32, INT4), (6, 2, 288, 16, None)]
if GPU:
    PRODUCTS = [
        (2, 1, 2048, 16, None),
        (8, 1, 1024, 16, None),
        (64, 1, 1024, 16, None),
        (128, 2, 2048, 16, None),
    ]
    PRODUCTS += [(300, 1, 2048, 16, None), (24, 1, 160, 64, INT4)]
each_product = pytest.mark.parametrize(("count", "repeat", "inputs", "rank", "format"), PRODUCTS)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
WIDTHS = [(2048, 1024, 1024), (3072, 3072), (1,)] if GPU else [(16, 8, 8), (24, 24)]


@each_dtype
@each_product
@pytest.mark.parametrize("widths", WIDTHS, ids=str)
def test_project(dtype, count, repeat, inputs, rank, format, widths):
    gated, x = len(widths) == 2, torch.randn(2 * count, inputs, dtype=with_range(dtype))[1::2]
    weight = matrix((sum(widths), inputs), dtype, format)
    lora = random_lora(random_rows(count // repeat), inputs, widths, rank, dtype)
    bias, norm = (
        (None, random_norm(inputs, dtype)) if gated else (torch.randn(len(weight), dtype=dtype), None)
    )
    truth = times_merged(normed(x, norm), weight, lora, torch.arange(count) // repeat)
    truth = gate(truth) if gated else truth + bias
    check(project_adapted, lambda project: project(x, weight, lora, bias, norm, gated), truth, dtype)


@each_dtype
@each_product
@pytest.mark.parametrize("has_norm", [False, True])
def test_add_projected(dtype, count, repeat, inputs, rank, format, has_norm):
    outputs = 1024 if GPU else 64
    total, x = (torch.randn(count, size, dtype=with_range(dtype)) for size in (outputs, inputs))
    weight, norm = matrix((outputs, inputs), dtype, format), random_norm(outputs, dtype) if has_norm else None
    lora = random_lora(random_rows(count // repeat), inputs, (outputs,), rank, dtype)
    truth = total + times_merged(x, weight, lora, torch.arange(count) // repeat)

    def run(add):
        result = add(own := total.clone(), x, weight, lora, norm)
        return torch.cat([own, result.applied()])

    check(add_adapted, run, torch.cat([truth, normed(truth, norm)]), dtype)


@each_dtype
@pytest.mark.parametrize(("tokens", "rank", "format"), [(2, 32, None), (5, 16, None), (2, 16, INT4)])
def test_experts(dtype, tokens, rank, format):
    experts, hidden, width, top_k = (16, 2048, 768, 8) if GPU else (3, 32, 32, 2)
    total, x = torch.randn(2, tokens, hidden, dtype=with_range(dtype))
    logits, rows = torch.randn(tokens, experts, dtype=x.dtype), random_rows(tokens)
    gate_up, down = (
        matrix((experts, *shape), dtype, format) for shape in ((2 * width, hidden), (hidden, width))
    )
    loras = [
        random_lora(rows, *sizes, rank, dtype, experts)
        for sizes in ((hidden, (width, width)), (width, (hidden,)))
    ]
    best, chosen = logits.double().softmax(1).topk(top_k)
    shares = torch.zeros_like(logits).double().scatter(1, chosen, best / best.sum(1, True))
    truth, own = total.double(), torch.arange(tokens)
    for expert in range(experts):
        inner = gate(times_merged(x, gate_up, loras[0], own, expert))
        truth = truth + times_merged(inner, down, loras[1], own, expert) * shares[:, expert, None]

    def run(add):
        add(result := total.clone(), x, logits, gate_up, down, top_k, True, loras)
        return result

    check(add_adapted_experts, run, truth, dtype)
