from functools import cache

import pytest

from testing.checkpoints import tiny_diffusion


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return cache(lambda kind, seed=0: tiny_diffusion.write(tmp_path_factory.mktemp(kind), kind, seed))
