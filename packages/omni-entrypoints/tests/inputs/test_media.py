import asyncio
import io
import struct
import threading
import zlib
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image

from omni_core import Deployment, InvalidRequestError, SamplingParams
from omni_entrypoints.api.prompts import to_request
from omni_entrypoints.inputs.media import image, loader
from omni_entrypoints.inputs.media.loader import Loader
from testing.harness.serving import data_url, tones, wav_bytes
from testing.media.media_files import image_bytes, noise, video_bytes

PIXELS = noise(20, 30)
PNG = image_bytes(PIXELS)


def request(prompt, media=None):
    return asyncio.run(to_request(prompt, [SamplingParams()], media or Loader(Deployment())))


def load(kind, source, media=None, **prompt):
    loaded = request({"multi_modal_data": {kind: source}, **prompt}, media)
    [item] = [*loaded.audio, *loaded.images, *loaded.videos]
    return item


def levels(video):
    """Which frames of the file these are."""
    return [round(frame.mean() / 4) for frame in video.frames]


def png_claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


def test_a_clip_in_memory_is_the_same_however_it_comes():
    samples = np.linspace(-1, 1, 800, dtype=np.float32)
    floats, pair = samples.tolist(), [samples, 16000]
    for source in (samples, floats, [floats], list(samples), tuple(pair), pair, [pair], [floats, 16000]):
        clip = load("audio", source)
        assert (clip.samples.tolist(), clip.rate) == (floats, 16000)
    assert len(request({"multi_modal_data": {"audio": [floats, samples]}}).audio) == 2
    with pytest.raises(InvalidRequestError, match="Put the array first"):
        load("audio", (16000, samples))  # As Gradio and SciPy give it.


def test_an_image_is_the_same_however_it_comes(tmp_path):
    path = tmp_path / "no suffix"
    path.write_bytes(PNG)
    objects = [PIXELS, Image.fromarray(PIXELS), torch.from_numpy(PIXELS).permute(2, 0, 1).float()]
    files = [image_bytes(PIXELS, format, lossless=True) for format in ("WEBP", "BMP", "TIFF")]
    for source in [*objects, *files, path, str(path), path.as_uri(), data_url(PNG, "audio/mpeg")]:
        np.testing.assert_array_equal(load("image", source).pixels, PIXELS)


def test_an_image_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    np.testing.assert_array_equal(load("image", image_bytes(PIXELS, exif=exif)).pixels, np.rot90(PIXELS, -1))
    assert load("image", image_bytes(PIXELS, "JPEG", exif=exif)).pixels.shape == (30, 20, 3)


def test_transparency_is_white_and_other_modes_keep_their_colour():
    palette = Image.new("P", (1, 1), 1)
    palette.putpalette([0, 0, 0, 10, 20, 30])
    cases = [
        (image_bytes(Image.new("RGBA", (1, 1), (0, 0, 0, 0))), [255, 255, 255]),
        (image_bytes(Image.new("LA", (1, 1), (0, 51))), [204, 204, 204]),
        (image_bytes(palette), [10, 20, 30]),
        (image_bytes(palette, transparency=1), [255, 255, 255]),
        (image_bytes(Image.new("I;16", (1, 1), 0x4000)), [64, 64, 64]),
        (image_bytes(Image.new("CMYK", (1, 1), (255, 0, 0, 0)), "TIFF"), [0, 255, 255]),
    ]
    assert [load("image", file).pixels[0, 0].tolist() for file, _ in cases] == [rgb for _, rgb in cases]


@pytest.mark.parametrize(
    ("count", "fps", "options", "expected"),
    [
        (60, 30, {}, [0, 15, 30, 45]),
        (25, 10, {"format": "webm", "codec": "libvpx-vp9"}, [0, 5, 10, 15, 20]),
        (20, 10, {"format": "mpegts"}, [0, 5, 10, 15]),
        (2, 1, {}, [0, 0, 1, 1]),
        (2, 30, {}, [0, 1]),
        (1, 30, {}, [0, 0]),
    ],
)
def test_a_video_is_sampled_twice_a_second(count, fps, options, expected):
    video = load("video", video_bytes(count, fps, **options))
    assert (levels(video), video.frames.shape[1:], video.fps, video.sound) == (expected, (32, 32, 3), 2, None)


def test_fps_sets_the_rate_at_which_a_file_is_sampled():
    media, file = Loader(Deployment(mm_processor_kwargs={"fps": 1})), video_bytes(20, 10)
    assert levels(load("video", file, media)) == [0, 10]
    assert levels(load("video", file, media, mm_processor_kwargs={"fps": 2.5})) == [0, 4, 8, 12, 16]
    with pytest.raises(InvalidRequestError, match="over the limit of 240 frames"):
        load("video", file, media, mm_processor_kwargs={"fps": 500})


def test_a_video_keeps_its_sound_and_large_frames_shrink():
    video = load("video", video_bytes(2, 2, height=1080, width=1920, sound=True))
    assert video.frames.shape == (2, 720, 1280, 3)
    assert video.sound.seconds == pytest.approx(1, abs=0.15) and video.sound.samples.std() > 0.1


def test_a_phones_video_is_turned_upright():
    assert load("video", video_bytes(2, 2, height=32, width=64, turn=-90)).frames.shape == (2, 64, 32, 3)


def test_frames_in_memory_are_all_kept():
    frames = np.stack([noise(seed=seed) for seed in range(3)])
    tensor = torch.from_numpy(frames).permute(0, 3, 1, 2).float()
    for source in (frames, [frames], tensor, [Image.fromarray(frame) for frame in frames]):
        np.testing.assert_array_equal(load("video", source).frames, frames)
    assert load("video", (frames, {"fps": 5})).fps == 5


@pytest.mark.parametrize(
    ("kind", "make", "cause"),
    [
        *((kind, bytes, "is empty") for kind in ("image", "video", "audio")),
        ("image", lambda: b"words", "not an image"),
        ("image", lambda: PNG[:200], "damaged"),
        ("image", lambda: png_claiming(9000, 9000), "9000x9000 pixels"),
        ("image", lambda: png_claiming(90_000, 90_000), "limit of 64,000,000"),
        ("image", lambda: PIXELS / 255, "0 to 255"),
        ("image", lambda: np.zeros((0, 4, 3), np.uint8), "4x0"),
        ("image", object, r"not \[height"),
        ("video", lambda: b"words", "not a readable video"),
        ("video", lambda: video_bytes(30, 10)[:900], "not a readable video"),
        ("video", lambda: wav_bytes(tones(1, 8000), 8000), "no video track"),
        ("video", lambda: video_bytes(3, Fraction(1, 400)), "limit of 600 s"),
        ("video", lambda: video_bytes(1, 1, height=2400, width=4096, codec="mpeg4"), "4096x2400"),
        ("video", lambda: np.zeros((0, 4, 4, 3), np.uint8), "no frames"),
        ("video", lambda: [noise(), noise(8, 8)], "differ in size"),
        ("audio", lambda: PNG, "no audio track"),
    ],
)
def test_bad_media_are_refused_by_name(kind, make, cause):
    with pytest.raises(InvalidRequestError, match=rf"Cannot use multi_modal_data\.{kind}\[0\]: .*{cause}"):
        load(kind, [make()])


def test_a_video_whose_header_lies_is_refused_while_it_is_decoded():
    small, large = (
        video_bytes(n, 1, height=h, width=w, format="h264") for n, h, w in [(60, 32, 32), (1, 2400, 4096)]
    )
    with pytest.raises(InvalidRequestError, match="4096x2400"):
        load("video", small + large)
    long = video_bytes(61, Fraction(1, 11), format="matroska")
    short = long.replace(struct.pack(">d", 671_000), struct.pack(">d", 1000))
    with av.open(io.BytesIO(short)) as container:
        assert container.duration == av.time_base
    with pytest.raises(InvalidRequestError, match="limit of 600 s"):
        load("video", short)


def test_too_many_items_are_refused_before_any_is_read():
    with pytest.raises(InvalidRequestError, match=r"image\[2\] is image number 3, and the limit is 2"):
        load("image", [b"bad"] * 3, Loader(Deployment(limit_mm_per_prompt={"image": 2})))


def test_a_requests_decoded_bytes_are_bounded(monkeypatch):
    monkeypatch.setattr(loader, "MAX_DECODED_BYTES", 2 * PIXELS.nbytes)
    with pytest.raises(InvalidRequestError, match=r"With multi_modal_data.image\[2\]"):
        load("image", [PNG] * 3)


def test_files_are_decoded_off_the_loop_and_kept_by_content_within_the_bound(monkeypatch):
    threads = []
    monkeypatch.setitem(
        loader._FROM_FILE,
        "image",
        lambda file, **_: threads.append(threading.get_ident()) or image.decode(file),
    )
    media = Loader(Deployment(mm_processor_cache_gb=9000 / 2**30))  # Room for two.
    a, b, c = (image_bytes(noise(seed=seed)) for seed in range(3))
    decodes = []
    for source in (a, data_url(a), b, a, c, a, b):
        load("image", source, media)
        decodes.append(len(threads))
    assert decodes == [1, 1, 2, 2, 3, 3, 4] and threading.get_ident() not in threads


def test_media_keep_the_order_of_their_parts():
    first, second = noise(seed=1), noise(seed=2)
    parts = [{"type": "text", "text": "A"}, {"type": "image_url", "image_url": data_url(image_bytes(first))}]
    turns = [{"role": "user", "content": parts}, {"role": "user", "content": "B"}]
    made = request({"messages": turns, "multi_modal_data": {"image": second}})
    assert [[part.text or part.type for part in m.content] for m in made.messages] == [
        ["A", "image"],
        ["image", "B"],
    ]
    np.testing.assert_array_equal([picture.pixels for picture in made.images], [first, second])
