"""Arrays in messages."""

import numpy as np
import pytest

from omni_core.ipc.messages import LARGE_BYTES, decode, encode


@pytest.mark.parametrize("holder", [bytes, bytearray])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("rows", [0, 5, LARGE_BYTES])
def test_an_array_arrives_equal_aligned_and_writable(rows, dtype, holder):
    sent = np.arange(3 * rows).astype(dtype).reshape(3, rows).T
    arrived = decode(holder(encode(sent)), np.ndarray)
    np.testing.assert_array_equal(arrived, sent, strict=True)
    assert arrived.flags.writeable and arrived.flags.aligned


@pytest.mark.parametrize(("size", "is_view"), [(LARGE_BYTES, False), (LARGE_BYTES + 1, True)])
def test_only_large_pixels_stay_in_their_message(size, is_view):
    message = bytearray(encode(np.ones(size, np.uint8)))
    assert np.shares_memory(decode(memoryview(message), np.ndarray), message) == is_view
