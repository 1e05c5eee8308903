"""Devices' names on machines that this one is not: `torch.accelerator` is told what to report."""

import re
from pathlib import Path

import psutil
import pytest
import torch

from omni_core import ConfigError
from omni_core.device import accelerator
from omni_core.device.allocator import Memory


@pytest.fixture
def machine(monkeypatch):
    def have(kind, count, usable=True):
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: kind and torch.device(kind))
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: count)
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: usable and count > 0)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))

    return have


@pytest.mark.parametrize(
    ("kind", "count", "name", "device"),
    [
        (None, 0, "auto", "cpu"),
        ("cuda", 0, "auto", "cpu"),
        ("cuda", 2, "auto", "cuda:0"),
        ("cuda", 2, "cpu", "cpu"),
        ("cuda", 2, "cuda", "cuda:0"),
        ("cuda", 2, "gpu:1", "cuda:1"),
        ("xpu", 2, "auto", "xpu:0"),
        ("xpu", 2, "gpu:1", "xpu:1"),
        ("mps", 1, "auto", "cpu"),
        ("mps", 1, "mps", "mps:0"),
        ("mps", 1, "gpu", "mps:0"),
    ],
)
def test_a_name_resolves(machine, kind, count, name, device):
    machine(kind, count)
    assert accelerator.resolve(name) == device


@pytest.mark.parametrize(
    ("kind", "count", "name", "message"),
    [
        ("cuda", 0, "gpu", "no device cuda:0: PyTorch sees 0 GPUs"),
        ("cuda", 2, "cuda:2", "no device cuda:2: PyTorch sees 2 GPUs"),
        ("xpu", 2, "cuda", "no device cuda:0: PyTorch sees 2 GPUs of kind xpu"),
    ],
)
def test_a_missing_device_is_named(machine, kind, count, name, message):
    machine(kind, count)
    with pytest.raises(ConfigError, match=message):
        accelerator.resolve(name)


def test_a_gpu_under_an_old_driver_is_not_chosen(machine):
    machine("cuda", 1, usable=False)
    assert accelerator.resolve("auto") == "cpu"


def test_each_device_of_a_machine_has_a_memory_of_its_own():
    places = [("cpu", "a"), ("cpu", "b"), ("xpu:0", "a"), ("xpu:1", "a"), ("xpu:0", "b")]
    assert len({accelerator.memory_name(torch.device(name), machine) for name, machine in places}) == 5


@pytest.mark.parametrize(("limit", "share"), [(None, 1), ("max\n", 1), ("{half}\n", 0.5), ("{twice}\n", 1)])
def test_a_containers_limit_bounds_the_hosts_memory(tmp_path, monkeypatch, limit, share):
    total = psutil.virtual_memory().total
    monkeypatch.setattr(accelerator, "CONTAINER_LIMITS", [tmp_path / "other", tmp_path / "limit"])
    if limit:
        (tmp_path / "limit").write_text(limit.format(half=total // 2, twice=2 * total))
    assert accelerator.host_memory() == total * share


def test_sleep_mode_is_refused_where_memory_cannot_be_given_back():
    memory = Memory("talker", torch.device("mps:0"))
    memory.sleep_mode = True
    with pytest.raises(ConfigError, match="without enable_sleep_mode"):
        memory.empty("weights", [1], torch.float32)


def test_cuda_is_called_only_where_a_port_would_look():
    sources = Path(__file__).parents[3].glob("*/src/**/*.py")
    calls = re.compile(r"torch\.cuda\b|\.is_cuda\b|\.cuda\(")
    for_nccl = {"omni_connectors", "broadcast"}
    callers = {p.name for p in sources if for_nccl.isdisjoint(p.parts) and calls.search(p.read_text())}
    assert callers == {"accelerator.py", "pages_cuda.py"}
