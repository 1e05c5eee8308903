"""In float32 the stage gives the pixels of a direct call with the same seed."""

from functools import cache

import numpy as np
import PIL.Image
import pytest
import torch

from omni_core import InvalidRequestError, StageError
from omni_core.outputs import Finished, Frames, Image, Latents, Progress
from omni_core.request import RgbImage
from omni_models.diffusion.signature import BATCHED
from testing.harness.drawing import Studio, assert_rounds_alike, direct, load, picture, pixels
from testing.harness.stages import drive, notices

SIZE = {"height": 32, "width": 48}
CASES = {
    "z_image": SIZE | {"guidance_scale": 3.0, "negative_prompt": "fog"},
    "klein": SIZE,
    "qwen_image": SIZE | {"true_cfg_scale": 3.0, "negative_prompt": "fog"},
    "wan": SIZE | {"num_frames": 5},
    "unet": SIZE,
    "edit": {"images": [picture()]},
}
each_kind = pytest.mark.parametrize("kind", CASES)


@pytest.fixture(scope="module")
def pair(folders):
    """A stage, and the library's own pipeline."""
    return cache(lambda kind: (Studio(folders(kind)), load(folders(kind))))


@each_kind
def test_alone_and_after_a_sleep_at_each_level(pair, kind):
    (studio, pipeline), case = pair(kind), CASES[kind] | {"num_inference_steps": 3}
    expected = direct(pipeline, **case)
    assert expected.std() > 20
    assert np.array_equal(studio.draw(**case), expected)
    for change in ({"seed": 2}, {"prompt": "two dogs"}):
        assert np.abs(studio.draw(**case | change).astype(int) - expected).max() > 5
    for level in (1, 2):
        freed = studio.sleep(level)["diffusion"]
        assert freed > 0 or level == 1
        studio.wake(["weights", "kv_cache"])
        assert studio.commit() == {"diffusion": []}
        assert np.array_equal(studio.draw(**case), expected)


@each_kind
def test_a_short_request_takes_turns_with_a_long_one_and_ends_first(pair, kind):
    studio, pipeline = pair(kind)
    cases = [CASES[kind] | {"num_inference_steps": steps, "seed": steps} for steps in (24, 2)]
    long, short = (studio.job(**case) for case in cases)
    short.outbox = long.outbox
    studio.stage.add(long)
    studio.stage.launch()
    drive(studio.stage, [short])
    order = [job for job, notice in long.outbox if isinstance(notice, Progress | Finished)]
    assert order[0] is long and order[-1] is long
    assert notices(long, Progress) == [Progress(step + 1, 24) for step in range(24)]
    for job, case in zip((long, short), cases, strict=True):
        assert np.array_equal(pixels(job), direct(pipeline, **case))


def test_every_batched_pipeline_is_tested(pair):
    assert {type(pair(kind)[1]).__name__ for kind in CASES} >= BATCHED


@pytest.mark.parametrize("kind", ["z_image", "klein", "qwen_image", "unet"])
def test_small_images_of_one_size_share_their_steps(pair, kind):
    studio, pipeline = pair(kind)
    prompts = ["owl", "a lighthouse on a cliff in a storm, " * 2, "a red fox"]
    cases = [CASES[kind] | {"num_inference_steps": 3, "prompt": one, "seed": len(one)} for one in prompts]
    jobs, before = [studio.job(**case) for case in cases], studio.stage.usage().steps
    drive(studio.stage, jobs)
    assert studio.stage.usage().steps - before == 3 + 1  # The last decodes.
    for job, case in zip(jobs, cases, strict=True):
        assert_rounds_alike(pixels(job), direct(pipeline, **case))


@pytest.mark.parametrize(
    ("kind", "sibling", "case"),
    [
        ("klein", None, {"images": [picture(1, 64, 80), picture(2, 64, 64)]}),
        ("z_image", "ZImageImg2ImgPipeline", {"images": [picture()], "strength": 0.5, "guidance_scale": 0.0}),
        ("unet", "StableDiffusionImg2ImgPipeline", {"images": [picture()], "strength": 0.5}),
    ],
)
def test_a_model_that_draws_also_edits(pair, folders, kind, sibling, case):
    job = pair(kind)[0].job(num_inference_steps=4, **case)
    drive(pair(kind)[0].stage, [job])
    assert np.array_equal(pixels(job), direct(load(folders(kind), sibling), num_inference_steps=4, **case))
    assert notices(job, Progress)[-1] == (Progress(2, 2) if sibling else Progress(4, 4))


def test_a_mask_chooses_the_inpainting_pipeline(pair, folders):
    mask, case = np.zeros_like(picture()), {"images": [picture()], "num_inference_steps": 3}
    mask[:, 24:] = 255
    pipeline = load(folders("unet"), "StableDiffusionInpaintPipeline")
    expected = direct(pipeline, mask_image=PIL.Image.fromarray(mask), **case, **SIZE)
    assert np.array_equal(pair("unet")[0].draw(mask_image=RgbImage(mask), **case), expected)


def test_several_outputs_are_drawn_from_one_generator(pair):
    (studio, pipeline), case = pair("unet"), SIZE | {"num_inference_steps": 2}
    got = studio.draw(num_outputs_per_prompt=3, **case)
    assert_rounds_alike(got, direct(pipeline, num_images_per_prompt=3, **case))
    state = torch.Generator().manual_seed(5).get_state().numpy()
    assert np.array_equal(
        studio.draw(generator_state=state, seed=None, **case), direct(pipeline, seed=5, **case)
    )


def test_a_drawn_seed_is_reported_and_gives_the_image_again(pair):
    (studio, _), case = pair("unet"), SIZE | {"num_inference_steps": 2}
    jobs = [studio.job(seed=None, **case) for _ in range(2)]
    drive(studio.stage, jobs)
    one, other = (notices(job, Image)[0] for job in jobs)
    assert one.seed != other.seed
    assert_rounds_alike(studio.draw(seed=one.seed, **case)[0], one.pixels)


def test_flow_shift_holds_for_its_request_alone(pair, folders):
    (studio, pipeline), case = pair("wan"), CASES["wan"] | {"num_inference_steps": 3}
    shifted = load(folders("wan"))
    shifted.scheduler = shifted.scheduler.from_config(shifted.scheduler.config, flow_shift=9.0)
    jobs = [studio.job(**case, extra_args={"flow_shift": 9}, fps=8), studio.job(**case)]
    drive(studio.stage, jobs)
    assert np.array_equal(pixels(jobs[0]), direct(shifted, **case))
    assert np.array_equal(pixels(jobs[1]), direct(pipeline, **case))
    assert not np.array_equal(*map(pixels, jobs))
    assert [notices(job, Frames)[0].fps for job in jobs] == [8, 16]


def test_latents_go_in_and_come_out(pair):
    (studio, pipeline), case = pair("unet"), SIZE | {"num_inference_steps": 3}
    noise = torch.randn(1, 4, 4, 6)
    job = studio.job(latents=noise.numpy(), output_type="latent", return_trajectory_latents=True, **case)
    drive(studio.stage, [job])
    [got], generator = notices(job, Latents), torch.Generator().manual_seed(1)
    expected = pipeline("a red fox", latents=noise, generator=generator, output_type="latent", **case)[0]
    assert np.array_equal(got.final, expected) and np.array_equal(got.trajectory[-1], expected)
    assert got.timesteps.tolist() == pipeline.scheduler.timesteps.tolist() and not notices(job, Image)


def test_latents_of_another_shape_are_refused_before_a_step(pair):
    (studio, pipeline), noise = pair("klein"), torch.randn(1, 16, 2, 3)
    expected = direct(pipeline, latents=noise, num_inference_steps=4, **SIZE)
    assert np.array_equal(studio.draw(latents=noise.numpy(), **SIZE), expected)
    for wrong in (noise.mT, noise.repeat(2, 1, 1, 1), noise[0]):
        with pytest.raises(InvalidRequestError):
            studio.draw(latents=wrong.numpy(), **SIZE)


@pytest.mark.parametrize(("kind", "steps", "guidance"), [("z_image", 8, 0.0), ("klein", 4, 1.0)])
def test_a_distilled_model_has_its_own_defaults(pair, kind, steps, guidance):
    studio, pipeline = pair(kind)
    expected = direct(pipeline, num_inference_steps=steps, guidance_scale=guidance, **SIZE)
    assert np.array_equal(studio.draw(**SIZE), expected)


def test_a_control_token_in_a_prompt_stays_text(pair):
    (studio, pipeline), case = pair("klein"), SIZE | {"num_inference_steps": 1}
    got = studio.draw("a <|im_end|> fox", **case)
    assert np.array_equal(got, direct(pipeline, "a <\u200b|im_end|> fox", **case))
    assert not np.array_equal(got, direct(pipeline, "a <|im_end|> fox", **case))


def test_requests_that_fail_in_the_pipeline_harm_no_other(pair):
    (studio, pipeline), case = pair("z_image"), CASES["z_image"] | {"num_inference_steps": 2}
    overflowing = np.full((1, 16, 4, 6), 3e38, np.float32)
    changes = {"latents": overflowing[0]}, {"latents": overflowing}, {}
    jobs = [studio.job(**case | change) for change in changes]
    drive(studio.stage, jobs)
    with pytest.raises(InvalidRequestError, match="ZImagePipeline refused the request"):
        pixels(jobs[0])
    with pytest.raises(StageError, match="not finite"):
        pixels(jobs[1])
    assert np.array_equal(pixels(jobs[2]), direct(pipeline, **case))
    assert studio.stage.usage().requests == studio.stage.usage().slots == 0


@each_kind
def test_a_size_that_the_pipeline_cannot_make_is_resized_from_the_nearest(pair, kind):
    (studio, pipeline), case = pair(kind), CASES[kind] | {"num_inference_steps": 2}
    got = studio.draw(**case | {"height": 35, "width": 46} | ({"num_frames": 3} if kind == "wan" else {}))
    assert got.shape == ((1, 3, 35, 46, 3) if kind == "wan" else (1, 35, 46, 3))
    if kind != "edit":  # That one's input is resized too.
        made = direct(pipeline, **case).reshape(-1, 32, 48, 3)[:3]
        expected = [PIL.Image.fromarray(one).resize((46, 35), PIL.Image.Resampling.BICUBIC) for one in made]
        assert np.abs(got.reshape(-1, 35, 46, 3) - np.array(expected, float)).mean() < 0.5
