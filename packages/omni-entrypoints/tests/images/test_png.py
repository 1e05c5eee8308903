"""Two decoders read back what is written."""

import asyncio
from io import BytesIO

import av
import numpy as np
import PIL.Image
import pytest

from omni_entrypoints.images.png import png_file


@pytest.mark.parametrize("shape", [(1, 1, 3), (17, 5, 1), (33, 47, 4), (512, 511, 1), (400, 701, 3)], ids=str)
def test_every_pixel_comes_back(shape):
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    pixels[: len(pixels) // 2] = pixels[0]
    file = asyncio.run(png_file(pixels))
    PIL.Image.open(BytesIO(file)).verify()
    assert np.array_equal(np.atleast_3d(PIL.Image.open(BytesIO(file))), pixels)
    with av.open(BytesIO(file)) as container:
        assert np.array_equal(np.atleast_3d(next(container.decode()).to_ndarray()), pixels)
    assert len(file) < 0.6 * pixels.nbytes + 1000
