"""The playground's images and video in Chromium, on small random pipelines."""

import base64
import io
from contextlib import contextmanager

import av
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from omni_entrypoints import Omni
from testing.checkpoints import tiny_diffusion
from testing.harness.browsing import MARKUP, button, download, send
from testing.harness.serving import attached, until
from testing.media.media_files import image_bytes, noise

SMALL = {"Width": 48, "Height": 32, "Steps": 3, "Seed": 7}
SLOW = {"Width": 512, "Height": 512, "Steps": 200}


@contextmanager
def serving(folder, kind):
    with Omni(tiny_diffusion.write(folder, kind), device="cpu") as omni, attached(omni, kind) as http:
        yield http


@pytest.fixture(scope="module")
def painter(browser, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("klein"), "klein") as http:
        yield http


def fill(page, settings):
    for label, value in settings.items():
        page.get_by_label(label, exact=True).fill(str(value))


def pixels(file):
    return np.array(Image.open(io.BytesIO(file)))


def test_an_image_is_made_and_edited_as_by_the_routes(visit, painter):
    page = visit(painter)
    expect(page.locator("#settings label:visible")).to_have_text([*SMALL, "Guidance"])
    fill(page, SMALL)
    send(page, MARKUP)
    expect(page.get_by_role("img", name=MARKUP)).to_have_js_property("naturalWidth", 48)
    expect(page.locator(".assistant > .note")).to_contain_text("seed 7")
    body = {"prompt": MARKUP, "size": "48x32", "num_inference_steps": 3, "seed": 7}
    [made] = painter.post("/v1/images/generations", json=body).json()["data"]
    name, file = download(page)
    assert name == "omni-7.png" and np.array_equal(pixels(file), pixels(base64.b64decode(made["b64_json"])))

    picture = {"name": "a.png", "mimeType": "image/png", "buffer": image_bytes(noise(64, 64))}
    page.locator("#files").set_input_files(picture | {"buffer": b"PNG"})
    send(page)
    expect(page.get_by_role("alert")).to_contain_text("Cannot use a.png")
    button(page, "Remove a.png").click()
    page.locator("#files").set_input_files(picture)
    send(page)
    expect(page.locator(".made")).to_have_count(2)
    [edited] = painter.post("/v1/images/edits", data=body, files={"image": picture["buffer"]}).json()["data"]
    assert np.array_equal(pixels(download(page)[1]), pixels(base64.b64decode(edited["b64_json"])))


def test_an_image_shows_its_steps_and_is_stopped(visit, painter):
    page = visit(painter)
    fill(page, SLOW)
    _, response = send(page, "A fox.")
    expect(page.get_by_role("progressbar")).to_have_attribute("max", "200")
    button(page, "Stop").click()
    expect(page.locator(".assistant")).to_have_text("Stopped")
    expect(page.locator("#figures")).to_contain_text("Stopped after")
    assert painter.get(f"/v1/omni/requests/{response.headers['x-request-id']}").json()["outcome"] == "abort"


def test_a_video_is_made_or_stopped_and_leaves_no_job(visit, tmp_path):
    with serving(tmp_path, "wan") as http:
        page = visit(http)
        fill(page, SMALL | {"Frames": 5})
        send(page, "A fox.")
        expect(page.locator("video")).to_have_js_property("videoWidth", 48)
        name, file = download(page)
        with av.open(io.BytesIO(file)) as video:
            assert (name, len(list(video.decode(video=0)))) == ("omni-7.mp4", 5)

        fill(page, SLOW)
        send(page)
        assert len(http.get("/v1/videos").json()["data"]) == 1
        button(page, "Stop").click()
        expect(page.get_by_role("status")).to_have_text("Stopped")
        until(lambda: not http.get("/v1/videos").json()["data"])
