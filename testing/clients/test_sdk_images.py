"""The openai SDK's calls for images and video, with only what its own documentation sends."""

import base64
import io
import json
import subprocess
from contextlib import contextmanager

import numpy as np
import openai
import pytest
from PIL import Image

from testing.harness import serving

pytestmark = pytest.mark.filterwarnings("ignore:The Sora API")
WRITE = "import sys; from testing.checkpoints.tiny_diffusion import write; write(*sys.argv[1:])"


@contextmanager
def client_of(folder, kind, **defaults):
    """The SDK can send neither a seed nor a count of steps, so the server has defaults."""
    subprocess.run([serving.OMNI[0], "-c", WRITE, folder / "model", kind], check=True, timeout=300)
    defaults = json.dumps({"0": {"seed": 1, "num_inference_steps": 2, **defaults}})
    with (
        serving.launched(
            folder, folder / "model", "--device=cpu", "--default-sampling-params", defaults
        ) as server,
        openai.OpenAI(base_url=f"{server.wait_ready().url}/v1", api_key="none", max_retries=0) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    with client_of(tmp_path_factory.mktemp("images"), "unet") as client:
        yield client.images


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    with client_of(tmp_path_factory.mktemp("videos"), "wan", height=32, width=48, fps=4) as client:
        yield client.videos


def opened(one):
    return Image.open(io.BytesIO(base64.b64decode(one.b64_json)))


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return "image.png", file.getvalue(), "image/png"


def test_images_are_generated(images):
    [plain] = images.generate(prompt="a cat").data
    [event] = images.generate(prompt="a cat", model="gpt-image-1", stream=True, partial_images=2)
    assert event.type == "image_generation.completed" and opened(event) == opened(plain)
    reply = images.generate(
        prompt="a cat", model="dall-e-2", n=2, size="256x256", quality="auto", output_format="webp", user="me"
    )
    assert [(opened(one).format, opened(one).size) for one in reply.data] == [("WEBP", (256, 256))] * 2
    with pytest.raises(openai.BadRequestError, match="b64_json"):
        images.generate(prompt="a cat", response_format="url")


def test_an_image_is_edited(images):
    pixels = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
    file, mask = png(pixels), png(np.dstack([pixels, np.tri(32, 48, dtype=np.uint8) * 255]))
    url = f"data:image/png;base64,{base64.b64encode(file[1]).decode()}"
    [edited] = map(opened, images.edit(prompt="a cat", image=file, model="gpt-image-1").data)
    assert edited.size == (48, 32)
    assert opened(images.edit(prompt="a cat", image=[file]).data[0]) == edited
    assert opened(images.edit(prompt="a cat", images=[{"image_url": url}]).data[0]) == edited
    assert [opened(event) for event in images.edit(prompt="a cat", image=file, stream=True)] == [edited]
    assert opened(images.edit(prompt="a cat", image=file, mask=mask).data[0]) != edited


def test_a_video_is_made_listed_downloaded_and_deleted(videos):
    first = videos.create(prompt="a dog", seconds="4")
    assert first.status in ("queued", "in_progress")
    video = videos.create_and_poll(
        prompt="a cat", model="sora-2", seconds="4", size="64x32", poll_interval_ms=50
    )
    assert (video.status, video.progress, video.size) == ("completed", 100, "64x32")
    assert videos.download_content(video.id, variant="video").read()[4:8] == b"ftyp"
    assert [one.id for one in videos.list(limit=1)] == [video.id, first.id]
    assert videos.delete(video.id).deleted
    with pytest.raises(openai.NotFoundError):
        videos.retrieve(video.id)
    with pytest.raises(openai.BadRequestError, match="takes none"):
        videos.create(prompt="a cat", input_reference=png(np.zeros((32, 48, 3), np.uint8)))
