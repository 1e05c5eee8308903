"""The routes that make and edit images."""

import base64
import io
import json
import zipfile

import diffusers
import numpy as np
import pytest
from PIL import Image, ImageOps

from omni_entrypoints import Omni, OmniDiffusionSamplingParams
from testing.harness.serving import attached, data_url, events, posted, refusal, until
from testing.media.media_files import image_bytes, noise

MAKE, EDIT, CHAT = "/v1/images/generations", "/v1/images/edits", "/v1/chat/completions"
STEPS = {"num_inference_steps": 3}
ASKED = {"prompt": "a cat", "seed": 1, **STEPS}
SMALL = {"height": 32, "width": 48}
PICTURE = Image.fromarray(noise(32, 48))
PNG = image_bytes(PICTURE)


@pytest.fixture(scope="module")
def http(painter):
    with attached(painter, "tiny") as client:
        yield client


def opened(text):
    return Image.open(io.BytesIO(base64.b64decode(text)))


def images(reply):
    assert reply.is_success, reply.text
    return [opened(one["b64_json"]) for one in reply.json()["data"]]


def assert_same(made, expected):
    assert np.shape(made) == np.shape(expected) and np.abs(np.array(made, int) - expected).max() <= 1


def test_images_are_those_of_a_direct_call_in_every_kind_of_reply(http, direct):
    body = ASKED | {
        "size": "48x32",
        "n": 2,
        "negative_prompt": "blur",
        "extra_params": {"guidance_rescale": 0.5},
    }
    more = {"num_images_per_prompt": 2, "negative_prompt": "blur", "guidance_rescale": 0.5}
    expected = direct("unet", **ASKED, **SMALL, **more)
    assert_same(images(reply := http.post(MAKE, json=body)), expected)
    assert reply.json().items() >= {"size": "48x32", "output_format": "png", "seed": 1}.items()
    archive = zipfile.ZipFile(io.BytesIO(http.post(MAKE, json=body | {"response_format": "file"}).content))
    assert_same([Image.open(archive.open(name)) for name in archive.namelist()], expected)
    for progress in (False, True):
        lines = http.post(MAKE, json=body | {"stream": True, "progress": progress}).text.splitlines()
        *steps, first, second = (json.loads(line[6:]) for line in lines if line.startswith("data: "))
        assert [(one["step"], one["steps"]) for one in steps] == [(1, 3), (2, 3), (3, 3)] * progress
        assert_same([opened(one["b64_json"]) for one in (first, second)], expected)


@pytest.mark.parametrize("format", ["jpeg", "webp"])
def test_a_lossy_format_has_the_quality_that_was_asked_for(http, format):
    body = ASKED | {"output_format": format, "response_format": "file"}
    low, high = (http.post(MAKE, json=body | {"output_compression": level}) for level in (0, 90))
    assert low.headers["content-type"] == f"image/{format}" and len(low.content) < len(high.content)
    assert Image.open(io.BytesIO(low.content)).format == format.upper()


def test_a_phones_photo_is_edited_upright_under_an_alpha_mask(http, direct):
    exif = Image.Exif()
    exif[0x0112] = 6
    photo = image_bytes(noise(48, 32), "JPEG", exif=exif)
    upright, repainted = (
        ImageOps.exif_transpose(Image.open(io.BytesIO(photo))),
        np.tri(32, 48, dtype="u1") * 255,
    )
    media = {"image": upright, "mask_image": Image.fromarray(repainted)}
    expected = direct("unet", **ASKED, **SMALL, **media, auto=diffusers.AutoPipelineForInpainting)
    masks = {"mask": np.dstack([noise(32, 48), 255 - repainted]), "mask_image": repainted}
    for name, mask in masks.items():
        assert_same(
            images(http.post(EDIT, data=ASKED, files={"image": photo, name: image_bytes(mask)})), expected
        )


def test_every_way_to_send_an_image_gives_the_same_edit(http, direct):
    expected, url = (
        direct("unet", **ASKED, image=PICTURE, auto=diffusers.AutoPipelineForImage2Image),
        data_url(PNG),
    )
    for how in (
        {"data": ASKED | {"size": "auto"}, "files": {"image": PNG}},
        {"data": ASKED | {"extra_params": '{"strength": 0.8}'}, "files": {"image[]": PNG}},
        {"data": ASKED | {"url": url}},
        {"json": ASKED | {"images": [{"image_url": url}]}},
    ):
        assert_same(images(http.post(EDIT, **how)), expected)
    content = [{"type": "text", "text": "a cat"}, {"type": "image_url", "image_url": {"url": url}}]
    reply = http.post(CHAT, json={"messages": [{"role": "user", "content": content}], "seed": 1, **STEPS})
    [part] = reply.json()["choices"][0]["message"]["content"]
    assert_same([opened(part["image_url"]["url"].removeprefix("data:image/png;base64,"))], expected)


def test_chat_draws_its_last_message(http, direct):
    turns = [{"role": role, "content": text} for role, text in (("user", "a dog"), ("user", "a cat"))]
    body = {"messages": turns, "extra_body": {"seed": 1, **STEPS, **SMALL}, "stream": True}
    [chunk] = events(http.post(CHAT, json=body))
    [part] = chunk["choices"][0]["delta"]["content"]
    assert_same([opened(part["image_url"]["url"].partition(",")[2])], direct("unet", **ASKED, **SMALL))
    assert "writes no text" in refusal(http.post(CHAT, json=body | {"modalities": ["text"]}))
    assert "seed is given twice" in refusal(http.post(CHAT, json=body | {"seed": 2}))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"size": "big"}, "WIDTHxHEIGHT"),
        ({"size": "4096x4096"}, "pixels"),
        ({"size": "32x32", "width": 64}, "width is given twice"),
        ({"n": 11}, "10 - at `n`"),
        ({"seed": 2**70}, "seed"),
        ({"num_inference_steps": 201}, "200"),
        ({"response_format": "url"}, "b64_json"),
        ({"output_format": "gif"}, "output_format"),
        ({"quality": "high"}, "num_inference_steps"),
        ({"background": "transparent"}, "background"),
        ({"progress": True}, "stream: true"),
        ({"extra_params": {"output_type": "latent"}}, "output_type"),
        ({"extra_params": {"return_dict": False}}, "return_dict"),
        ({"extra_params": "["}, "JSON object"),
        ({"extra_params": dict.fromkeys(map(str, range(65)), 1)}, "64"),
        ({"steps": 4}, "unknown field"),
        ({"prompt": None}, "prompt"),
    ],
)
def test_a_bad_field_is_refused_by_name(http, fields, cause):
    assert cause in refusal(http.post(MAKE, json=ASKED | fields))


def test_a_bad_edit_is_refused_by_name(http):
    assert http.post(EDIT, data=ASKED).status_code == 422
    for files, cause in (
        ([("image", b"words")], "Cannot use image"),
        ([("image", PNG)] * 2, "2 were given"),
        ([("image", PNG), ("mask", image_bytes(noise(48, 32)))], "mask is 32x48"),
        ([("image", PNG), ("mask", PNG), ("mask_image", PNG)], "both"),
    ):
        assert cause in refusal(http.post(EDIT, data=ASKED, files=files))
    assert "allowed-local-media-path" in refusal(http.post(EDIT, data=ASKED | {"url": f"file://{__file__}"}))


def test_a_client_that_leaves_aborts_its_request(http):
    def metric(name):
        lines = http.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm_omni:{name}"))

    with posted(http.base_url.port, MAKE, ASKED | {"num_inference_steps": 200, "size": "512x512"}):
        until(lambda: metric("stage_requests") == 1)
    until(lambda: metric('requests_success_total{finished_reason="abort"') == 1)
    until(lambda: metric("stage_requests") == 0)


def test_the_server_describes_the_model_and_its_requests(http):
    assert [(card["id"], card["max_model_len"]) for card in http.get("/v1/models").json()["data"]] == [
        ("tiny", None)
    ]
    reply = http.post(MAKE, json=ASKED | {"model": "dall-e-3"}).raise_for_status()
    assert http.get(f"/v1/omni/requests/{reply.headers['x-request-id']}").is_success
    assert 'stage_type="diffusion"' in http.get("/metrics").text
    document = http.get("/openapi.json").json()
    assert {MAKE, EDIT, "/v1/videos/{id}/content"} <= document["paths"].keys()
    assert {"get", "post"} == document["paths"]["/v1/videos"].keys()
    assert "mask" in document["components"]["schemas"]["EditBody"]["properties"]


def test_other_routes_say_what_the_model_makes(http):
    for reply in (
        http.post("/v1/audio/speech", json={"input": "Hello."}),
        http.post("/v1/audio/transcriptions", files={"file": b"sound"}),
        http.post("/v1/completions", json={"prompt": "Hello."}),
        http.post("/v1/responses", json={"input": "Hello."}),
        http.post("/v1/videos", data={"prompt": "a cat"}),
    ):
        assert "/v1/images/generations" in refusal(reply), reply.url


def test_a_speech_model_says_that_it_makes_no_images():
    with Omni("testing.toys.toy_recogniser:timed", device="cpu") as omni, attached(omni, "toy") as http:
        for path in (MAKE, EDIT, "/v1/videos"):
            assert "makes no images" in refusal(http.post(path, json=ASKED))
        assert "makes no images" in omni.generate("a cat", OmniDiffusionSamplingParams())[0].error
