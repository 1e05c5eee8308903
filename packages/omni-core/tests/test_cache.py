import random

import numpy as np

from omni_core.cache import ENTRY_BYTES, ByteCache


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
