import json
import random
import shutil

import psutil
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from omni_core import InvalidRequestError, StageOptions
from omni_core.device.device import Device
from omni_core.stage import StageContext
from omni_core.weights import Checkpoint, load_model
from omni_core.weights.manager import NativeWeightManager

BOTH, OWN, NAMES = ["weights", "kv_cache"], ["stage"], ["net.a", "net.b", "net.c"]


@pytest.fixture(autouse=True)
def _as_in_a_worker():
    with torch.inference_mode():
        yield


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Parameter(torch.empty(3, 2))
        self.register_buffer("total", torch.empty(()), persistent=False)

    def stored(self):
        return dict(zip("abc", self.rows, strict=True))

    def derive(self):
        self.total.copy_(self.rows[:, 0].sum())


def filled(names, value):
    return {name: torch.full((2,), float(value)) for name in names}


def save(folder, tensors, file="model.safetensors"):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / file)
    return str(folder)


def load(folder, **options):
    options = StageOptions(**options)
    context = StageContext("stage", options, Device("stage", "cpu", options))
    return (
        load_model(Net, Checkpoint(folder, "net."), context),
        NativeWeightManager(context),
        context.device.memory,
    )


def cycle(weight_manager, level):
    weight_manager.sleep(level)
    weight_manager.wake(BOTH)
    return weight_manager.commit()


@pytest.mark.parametrize("seed", range(40))
def test_weights_are_the_last_finished_updates_or_are_called_lost(tmp_path, seed):
    draw, first = random.Random(seed), save(tmp_path / "0", filled(NAMES, 0))
    net, weight_manager, _ = load(first)
    expected, sent, lost = dict.fromkeys(NAMES, 0), set(), set()
    for step in range(1, 30):
        action, names = (
            draw.choice(["1", "2", "12", "21", "send", "break", "folder", "restart"]),
            draw.sample(NAMES, 2),
        )
        if action.isdigit():
            for level in action:
                weight_manager.sleep(int(level))
            weight_manager.wake(BOTH)
            lost |= sent if "2" in action else set()
        elif action == "folder":
            weight_manager.begin()
            weight_manager.write_folder(save(tmp_path / str(step), filled(NAMES, step)), OWN)
            expected, sent, lost = dict.fromkeys(NAMES, step), set(), set()
        elif action == "restart":
            provenance, (net, weight_manager, _) = weight_manager.provenance(), load(first)
            weight_manager.restore(provenance)
            lost |= sent
        else:
            weight_manager.begin()
            weight_manager.write(filled(names, step), OWN)
            if action == "send" and lost <= set(names):
                expected, sent, lost = expected | dict.fromkeys(names, step), sent | set(names), set()
            else:
                assert action == "break" or weight_manager.commit() == sorted(lost - set(names))
                weight_manager.begin()
                lost |= sent & set(names)
        assert weight_manager.commit() == sorted(lost)
        if not lost:
            assert net.rows[:, 0].tolist() == list(expected.values())
            assert net.total == sum(expected.values())


def test_a_level_2_sleep_in_an_open_update_loses_what_it_wrote(tmp_path):
    _, weight_manager, _ = load(save(tmp_path, filled(NAMES, 1)))
    weight_manager.begin()
    weight_manager.write(filled(["net.b"], 2), OWN)
    assert cycle(weight_manager, 2) == ["net.b"]


@pytest.mark.parametrize("fate", ["overwritten", "deleted"])
def test_a_folder_that_has_changed_supplies_nothing(tmp_path, fate):
    first, second = save(tmp_path / "first", filled(NAMES, 1)), save(tmp_path / "second", filled(NAMES, 2))
    net, weight_manager, _ = load(first)
    weight_manager.write_folder(second, OWN)
    weight_manager.commit()
    if fate == "deleted":
        shutil.rmtree(second)
    else:
        save(tmp_path / "second", filled([*NAMES, "other"], 3))
    assert cycle(weight_manager, 1) == [] and net.total == 6
    assert cycle(weight_manager, 2) == NAMES
    restarted = load(first)[1]
    restarted.restore(weight_manager.provenance())
    assert restarted.commit() == NAMES
    weight_manager.write_folder(first, OWN)
    assert weight_manager.commit() == [] and net.total == 3


def test_random_weights_come_back_the_same(tmp_path):
    net, weight_manager, _ = load(tmp_path, load_format="dummy")
    before = net.rows.clone()
    assert cycle(weight_manager, 2) == [] and torch.equal(net.rows, before)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.ones(3), r"net.b is \[3\], but the model's is \[2\]"),
        (torch.ones(1, 2, device="meta"), r"net.b is \[1, 2\]"),
        (torch.ones(2, dtype=torch.int64), "net.b is torch.int64"),
        (torch.ones(2, dtype=torch.complex64), "net.b is torch.complex64"),
        (torch.ones(2).to_sparse(), "net.b is torch.sparse_coo"),
        (torch.tensor([1, torch.nan]), "net.b holds values that are not finite"),
        (torch.tensor([-torch.inf, 1]), "net.b holds values that are not finite"),
        (torch.tensor([1, torch.nan]).to(torch.float8_e4m3fn), "net.b holds values that are not finite"),
        (torch.tensor([1, 1e6]), "not finite as torch.float16"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused(tmp_path, tensor, message):
    _, weight_manager, _ = load(save(tmp_path, filled(NAMES, 1)), dtype="float16")
    with pytest.raises(InvalidRequestError, match=message):
        weight_manager.check(filled(["net.a"], 2) | {"net.b": tensor}, OWN)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16, torch.float8_e5m2])
def test_any_float_type_is_taken_and_other_parts_names_are_known(tmp_path, dtype):
    net, weight_manager, _ = load(save(tmp_path, filled([*NAMES, "other.a"], 1)))
    tensors = {name: t.to(dtype) for name, t in filled(["net.a", "other.a", "other.b", "net.d"], 2).items()}
    assert (
        weight_manager.check(tensors, OWN)
        == weight_manager.check(tensors, ["another"])
        == {"net.a", "other.a"}
    )
    weight_manager.write(tensors, ["another"])
    assert weight_manager.commit() == [] and net.total == 3
    weight_manager.write(tensors, OWN)
    assert weight_manager.commit() == [] and net.total == 4


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (filled(NAMES[:2], 2), "missing, first net.c"),
        (filled([*NAMES, "net.d"], 2), "no tensor net.d"),
        (filled(NAMES, 2) | {"net.c": torch.ones(1)}, r"net.c is \[1\]"),
        (filled(NAMES, 2) | filled(["net.c"], torch.inf), "net.c holds values that are not finite"),
    ],
)
def test_a_folder_that_does_not_fit_is_refused(tmp_path, tensors, message):
    _, weight_manager, _ = load(save(tmp_path / "old", filled(NAMES, 1)))
    with pytest.raises(InvalidRequestError, match=message):
        weight_manager.check_folder(save(tmp_path / "new", tensors), OWN)


def test_a_folder_without_the_part_is_told_from_one_without_its_shard(tmp_path):
    _, weight_manager, _ = load(save(tmp_path / "old", filled(NAMES, 1)))
    folder = save(tmp_path / "new", filled(["other.a", "net.d"], 2), "model-1.safetensors")
    assert not weight_manager.check_folder(folder, OWN)
    index = {"weight_map": {"other.a": "model-1.safetensors", "net.a": "model-2.safetensors"}}
    (tmp_path / "new" / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InvalidRequestError, match=r"model-2\.safetensors"):
        weight_manager.check_folder(folder, OWN)


def test_sleeping_weights_take_nothing(tmp_path):
    _, weight_manager, _ = load(folder := save(tmp_path, filled([*NAMES, "other.a"], 1)))
    weight_manager.sleep(1)
    weight_manager.wake(["kv_cache"])
    assert weight_manager.check(filled(["other.a"], 2), OWN) == {"other.a"}
    for call, what in ((weight_manager.check, filled(NAMES, 2)), (weight_manager.check_folder, folder)):
        with pytest.raises(InvalidRequestError, match="asleep"):
            call(what, OWN)


@pytest.mark.parametrize("level", [1, 2])
def test_the_cache_goes_back_to_the_system_and_the_state_stays(tmp_path, level):
    _, weight_manager, memory = load(save(tmp_path, filled(NAMES, 1)))
    size, process = 64 << 20, psutil.Process()
    state, cache = (
        memory.zeros("state", (5,), torch.int64).add_(7),
        memory.empty("kv_cache", (4, size), torch.uint8),
    )
    cache[0] = 1
    awake = process.memory_info().rss
    assert size <= weight_manager.sleep(level) < 2 * size
    assert awake - process.memory_info().rss > 0.9 * size
    assert weight_manager.sleep(level) == 0
    weight_manager.wake(BOTH)
    assert process.memory_info().rss - awake < size  # What was never used is still not.
    assert cache[0].view(torch.bfloat16).isnan().all() and state.tolist() == [7] * 5


def test_a_stage_without_weights_has_nothing_to_keep(tmp_path):
    weight_manager = NativeWeightManager(
        StageContext("stage", StageOptions(), Device("stage", "cpu", StageOptions()))
    )
    assert weight_manager.sleep(2) == 0 and cycle(weight_manager, 1) == []
    assert weight_manager.check(filled(NAMES, 1), OWN) == set()
    assert not weight_manager.check_folder(save(tmp_path, filled(NAMES, 1)), OWN)
