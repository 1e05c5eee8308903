"""Every Triton kernel compiles for each generation of NVIDIA card, and fits its shared memory. No GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from omni_core import kernels
from testing.harness import older_card

pytest.importorskip("triton")


@pytest.mark.parametrize(("capability", "limit"), older_card.SHARED_BYTES.items())
def test_every_kernel_compiles_and_fits_the_card(capability, limit):
    # In a process of its own, since this one has Triton's interpreter in place of its compiler.
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "testing.harness.compile_kernels", str(capability)]
    cards = json.loads(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[4]))
    root = Path(kernels.__file__).parent
    launched = {
        ".".join([*path.relative_to(root.parents[1]).with_suffix("").parts, name])
        for path in root.rglob("*_triton.py")
        for name in re.findall(r"^ +(_\w+)\[", path.read_text(), re.MULTILINE)
    }
    rows = cards[str(capability)]
    assert not [row for row in rows if row["shared"] > limit], f"sm_{capability}"
    # Where Triton has no tensor cores, cuBLAS takes the dense products.
    dense = (
        "lora.residual_triton._times_both",
        "lora.residual_triton._expand_and_normalize",
        "matmul.linear_triton._times_matrix",
        "diffusion_triton._project",
    )
    unused = {f"omni_core.kernels.{name}" for name in dense if capability < 80}
    assert {row["kernel"] for row in rows} == launched - unused
    assert any(row["mma"] for row in rows) == (capability >= 80)
    assert any(row["chained"] for row in rows) == (capability >= 90)
    # Weights are decoded into the registers that the product before reads, so that one must have ended.
    assert not [row for row in rows if row["overlaps"] and "quantized" in row["kernel"]]
