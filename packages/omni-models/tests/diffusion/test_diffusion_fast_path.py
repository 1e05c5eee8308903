"""The compiled blocks and the fused norms. A CPU traces the blocks, and runs the traces as they are."""

from functools import partial

import numpy as np
import pytest
import torch

from omni_models.diffusion import fast, model
from testing.harness.drawing import Studio, assert_rounds_alike, direct, load, pixels
from testing.harness.stages import drive

CASES = [({"height": 32, "width": 48}, 1), ({"height": 80, "width": 64}, 2), ({"height": 48, "width": 48}, 4)]


def prompt(number):
    return "an owl " * (2 + number)


def draw(studio, size, count):
    jobs = [studio.job(prompt(n), seed=n, num_inference_steps=2, **size) for n in range(count)]
    drive(studio.stage, jobs)
    return np.concatenate([*map(pixels, jobs)])


def test_what_is_compiled_at_the_start_serves_every_size_and_batch(folders, monkeypatch):
    traced, ran = [], []

    def backend(graph, inputs):
        traced.append(graph)
        return lambda *given: ran.append(graph) or graph(*given)

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    studio = Studio(folders("klein"))
    own, expected = studio.stage._model, [draw(studio, *case) for case in CASES]
    own._pipelines["Flux2KleinPipeline"].default_sample_size = 14
    studio.devices["diffusion"].uses_graphs = True
    for network in own._networks.values():
        fast.fuse_norms(network)
    assert isinstance(own._networks["vae"].decoder.conv_act, torch.nn.Identity)
    studio.stage._submit(own.warm_up).result()
    for case, pictures in zip(CASES, expected, strict=True):
        ran.clear()
        assert_rounds_alike(draw(studio, *case), pictures)
        assert len(ran) == 2 * 4  # Four blocks in each step.
    assert len(traced) == 2 * 2  # Two classes of block, for one image and for several.


@pytest.mark.skipif(not torch.cuda.is_available(), reason="It needs a GPU")
@pytest.mark.parametrize("kind", ["klein", "z_image", "qwen_image", "wan", "unet"])
def test_gpu_compiled_blocks_give_a_direct_calls_pixels_also_after_a_sleep(folders, kind, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(model.logger, "warning", lambda *said: pytest.fail(str(said)))
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    studio, pipeline = Studio(folders(kind), device="cuda:0", dtype="float32"), load(folders(kind)).to("cuda")
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > before
    assert studio.sleep(2)["diffusion"] > 0
    studio.wake(["weights", "kv_cache"]), studio.commit()
    for size, count in CASES:
        case = size | {"guidance_scale": 1.0} | ({"num_frames": 5} if kind == "wan" else {})
        calls = [direct(pipeline, prompt(n), seed=n, num_inference_steps=2, **case) for n in range(count)]
        assert_rounds_alike(draw(studio, case | {"generator_device": "cpu"}, count), np.concatenate(calls))
