"""NCCL needs GPUs. These stand in for it, and for the CUDA streams around it in vLLM's sending code."""

import subprocess
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock


def build(folder):
    """The path of a library for `VLLM_NCCL_SO_PATH`."""
    library = Path(folder, "libhostnccl.so")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_suffix(".c")], check=True)
    return str(library)


def without_streams(monkeypatch):
    """Make the calls that order work on a GPU do nothing."""
    import torch

    def stream(*arguments, **keywords):
        return Mock(cuda_stream=0)

    monkeypatch.setattr(torch.cuda, "Stream", stream)
    monkeypatch.setattr(torch.cuda, "current_stream", stream)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch, "Event", stream)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *arguments: None)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "device_index", nullcontext)
