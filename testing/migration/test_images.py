"""The examples that make and edit images. An offline script must give the pixels of a direct call."""

import shlex
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import diffusers
import httpx
import numpy as np
import pytest
import torch
from gradio_client import Client, handle_file
from huggingface_hub import snapshot_download
from PIL import Image

import runs
from checkpoints import QWEN_EDIT, QWEN_EDIT_PLUS, QWEN_IMAGE, Z_IMAGE, Qwen2VLProcessor
from programs import Checkout, interpreter

SQUARE, EDITED = (1024, 1024), (1248, 832)
"""Qwen's editors make a million pixels in the shape of the picture, and the sample is 3 to 2."""


class Drawing(NamedTuple):
    example: str
    model: str
    arguments: str = ""
    """`{image}` is a sample file."""
    sizes: tuple = (SQUARE,)
    direct: dict | None = None
    """The arguments of a call of the pipeline that must give the same pixels, with `seed` for a generator."""
    quick: bool = False


def drawings(pattern, *settings, quick=False, **more):
    return [
        Drawing(name, *settings, quick=quick and "0.20" in name, **more) for name in runs.matching(pattern)
    ]


def each(listed):
    params = [
        pytest.param(one, id=runs.Run.__str__(one), marks=[pytest.mark.quick] * one.quick) for one in listed
    ]
    return pytest.mark.parametrize("run", params)


MAKE, EDIT = "*/text_to_image/text_to_image.py", "*/offline_inference/image_to_image/image_edit.py"
SMALL, CUP = "--height 32 --width 48 --num-inference-steps 3", "a cup of coffee on the table"
AS_SMALL = {"prompt": CUP, "seed": 142, "height": 32, "width": 48, "num_inference_steps": 3}
OFFLINE = [
    *drawings(MAKE, QWEN_IMAGE),
    *drawings(
        MAKE,
        QWEN_IMAGE,
        f"{SMALL} --negative-prompt blur --num-images-per-prompt 2 --vae-use-slicing",
        ((48, 32),) * 2,
        AS_SMALL | {"negative_prompt": "blur", "true_cfg_scale": 4, "num_images_per_prompt": 2},
        quick=True,
    ),
    *drawings(
        MAKE,
        Z_IMAGE,
        f"--model {Z_IMAGE} {SMALL} --guidance-scale 0",
        ((48, 32),),
        AS_SMALL | {"guidance_scale": 0},
    ),
    *drawings(
        EDIT,
        QWEN_EDIT,
        "--image {image} --prompt Red --num-inference-steps 2",
        (EDITED,),
        {"prompt": "Red", "seed": 0, "num_inference_steps": 2},
    ),
    *drawings(
        EDIT,
        QWEN_EDIT_PLUS,
        f"--model {QWEN_EDIT_PLUS} --image {{image}} {{image}} --prompt Join --num-inference-steps 2",
        (EDITED,),
    ),
]
MAKERS, EDITORS = (f"*/online_serving/{kind}_to_image" for kind in ("text", "image"))
CLIENTS = [
    *drawings(f"{MAKERS}/openai_chat_client.py", QWEN_IMAGE, "--steps 2 --negative blur"),
    *drawings(f"{MAKERS}/run_curl_text_to_image.sh", QWEN_IMAGE),
    *drawings(f"{EDITORS}/openai_chat_client.py", QWEN_EDIT, "-i {image} -p Red --steps 2"),
    *drawings(f"{EDITORS}/run_curl_image_edit.sh", QWEN_EDIT, "{image} Red", (EDITED,)),
]
LAUNCHERS = runs.matching("*_to_image/run_server.sh")
DEMOS = runs.matching("*_to_image/gradio_demo.py")


def made(run, checkout, media):
    example = checkout.copy(run.example)
    arguments = [word.format(image=media / "sample.jpg") for word in shlex.split(run.arguments)]
    status = checkout.run(interpreter(example), example, *arguments, cwd=example.parent, seconds=300)
    assert status == 0 and "Traceback" not in checkout.output, checkout.output
    images = [Image.open(path) for path in sorted(checkout.folder.rglob("*.png"))]
    assert tuple(image.size for image in images) == run.sizes
    assert all(np.std(image) for image in images)
    return images


@each(OFFLINE)
def test_an_offline_script(run, checkout, media, environment):
    images = made(run, checkout, media)
    if direct := dict(run.direct or {}):
        folder = snapshot_download(run.model, cache_dir=environment["HF_HUB_CACHE"])
        direct["generator"] = torch.Generator().manual_seed(direct.pop("seed"))
        parts = {}
        if "{image}" in run.arguments:
            parts["processor"] = Qwen2VLProcessor.from_pretrained(f"{folder}/processor")
            direct["image"] = Image.open(media / "sample.jpg").convert("RGB")
        expected = diffusers.DiffusionPipeline.from_pretrained(folder, **parts)(**direct).images
        assert np.abs(np.array(images, int) - np.array(expected)).max() <= 1


@each(CLIENTS)
def test_a_client(run, tmp_path, environment, port_of, media):
    made(run, Checkout(tmp_path, environment, port_of(run.model, run.example)), media)


@pytest.mark.parametrize("name", LAUNCHERS)
def test_a_server_launcher(name, checkout):
    url = f"http://127.0.0.1:{checkout.port}"
    with checkout.started("bash", checkout.copy(name)) as process:
        checkout.wait_for(process, f"{url}/health")
        [model] = httpx.get(f"{url}/v1/models").json()["data"]
    assert model["id"] == (QWEN_IMAGE if "text_to" in name else QWEN_EDIT)


@pytest.mark.parametrize("name", DEMOS)
def test_a_demo(name, tmp_path, environment, port_of, media):
    if "offline" in name:
        port, size, form = None, (1328, 1328), (CUP, 42, 4, "1:1 (1328x1328)", 2, "1")
    elif "text_to" in name:
        port, size, form = port_of(QWEN_IMAGE, name), (320, 256), (CUP, 256, 320, 10, 4, 42, "")
    else:
        picture = handle_file(media / "sample.jpg")
        port, size, form = port_of(QWEN_EDIT, name), EDITED, (picture, None, "Red", 10, 7.5, -1, "")
    checkout = Checkout(tmp_path, environment, port)
    url = f"http://127.0.0.1:{checkout.page_port}"
    with checkout.started("python", checkout.copy(name)) as process:
        checkout.wait_for(process, url)
        with closing(Client(url, download_files=tmp_path / "saved", analytics_enabled=False)) as page:
            *_, button = page.view_api(return_format="dict")["named_endpoints"]
            page.predict(*form, api_name=button)
    [saved] = (path for path in (tmp_path / "saved").rglob("*") if path.is_file())
    assert Image.open(saved).size == size


@pytest.mark.parametrize("name", [*runs.CACHE_LAUNCHERS, *runs.matching("*/custom_pipeline/*/run.sh")])
def test_an_example_is_told_what_is_missing(name, checkout, media):
    example = checkout.copy(name)
    for picture in ("qwen_bear.png", "cherry_blossom.jpg"):
        Image.open(media / "sample.jpg").save(example.parent / picture)
    assert checkout.run("bash", example, cwd=example.parent) != 0
    missing = "custom_pipeline_args" if Path(name).name == "run.sh" else "cache_backend"
    assert f"{missing} is refused" in checkout.output.splitlines()[-1], checkout.output
