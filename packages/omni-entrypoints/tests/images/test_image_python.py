"""`Omni` and `AsyncOmni` on models that make images and video."""

import asyncio
import pickle

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from omni_core import ConfigError
from omni_entrypoints import AsyncOmni, DiffusionParallelConfig, Omni, OmniRequestOutput, SamplingParams
from omni_entrypoints import OmniDiffusionSamplingParams as Params
from omni_entrypoints.config.options import translate
from testing.media.media_files import noise

SMALL = {"height": 32, "width": 48, "num_inference_steps": 3}


def assert_same(images, expected):
    assert np.shape(images) == expected.shape and np.abs(np.array(images) - expected).max() <= 1


def test_a_batch_gives_the_images_of_direct_calls(painter, direct):
    prompts = ["a cat", {"prompt": "a dog", "negative_prompt": "blur", "modalities": ["image"]}]
    cat, dog = painter.generate(prompts, Params(seed=1, num_outputs_per_prompt=2, **SMALL))
    assert_same(cat.images, direct("unet", "a cat", 1, num_images_per_prompt=2, **SMALL))
    assert_same(
        dog.images, direct("unet", "a dog", 1, negative_prompt="blur", num_images_per_prompt=2, **SMALL)
    )
    assert (dog.final_output_type, dog.num_images, dog.prompt, dog.finished) == ("image", 2, "a dog", True)
    assert isinstance(dog.images[0], Image.Image) and dog.metrics["e2e_time_ms"] > 0
    for inner in (dog.request_output, dog.request_output[0], pickle.loads(pickle.dumps(dog.request_output))):
        assert isinstance(inner, OmniRequestOutput) and inner.images == dog.images


@pytest.mark.parametrize(
    "params",
    [
        Params(generator=torch.Generator().manual_seed(1), **SMALL),
        [Params(seed=np.int64(1), extra_args=SMALL)],
        SamplingParams(seed=1, extra_args=SMALL),
        {"seed": 1, **SMALL},
        Params(seed=1, true_cfg_scale=4, guidance_scale_2=1, layers=4, num_frames=1, **SMALL),
    ],
)
def test_every_spelling_gives_the_same_image(painter, direct, params):
    [output] = painter.generate("a cat", params)
    assert_same(output.images, direct("unet", "a cat", 1, **SMALL))


def test_a_drawn_seed_makes_the_image_again(painter):
    first, second = painter.generate(["a cat"] * 2, Params(**SMALL))
    [again] = painter.generate("a cat", Params(seed=first.multimodal_output["seed"], **SMALL))
    assert first.images == again.images != second.images


def test_an_image_is_repainted_under_its_mask(painter, direct):
    image, mask = Image.fromarray(noise(32, 48)), Image.fromarray(np.tri(32, 48, dtype=np.uint8) * 255)
    media = {"image": image, "mask_image": mask}
    [output] = painter.generate({"prompt": "a cat", "multi_modal_data": media}, Params(seed=1, **SMALL))
    assert_same(
        output.images, direct("unet", "a cat", 1, diffusers.AutoPipelineForInpainting, **media, **SMALL)
    )


def test_latents_go_in_and_come_out(painter, direct):
    start = torch.randn(1, 4, 4, 6, generator=torch.Generator().manual_seed(5))
    asked = {"seed": 1, "latents": start, **SMALL}
    [pixels] = painter.generate("a cat", Params(output_type="pt", **asked))
    assert_same(
        255 * torch.stack(pixels.images).permute(0, 2, 3, 1).numpy(), direct("unet", "a cat", **asked)
    )
    [output] = painter.generate(
        "a cat", Params(output_type="latent", return_trajectory_latents=True, **asked)
    )
    assert not output.images and output.trajectory_latents.shape == (3, 1, 4, 4, 6)
    assert (
        torch.equal(output.latents, output.trajectory_latents[-1]) and len(output.trajectory_timesteps) == 3
    )


@pytest.mark.parametrize(
    ("prompt", "params", "cause"),
    [
        ("a cat", Params(height="32"), "Bad height"),
        ("a cat", Params(height=4096, width=4096), "pixels"),
        ("a cat", Params(temperature=0.5), "temperature"),
        ("a cat", Params(layers=2), "layers"),
        ("a cat", Params(return_trajectory_decoded=True), "return_trajectory_decoded"),
        ("a cat", Params(output_type="jpeg"), "output_type"),
        ("a cat", Params(generator=[torch.Generator()] * 2), "one torch.Generator"),
        ("a cat", Params(latents=[1.0]), "latents must be"),
        ("a cat", Params(extra_args={"latents": [1.0]}), "latents cannot be set"),
        ({"prompt": "a cat", "negative_prompt": "blur"}, Params(true_cfg_scale=4), "true_cfg_scale"),
        ({"prompt": "a cat", "modalities": ["audio"]}, None, "only output"),
        ({"prompt": "a cat", "multi_modal_data": {"video": __file__}}, None, "must be the frames"),
        ({"prompt": "a cat", "multi_modal_data": {"video": [noise()] * 2}}, None, "no video"),
        ({"negative_prompt": "blur"}, None, "prompt is missing"),
        ({"additional_information": {"text": "Hello."}}, None, "only makes images"),
        ({"prompt": "a cat", "multi_modal_data": {"image": [noise()] * 2}}, None, "at most 1"),
        ({"prompt": "a cat", "multi_modal_data": {"image": noise(), "mask_image": noise(8)}}, None, "shape"),
    ],
)
def test_a_bad_request_is_refused_by_name(painter, prompt, params, cause):
    [output] = painter.generate(prompt, params)
    assert output.error_status_code == 400 and cause in output.error and not output.images


def test_a_video_comes_as_its_frames(filmer, direct):
    [output] = filmer.generate("a cat", Params(seed=1, num_frames=5, fps=8, **SMALL))
    assert_same(output.images, direct("wan", "a cat", 1, num_frames=5, **SMALL))
    assert (output.final_output_type, output.multimodal_output["fps"]) == ("video", 8)
    assert not output.is_pipeline_output


def test_defaults_come_from_keywords_and_an_abort_ends_a_request(folder_of, direct):
    keywords = {"parallel_config": DiffusionParallelConfig(ulysses_degree=1), "cache_backend": "none"}

    async def main():
        defaults = {"0": {"seed": 1, **SMALL}}
        async with AsyncOmni(folder_of("unet"), default_sampling_params=defaults, **keywords) as omni:
            for params, steps in ((None, 3), (Params(num_inference_steps=2), 2)):
                [output] = [one async for one in omni.generate("a cat", params)]
                assert_same(
                    output.images, direct("unet", "a cat", 1, **SMALL | {"num_inference_steps": steps})
                )
            await omni.pause_generation(mode="keep")
            waiting = asyncio.ensure_future(anext(omni.generate("a cat", request_id="held")))
            await asyncio.sleep(0.1)
            await omni.abort("held")
            assert (await waiting).outputs[0].finish_reason == "abort" and not waiting.result().images

    asyncio.run(main())


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"cache_backend": "tea_cache"}, "cache_backend is refused"),
        ({"enable_cpu_offload": True}, "enable_cpu_offload is refused"),
        ({"parallel_config": DiffusionParallelConfig(ring_degree=2)}, "ring_degree is refused"),
        ({"default_sampling_params": '{"0": {"height": "tall"}}'}, "height"),
    ],
)
def test_a_keyword_that_cannot_be_honoured_is_refused(keywords, cause):
    with pytest.raises(ConfigError, match=cause):
        translate(keywords)


def test_a_default_that_the_pipeline_lacks_fails_the_start(folder_of):
    with pytest.raises(ConfigError, match="no use for num_frames"):
        Omni(folder_of("unet"), default_sampling_params={0: {"num_frames": 5}})
