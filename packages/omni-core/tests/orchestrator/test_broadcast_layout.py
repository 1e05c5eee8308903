"""Where tensors lie in a trainer's broadcasts. `nox -s vllm` compares this with vLLM's own sender."""

import pickle
import random

import pytest

from omni_core.orchestrator.broadcast.nccl import unique_id
from omni_core.orchestrator.broadcast.protocol import lay_out


@pytest.mark.parametrize(
    ("packing", "starts", "spans"),
    [
        ("single", [0, 20, 20, 24, 94], [(0, 20), (20, 24), (24, 94), (94, 96)]),
        ("whole", [0, 20, 20, 24, 94], [(0, 94), (94, 96)]),
        ("cut", [0, 32, 32, 48, 128], [(0, 20), (32, 64), (64, 96), (96, 118), (128, 130)]),
    ],
)
def test_each_packing(packing, starts, spans):
    assert lay_out([20, 0, 4, 70, 2], packing, 40) == (starts, spans)


@pytest.mark.parametrize("packing", ["single", "whole", "cut"])
def test_every_byte_is_in_one_broadcast_and_none_is_empty(packing):
    draw = random.Random(0)
    for _ in range(300):
        sizes = [draw.choice([0, 16, draw.randrange(100)]) for _ in range(draw.randrange(8))]
        starts, spans = lay_out(sizes, packing, draw.randrange(16, 120))
        needed = [at for start, size in zip(starts, sizes, strict=True) for at in range(start, start + size)]
        sent = [at for first, end in spans for at in range(first, end)]
        assert needed == sorted(set(needed)) and sent == sorted(set(sent)) and set(needed) <= set(sent)
        assert all(first in needed and end - 1 in needed and first < end for first, end in spans)


def test_the_trainers_pickle_is_never_loaded(tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w"), bytes(range(128))

    assert unique_id(pickle.dumps(Touches())) == bytes(range(128))
    assert not (tmp_path / "ran").exists()
    with pytest.raises(ValueError, match="no NCCL id"):
        unique_id(pickle.dumps("text"))
