import random

import numpy as np

from omni_core.cache import ENTRY_BYTES, ByteCache
from omni_core.request import Clip, Video


def test_it_keeps_the_most_recently_used_that_fit():
    draw, limit = random.Random(0), 20_000
    cache, kept = ByteCache(limit), {}
    for _ in range(2000):
        key = draw.randrange(30)
        size = key * 700
        assert (cache.get(key) is not None) == (key in kept)
        cache.put(key, np.zeros(size, np.uint8))
        kept.pop(key, None)
        if size + ENTRY_BYTES <= limit:
            kept[key] = size + ENTRY_BYTES
        while sum(kept.values()) > limit:
            del kept[next(iter(kept))]
        assert cache.held == sum(kept.values())


def test_arrays_count_however_deep_in_structs_they_lie():
    cache = ByteCache(1 << 20)
    cache.put("film", Video(np.zeros((2, 4, 4, 3), np.uint8), sound=Clip(np.zeros(100, np.float32), 8000)))
    assert cache.held == ENTRY_BYTES + 96 + 400
