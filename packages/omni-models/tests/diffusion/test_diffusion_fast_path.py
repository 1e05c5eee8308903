"""The compiled blocks and the fused norms. A CPU traces the blocks, and runs the traces as they are."""

from functools import partial

import numpy as np
import pytest
import torch

from omni_models.diffusion import fast
from testing.harness.drawing import Studio, assert_rounds_alike, pixels
from testing.harness.stages import drive

CASES = [({"height": 32, "width": 48}, 1), ({"height": 80, "width": 64}, 2), ({"height": 48, "width": 48}, 4)]


def draw(studio, size, count):
    jobs = [studio.job("an owl " * (2 + n), seed=n, num_inference_steps=2, **size) for n in range(count)]
    drive(studio.stage, jobs)
    return np.concatenate([*map(pixels, jobs)])


def test_what_is_compiled_at_the_start_serves_every_size_and_batch(folders, monkeypatch):
    traced, ran = [], []

    def backend(graph, inputs):
        traced.append(graph)
        return lambda *given: ran.append(graph) or graph(*given)

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    studio = Studio(folders("klein"))
    model, expected = studio.stage._model, [draw(studio, *case) for case in CASES]
    model._pipelines["Flux2KleinPipeline"].default_sample_size = 14
    studio.devices["diffusion"].uses_graphs = True
    for network in model._networks.values():
        fast.fuse_norms(network)
    assert isinstance(model._networks["vae"].decoder.conv_act, torch.nn.Identity)
    studio.stage._submit(model.warm_up).result()
    for case, pictures in zip(CASES, expected, strict=True):
        ran.clear()
        assert_rounds_alike(draw(studio, *case), pictures)
        assert len(ran) == 2 * 4  # Four blocks in each step.
    assert len(traced) == 2 * 2  # Two classes of block, for one image and for several.


@pytest.mark.skipif(not torch.cuda.is_available(), reason="It needs a GPU")
@pytest.mark.parametrize("kind", ["klein", "z_image", "qwen_image", "unet"])
def test_gpu_compiled_blocks_give_the_eager_pixels_also_after_a_sleep(folders, kind):
    torch.backends.cudnn.allow_tf32 = False
    studio, eager = (
        Studio(folders(kind), device="cuda", dtype="float32", enforce_eager=on) for on in (False, True)
    )
    studio.sleep(2), studio.wake(["weights", "kv_cache"]), studio.commit()
    for case in CASES:
        assert_rounds_alike(draw(studio, *case), draw(eager, *case))
