import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from omni_core import ConfigError, StageOptions
from omni_core.device.device import Device
from omni_core.stage import StageContext
from omni_core.weights import Checkpoint, load_model


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.both = nn.Parameter(torch.empty(2, 3))
        self.register_buffer("total", torch.empty(3), persistent=False)

    def stored(self):
        return {"a": self.both[0], "b": self.both[1]}

    def derive(self):
        self.total.copy_(self.both.sum(0))


def load(folder, **options):
    options = StageOptions(**options)
    context = StageContext("stage", options, Device("stage", "cpu", options))
    return load_model(Fused, Checkpoint(folder, "net.", unused=("spare",)), context), context.device.memory


def test_shards_load_into_views_and_are_counted(tmp_path):
    save_file({"net.a": torch.ones(3), "other.a": torch.ones(9)}, tmp_path / "model-1-of-2.safetensors")
    save_file(
        {"net.b": torch.arange(3.0), "net.spare.x": torch.ones(1)}, tmp_path / "model-2-of-2.safetensors"
    )
    model, memory = load(tmp_path, dtype="bfloat16")
    assert model.both.tolist() == [[1, 1, 1], [0, 1, 2]] and model.total.tolist() == [1, 2, 3]
    assert memory.allocated == {"weights": 6 * 2 + 3 * 4}


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"a": 3}, "missing, first net.b"),
        ({"a": 3, "b": 1}, r"net.b is \[1\], not \[3\]"),
        ({"a": 3, "b": 3, "c": 3}, "no tensor net.c"),
    ],
)
def test_a_checkpoint_that_does_not_match_is_refused(tmp_path, sizes, message):
    save_file(
        {f"net.{name}": torch.ones(size) for name, size in sizes.items()}, tmp_path / "model.safetensors"
    )
    with pytest.raises(ConfigError, match=message):
        load(tmp_path)


def test_absent_or_cut_weights_are_told_apart(tmp_path):
    with pytest.raises(ConfigError, match="load_format='dummy'"):
        load(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"version https://git-lfs")
    with pytest.raises(ConfigError, match="damaged"):
        load(tmp_path)
    assert torch.equal(
        load(tmp_path, load_format="dummy")[0].both, load(tmp_path, load_format="dummy")[0].both
    )
