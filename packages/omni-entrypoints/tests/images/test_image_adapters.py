"""The ways to name an adapter for an image."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from omni_entrypoints import LoRARequest, Omni, stable_lora_int_id
from omni_entrypoints import OmniDiffusionSamplingParams as Params
from testing.harness.serving import attached, refusal, run

pytestmark = pytest.mark.forked_commands
ASKED = {"seed": 1, "height": 32, "width": 32, "num_inference_steps": 2}
LAYER = "transformer.layers.1.attention.to_v"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    down, up = torch.randn(2, 2, 32, generator=torch.Generator().manual_seed(0))
    file = tmp_path_factory.mktemp("adapter") / "style.safetensors"
    save_file({f"{LAYER}.lora_A.weight": down.clone(), f"{LAYER}.lora_B.weight": up.T.contiguous()}, file)
    return str(file)


@pytest.fixture(scope="module")
def omni(folder_of, path):
    with Omni(folder_of("z_image"), device="cpu", lora_path=path) as started:
        yield started


def drawn(omni, **more):
    [output] = omni.generate("a cat", Params(**ASKED, **more))
    assert output.error is None
    return np.asarray(output.images[0])


def test_python_applies_the_adapter_that_a_request_names(omni, path, direct):
    request = LoRARequest("style", stable_lora_int_id(path), path)
    plain, whole, half = (
        drawn(omni),
        drawn(omni, lora_request="style"),
        drawn(omni, lora_request=request, lora_scale=0.5),
    )
    assert np.abs(plain - direct("z_image", "a cat", guidance_scale=0, **ASKED)).max() <= 1
    assert len({image.tobytes() for image in (plain, whole, half)}) == 3
    assert np.array_equal(half, drawn(omni, extra_args={"lora_request": request, "lora_scale": 0.5}))
    assert np.array_equal(whole, omni.generate("a cat", Params(**ASKED), lora_request=request)[0].images[0])


def test_a_route_takes_only_adapters_that_are_loaded(omni, path):
    with attached(omni, "tiny") as http:

        def post(**fields):
            body = {"prompt": "a cat", "response_format": "file", **ASKED, **fields}
            return http.post("/v1/images/generations", json=body)

        for fields in (
            {"model": "style", "lora_scale": 0.5},
            {"lora": {"name": "style", "local_path": path, "scale": 0.5, "int_id": 7}},
            {"lora": '{"adapter": "style", "lora_scale": 0.5}'},
        ):
            image = Image.open(io.BytesIO(post(**fields).raise_for_status().content))
            assert np.array_equal(image, drawn(omni, lora_request="style", lora_scale=0.5))
        for lora in ({"name": "new", "path": path}, {"name": "style", "path": "other"}, {"path": path}):
            assert "adapters in /v1/models" in refusal(post(lora=lora))


def test_the_command_applies_its_one_adapter(omni, path, folder_of, tmp_path):
    flags = ["--model", folder_of("z_image"), "--size=32x32", "--steps=2", "--seed=1", "--lora-path", path]
    result = run("image", "a cat", "-o", tmp_path / "a.png", *flags, "--lora-scale=0.5")
    assert result.returncode == 0, result.stderr
    assert np.array_equal(Image.open(tmp_path / "a.png"), drawn(omni, lora_request="style", lora_scale=0.5))
