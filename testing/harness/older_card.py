"""A pytest plugin that has a newer NVIDIA GPU run an older card's tiles, dtype and PTX.

    OMNI_TEST_GPU=1 pytest -p testing.harness.older_card --card 75 -k 'test_kernel or _shapes'

It holds for the tests' own process, and not for an engine's workers.
"""

import os
import tempfile

SHARED_BYTES = {75: 65536, 80: 166912, 86: 101376, 89: 101376, 90: 232448, 120: 101376}
"""The most shared memory of one thread block, by compute capability, from the CUDA programming guide."""


def pytest_addoption(parser):
    parser.addoption("--card", type=int, choices=sorted(SHARED_BYTES), help="the compute capability")


def pytest_configure(config):
    if not (card := config.getoption("card")):
        return
    # These binaries would not run on the card that they are filed under.
    cache = os.environ.get("TRITON_CACHE_DIR") or tempfile.gettempdir()
    os.environ["TRITON_CACHE_DIR"] = os.path.join(cache, f"as-sm{card}")

    import torch
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import CUDABackend

    driver = triton.runtime.driver.active
    own, assemble = driver.get_current_target().arch, CUDABackend.make_cubin
    CUDABackend.make_cubin = lambda self, ptx, metadata, options, _: assemble(
        self, ptx, metadata, options, own
    )
    driver.get_current_target = lambda: GPUTarget("cuda", card, 32)
    # Triton then refuses a kernel that the older card could not hold.
    properties = driver.utils.get_device_properties(0) | {"max_shared_mem": SHARED_BYTES[card]}
    driver.utils.get_device_properties = lambda device: properties
    torch.cuda.get_device_capability = lambda device=None: divmod(card, 10)
