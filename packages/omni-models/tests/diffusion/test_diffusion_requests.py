"""What a diffusion model declares, and what it refuses before any work."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
from msgspec.structs import replace

from omni_core import Deployment, InvalidRequestError, SamplingParams, StageOptions
from omni_core.orchestrator.plan.spec import EngineSpec
from omni_core.pipeline import Pipeline, StageSpec
from omni_core.request import Request, RgbImage, Speech, Video
from testing.harness.drawing import picture, request


@pytest.fixture(scope="module")
def specs(folders):
    return cache(
        lambda kind, **own: EngineSpec.fetch(str(folders(kind)), Deployment(defaults=StageOptions(**own)))
    )


def drawing(spec, given):
    return spec.pipeline.processor().plan(spec.with_defaults(given), {}).legs[0].input


def test_a_pipeline_declares_what_its_call_takes(specs):
    klein, qwen, wan, edit = (specs(kind).pipeline for kind in ("klein", "qwen_image", "wan", "edit"))
    assert [one.numbered[-1].output for one in (klein, wan)] == ["image", "video"]
    assert [(one.imaging.min_images, one.imaging.max_images) for one in (klein, qwen, wan, edit)] == [
        (0, 8),
        (0, 1),
        (0, 0),
        (1, 1),
    ]
    assert "true_cfg_scale" in qwen.imaging.parameters - klein.imaging.parameters
    assert {
        "seconds",
        "flow_shift",
    } <= wan.imaging.parameters and "image_guidance_scale" in edit.imaging.parameters
    assert wan.imaging.defaults.items() >= {"width": 832, "num_frames": 81, "fps": 16}.items()
    assert (
        klein.imaging.defaults["num_inference_steps"] == 4
        and specs("unet").pipeline.imaging.defaults["width"] == 64
    )


@pytest.mark.parametrize(
    ("kind", "fields", "param", "words"),
    [
        ("klein", {"negative_prompt": "fog"}, "negative_prompt", "Flux2KleinPipeline has no use for"),
        ("klein", {"extra_args": {"text_encoder_out_layers": 30}}, "text_encoder_out_layers", "no use for"),
        ("klein", {"num_frames": 5}, "num_frames", "no use for"),
        ("klein", {"extra_args": {"flow_shift": 3}}, "flow_shift", "no use for"),
        ("klein", {"extra_args": {"return_dict": False}}, "return_dict", "no use for"),
        ("klein", {"extra_args": {"num_images_per_prompt": 99}}, "num_images_per_prompt", "no use for"),
        ("klein", {"extra_args": {"image": "/etc/hostname"}}, "image", "no use for"),
        ("klein", {"extra_args": {"height": 10**6}}, "height", "from 16 to 4096"),
        ("klein", {"extra_args": {"mask_image": "a"}}, "mask_image", "mask_image"),
        ("klein", {"height": 4096, "width": 2048}, "size", "may have 4194304"),
        ("klein", {"height": 16, "width": 8192}, "width", "from 16 to 4096"),
        ("klein", {"height": 0}, "height", "from 16"),
        ("klein", {"height": "big"}, "height", "Expected `int`"),
        ("klein", {"num_inference_steps": 201}, "num_inference_steps", "from 1 to 200"),
        ("klein", {"sigmas": [0.5] * 201}, "sigmas", "length <= 200"),
        ("klein", {"sigmas": [1, 0.5], "num_inference_steps": 3}, "sigmas", "one for each step"),
        ("klein", {"num_outputs_per_prompt": 11}, "num_outputs_per_prompt", "from 1 to 10"),
        ("klein", {"guidance_scale": float("nan")}, "guidance_scale", "from 0 to 100"),
        ("klein", {"seed": 2**64}, "seed", "seed must be"),
        ("klein", {"prompt": "a" * 32_001}, "prompt", "32000 characters"),
        ("klein", {"prompt": "\ud800"}, "prompt", "Unicode"),
        ("klein", {"prompt": ["a", "b"]}, "prompt", "Expected `str`"),
        ("klein", {"latents": np.float32([np.inf])}, "latents", "finite"),
        ("klein", {"images": [picture()] * 9}, "image", "0 to 8 input images"),
        ("klein", {"images": [picture(0, 8, 8)]}, "image", "too small"),
        ("unet", {"strength": 0.5}, "strength", "depends on an input image"),
        ("unet", {"images": [picture()], "strength": 0.01}, "strength", "none of the 50 steps"),
        ("unet", {"images": [picture()], "num_inference_steps": 1}, "strength", "0.8 leaves none"),
        ("unet", {"mask_image": RgbImage(picture())}, "image", "takes 1 input"),
        ("edit", {}, "image", "takes 1 input"),
        ("edit", {"images": [picture()], "mask_image": RgbImage(picture())}, "mask_image", "no mask"),
        ("wan", {"images": [picture()]}, "image", "no input images"),
        ("wan", {"num_frames": 242}, "num_frames", "from 1 to 241"),
        ("wan", {"seconds": 16}, "seconds", "256 frames"),
        ("wan", {"num_outputs_per_prompt": 10}, "size", "All outputs together"),
        (
            "wan",
            {"return_trajectory_latents": True, "num_inference_steps": 200},
            "size",
            "All outputs together",
        ),
    ],
)
def test_a_request_is_refused_by_name(specs, kind, fields, param, words):
    with pytest.raises(InvalidRequestError, match=words) as caught:
        drawing(specs(kind), request(**fields))
    assert caught.value.param == param


def test_other_kinds_of_request_and_of_model_are_told_apart(specs):
    clip = Video(np.stack([picture()]))
    for given, words in [
        (Request(sampling=[SamplingParams()], speech=Speech(text="Hi")), "only makes images"),
        (replace(request(), modalities=["video"]), "only output is 'image'"),
        (replace(request(), sampling=[SamplingParams(temperature=0.5)]), "no use for temperature"),
        (replace(request(), videos=[clip]), "takes no video"),
    ]:
        with pytest.raises(InvalidRequestError, match=words):
            drawing(specs("klein"), given)
    with pytest.raises(InvalidRequestError, match="makes no images"):
        Pipeline(stages=(StageSpec(name="a", build=print, input=str),)).check(request())


def test_sampling_params_fill_what_the_request_leaves_out(specs):
    sampling = SamplingParams(seed=7, extra_args={"num_inference_steps": 6, "height": 64})
    got = drawing(specs("klein"), replace(request(seed=None, height=np.int64(32)), sampling=[sampling]))
    assert (got.seed, got.arguments["num_inference_steps"], got.arguments["height"]) == (7, 6, 32)
    sampling = SamplingParams(extra_args={"num_frames": 5})
    got = drawing(specs("wan"), replace(request(seconds=2, fps=8), sampling=[sampling]))
    assert got.arguments["num_frames"] == 16


def test_the_area_limit_holds_for_the_default_size_and_scales_a_photo_down(specs):
    spec = specs("klein", max_generated_image_size=128 * 128)
    with pytest.raises(InvalidRequestError, match="max_generated_image_size"):
        drawing(spec, request())
    assert drawing(spec, request(images=[picture(0, 300, 1200)])).images[0].shape == (64, 256, 3)


def test_an_editor_without_a_size_is_given_its_image_at_that_size(specs):
    got = drawing(specs("edit"), request(images=[picture()], height=64, width=80))
    assert got.images[0].shape == (64, 80, 3) and "height" not in got.arguments


@pytest.fixture
def as_class(folders, tmp_path):
    """Gives the spec of a small pipeline's parts under another class."""

    def spec(kind, name):
        index = shutil.copytree(folders(kind), tmp_path / name) / "model_index.json"
        index.write_text(json.dumps(json.loads(index.read_text()) | {"_class_name": name}))
        return EngineSpec.fetch(str(index.parent), Deployment())

    return spec


def test_a_phones_photo_is_animated_in_its_shape_at_the_models_area(as_class):
    got = drawing(as_class("wan", "WanImageToVideoPipeline"), request(images=[picture(0, 4032, 3024)]))
    assert (got.arguments["height"], got.arguments["width"], got.asked) == (736, 544, {})


def test_a_model_that_changes_a_video_needs_one_and_keeps_the_shape(as_class):
    spec, clip = as_class("wan", "WanVideoToVideoPipeline"), Video(np.stack([picture(0, 64, 48)]))
    got = drawing(spec, replace(request(), videos=[clip]))
    assert (got.arguments["height"], got.arguments["width"]) == (736, 544)
    with pytest.raises(InvalidRequestError, match="changes a video"):
        drawing(spec, request())


def test_a_model_that_only_repaints_needs_a_mask_and_keeps_the_shape(as_class):
    spec, wide = as_class("unet", "StableDiffusionInpaintPipeline"), picture(0, 100, 400)
    got = drawing(spec, request(images=[wide], mask_image=RgbImage(wide)))
    assert (got.arguments["height"], got.arguments["width"]) == (32, 128)
    with pytest.raises(InvalidRequestError, match="Give a mask"):
        drawing(spec, request(images=[wide]))


@pytest.mark.parametrize("kind", ["klein", "edit"])
@pytest.mark.parametrize("side", [{"width": 300}, {"height": 200}])
def test_with_one_side_an_edit_keeps_its_shape(specs, kind, side):
    got = drawing(specs(kind), request(images=[picture(0, 64, 96)], **side))
    assert got.asked == {"height": 200, "width": 300}


def test_only_small_plain_images_share_a_batch(specs):
    small = {"height": 512, "width": 512}
    cases = [small, {}, small | {"num_outputs_per_prompt": 2}, small | {"images": [picture()]}]
    assert [drawing(specs("klein"), request(**case)).batch_size for case in cases] == [4, 1, 1, 1]
