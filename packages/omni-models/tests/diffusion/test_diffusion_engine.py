"""A diffusion stage in a worker: its lifecycle, and new weights."""

import asyncio
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from msgspec.structs import replace

from omni_core import Deployment, InvalidRequestError, StageOptions, WorkerDiedError
from omni_core.orchestrator import LoraTensors, Orchestrator
from omni_core.outputs import Image, Progress
from omni_core.request import Lora
from testing.harness.drawing import assert_rounds_alike, direct, load, request
from testing.toys.toy_engine import errors, in_loop, is_idle, kill, until

CASE = {"height": 32, "width": 32, "num_inference_steps": 2, "guidance_scale": 0.0}
LONG = CASE | {"num_inference_steps": 200, "width": 256}


@pytest.fixture(scope="module")
def engine(folders):
    deployment = Deployment(defaults=StageOptions(device="cpu", enable_lora=True), enable_sleep_mode=True)
    with Orchestrator(str(folders("z_image")), deployment) as engine:
        yield engine


@pytest.fixture
def pipeline(folders):
    return load(folders("z_image"))


async def image(stream):
    return np.stack([item.pixels async for _, item in stream if isinstance(item, Image)])


async def draw(engine):
    return await image(engine.submit(engine.plan(request(**CASE))))


async def begun(engine, case=LONG):
    stream = engine.submit(engine.plan(request(**case)))
    await until(lambda: stream.items)
    return stream


@in_loop
async def test_an_abort_ends_the_steps(engine, pipeline):
    before = engine.usage()["diffusion"].steps
    stream = await begun(engine)
    assert np.array_equal(await draw(engine), direct(pipeline, **CASE)) and not stream.ended
    stream.abort()
    await until(lambda: is_idle(engine))
    assert engine.usage()["diffusion"].steps - before < 200


@in_loop
async def test_a_request_is_kept_through_a_pause_and_a_sleep(engine, pipeline):
    stream, life = await begun(engine, case := LONG | {"num_inference_steps": 40}), engine.lifecycle
    life.pause("keep", clear_cache=False)
    steps = engine.usage()["diffusion"].steps
    await asyncio.sleep(0.1)
    assert engine.usage()["diffusion"].steps == steps and not stream.ended
    [slept] = life.sleep(2, "keep")
    assert slept.freed_bytes > 0 and not errors(life.wake())
    life.resume()
    items = [item async for _, item in stream]
    assert items[:40] == [Progress(step + 1, 40) for step in range(40)]
    assert np.array_equal(items[40].pixels, direct(pipeline, **case)[0])


@in_loop
async def test_new_weights_and_adapters_outlast_a_sleep_and_a_restart(engine, pipeline, folders, tmp_path):
    life, first = engine.lifecycle, direct(pipeline, **CASE)
    try:
        name = "layers.0.feed_forward.w2.weight"
        weight = pipeline.transformer.get_parameter(name).data.mul_(-1)
        assert not errors(life.update({f"transformer.{name}": weight}))
        assert np.array_equal(await draw(engine), changed := direct(pipeline, **CASE))
        assert not np.array_equal(changed, first)

        # A folder may hold some of the parts.
        shutil.copytree(folders("z_image", 1) / "transformer", tmp_path / "transformer")
        assert not errors(life.update(str(tmp_path)))
        pipeline.transformer = load(folders("z_image", 1)).transformer
        assert np.array_equal(await draw(engine), expected := direct(pipeline, **CASE))
        factors = {"transformer.layers.1.attention.to_v.lora_A.weight": (down := torch.randn(2, 32))}
        factors["transformer.layers.1.attention.to_v.lora_B.weight"] = up = torch.randn(32, 2)
        engine.adapters.add("style", LoraTensors(factors, {"r": 2, "lora_alpha": 4}))
        life.sleep(2, "abort")
        assert not errors(life.wake())
        stream = await begun(engine)
        await kill(engine, "diffusion")
        with pytest.raises(WorkerDiedError):
            await image(stream)
        assert np.array_equal(await draw(engine), expected)
        pipeline.transformer.layers[1].attention.to_v.weight.data += up @ down
        styled = await image(engine.submit(engine.plan(replace(request(**CASE), lora=Lora("style", 0.5)))))
        assert_rounds_alike(styled, direct(pipeline, **CASE))
        assert not np.array_equal(styled, expected)
    finally:
        life.update(str(folders("z_image")))
    assert np.array_equal(await draw(engine), first)


@in_loop
async def test_weights_that_do_not_fit_are_refused_whole(engine, pipeline, folders, tmp_path):
    shutil.copytree(folders("z_image", 1), tmp_path, dirs_exist_ok=True)
    file = tmp_path / "vae/diffusion_pytorch_model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    del tensors["decoder.conv_in.bias"]
    safetensors.torch.save_file(tensors, file)
    for source, words in [
        (str(tmp_path), "lacks 1 tensors, first decoder.conv_in.bias"),
        (str(folders("qwen_image")), "describes another model"),
        ({"transformer.x_pad_token": torch.zeros(3)}, "but the model's is"),
    ]:
        with pytest.raises(InvalidRequestError, match=words):
            engine.lifecycle.update(source)
    assert np.array_equal(await draw(engine), direct(pipeline, **CASE))
