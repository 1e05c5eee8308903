"""Cards and installations that this machine lacks: PyTorch and Triton are told what to report."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from omni_core import ConfigError, StageOptions
from omni_core.device import accelerator
from omni_core.device.allocator import Memory
from omni_core.device.device import Device
from omni_core.orchestrator.plan.estimate import _MetaDevice

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


@pytest.fixture
def card(monkeypatch):
    def have(capability, built_for=CUDA_13, driver=True, hip=None, triton_error=None):
        def target():
            if triton_error:
                raise triton_error

        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: driver)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Card")
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built_for)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.version, "cuda", None if hip else "13.0")
        monkeypatch.setattr(torch, "Stream", lambda _, priority: None)
        runtime = SimpleNamespace(driver=SimpleNamespace(active=SimpleNamespace(get_current_target=target)))
        monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(runtime=runtime))
        return overrides

    overrides = SimpleNamespace(triton=SimpleNamespace(enabled=True))
    monkeypatch.setattr(torch.backends, "python_native", overrides, raising=False)
    monkeypatch.setattr(torch.backends.cuda, "enable_cudnn_sdp", lambda _: None)
    for cached in (accelerator.runs_triton, accelerator._warn_once):
        cached.cache_clear()
    yield have
    accelerator.runs_triton.cache_clear()


def device(name="auto", **options):
    return Device("talker", accelerator.resolve(name), StageOptions(**options))


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [((7, 5), torch.float16), *[(newer, torch.bfloat16) for newer in ((8, 0), (8, 9), (9, 0), (12, 1))]],
)
def test_the_default_dtype_follows_the_card(card, caplog, capability, dtype):
    card(capability)
    chosen = device()
    assert (str(chosen.torch), chosen.dtype, chosen.uses_graphs) == ("cuda:0", dtype, True)
    assert _MetaDevice("talker", StageOptions(), on_gpu=True).dtype == dtype
    assert not caplog.messages


def test_bfloat16_is_refused_on_a_card_without_it(card):
    card((7, 5))
    with pytest.raises(ConfigError, match=r"no bfloat16.*Set dtype to 'auto'"):
        device(dtype="bfloat16")
    assert device("cpu", dtype="bfloat16").dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        (dict(capability=(7, 0)), "has no code for the Card (sm_70), only for sm_75, sm_80"),
        (dict(capability=(6, 1)), "has no code for the Card (sm_61)"),
        (dict(capability=(12, 0), built_for=["sm_80", "sm_90a"]), "has no code for the Card (sm_120)"),
        (dict(capability=(9, 0), driver=False), "driver, which must support CUDA 13.0. Update the driver"),
    ],
)
def test_an_unusable_card_gives_the_cpu_and_one_line_or_an_error_if_named(card, caplog, machine, reason):
    card(**machine)
    assert [str(device().torch) for _ in range(3)] == ["cpu"] * 3
    [line] = caplog.messages
    assert line.startswith("Running on the CPU: ") and reason in line and "\n" not in line
    with pytest.raises(ConfigError, match="Stage 'talker' cannot run on cuda:0") as refusal:
        device("cuda")
    assert reason in str(refusal.value)


def test_ptx_serves_a_later_card(card):
    card((13, 0), [*CUDA_13, "compute_120"])
    assert device().is_gpu


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        (dict(triton_error=RuntimeError("Failed to find C compiler.")), "apt install gcc python3-dev"),
        (dict(triton_error=subprocess.CalledProcessError(1, ["gcc"])), "the compiler failed"),
        (dict(capability=(7, 0), built_for=["sm_70"]), "too old for Triton"),
        ({}, "Triton is not installed"),
    ],
)
def test_a_card_without_triton_runs_plain_pytorch_and_says_so_once(
    card, caplog, monkeypatch, machine, reason
):
    overrides = card(**{"capability": (9, 0), **machine})
    if not machine:
        monkeypatch.setitem(sys.modules, "triton", None)
    for chosen in (device(), device("cuda")):
        assert chosen.is_gpu and not chosen.is_ported and not chosen.uses_graphs
    [line] = caplog.messages
    assert "plain PyTorch" in line and reason in line
    assert not overrides.triton.enabled


def test_windows_gets_one_message():
    code = "import sys; sys.platform = 'win32'; import omni_core"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert error.endswith("ImportError: Omni needs Linux or macOS. On Windows, install it inside WSL 2.\n")


def test_rocm_runs_plain_pytorch(card, caplog):
    card((9, 4), ["gfx942"], hip="7.0")
    chosen = device()
    assert (chosen.is_gpu, chosen.is_ported, chosen.dtype) == (True, False, torch.bfloat16)
    assert accelerator.description("cuda:0") == "cuda:0 (Card, ROCm 7.0)" and not caplog.messages
    memory = Memory("talker", chosen.torch)
    memory.sleep_mode = True
    with pytest.raises(ConfigError, match="without enable_sleep_mode"):
        memory.empty("weights", [1], torch.float32)
