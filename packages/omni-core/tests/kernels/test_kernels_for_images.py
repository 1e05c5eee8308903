"""An image decoder's kernel against its plain function. A CPU runs Triton's interpreter."""

import pytest
import torch

from omni_core.kernels.image.norm import group_norm_silu

pytest.importorskip("triton")
GPU = torch.cuda.is_available()
SHAPES = [(2, 24, 19, 21), (1, 128, 9, 15), (1, 8, 1, 2), *[(1, 128, 1024, 1008), (1, 512, 65, 63)] * GPU]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 2e-3)], ids=str)
@pytest.mark.parametrize("offset", [0, 100], ids=["centred", "far from zero"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_group_norm_silu(shape, offset, dtype, tolerance):
    torch.manual_seed(0)
    with torch.device("cuda" if GPU else "cpu"):
        x = (torch.randn(shape) + torch.randn(*shape[:2], 1, 1) + offset).to(dtype)
        weight, bias = torch.randn(2, shape[1], dtype=dtype)
    expected = group_norm_silu.plain(x.double(), 4, weight.double(), bias.double(), 1e-6)
    got = group_norm_silu.triton(x, 4, weight, bias, 1e-6)
    assert got.dtype == dtype and got.is_contiguous(memory_format=torch.channels_last)
    assert (got - expected).abs().max() <= tolerance * expected.abs().max()
