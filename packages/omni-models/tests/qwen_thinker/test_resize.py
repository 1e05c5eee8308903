"""An image that is resized in strips has the pixels that Pillow gives it whole."""

import numpy as np
from PIL import Image

from omni_models.qwen_thinker import resize


def test_strips_change_no_pixel(monkeypatch):
    monkeypatch.setattr(resize, "STRIP_PIXELS", 50)
    monkeypatch.setattr(resize, "THREADS", 5)
    rng, sides = np.random.default_rng(0), [2, 3, 28, 32, 64, 97, 250, 390]
    for _ in range(400):
        (height, width), size = rng.choice(sides, (2, 2)).tolist()
        image = rng.integers(0, 256, (height, width, 3), np.uint8)
        expected = Image.fromarray(image).resize(size[::-1], Image.Resampling.BICUBIC)
        [ours] = resize.resized([image], tuple(size), is_video=False)
        np.testing.assert_array_equal(ours, expected, err_msg=f"{height}x{width} to {size}")
