"""Qwen3-TTS with LoRA voices, against the preset voice of the same server."""

import gc
import json
import multiprocessing
import os
import statistics
from multiprocessing.synchronize import Event
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.frame import CHUNK, Speaking, kernels
from benchmarks.harness import REQUEST_SECONDS, Rows, Server, serve
from benchmarks.setting import TTS, Run
from benchmarks.speech import closed_loop
from omni_core.adapters import Adapter, AdapterUse
from omni_core.weights import stored_tensors
from omni_models.qwen3_tts import config as configs
from omni_models.qwen3_tts.talker import Talker

ADAPTERS, RANK = 8, 16
REPLACE_SECONDS = 0.3


def write_voices(model: str, root: Path, count: int) -> list[Path]:
    """Random adapters on every linear layer of the talker, its code predictor and its heads included."""
    with torch.device("meta"):
        talker = Talker(configs.read(model))
    shapes = {
        name.removesuffix(".weight"): view.shape
        for name, view in stored_tensors(talker, "base_model.model.talker.").items()
        if view.dim() == 2 and "embedding" not in name
    }
    folders = [root / f"voice-{number}" for number in range(count)]
    for folder in folders:
        tensors = {"target_speaker_embedding": 0.02 * torch.randn(talker.shape.hidden)}
        for name, (outputs, inputs) in shapes.items():
            tensors[f"{name}.lora_A.weight"] = torch.randn(RANK, inputs).mul_(inputs**-0.5).bfloat16()
            tensors[f"{name}.lora_B.weight"] = torch.randn(outputs, RANK).mul_(0.02).bfloat16()
        folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": 2 * RANK}))
    return folders


def _replace(server: Server, folder: Path, stop: Event) -> None:
    body = {"lora_name": folder.name, "lora_path": str(folder), "load_inplace": True}
    with server.http() as http:
        while not stop.wait(REPLACE_SECONDS):
            http.post("/v1/load_lora_adapter", json=body).raise_for_status()


def voices(run: Run) -> Rows:
    os.environ["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    folders, busy = write_voices(run.folder(TTS), run.scratch / "adapters", ADAPTERS + 4), run.sizes.busy
    names, modules = [one.name for one in folders], [f"{one.name}={one}" for one in folders]
    with serve(run, TTS, "--enable-lora", "--max-loras", ADAPTERS, "--lora-modules", *modules) as server:
        yield "ready_seconds", server.ready_seconds
        yield "preset", (preset := closed_loop(run, server, busy, requests=4 * busy))
        for name, own in (("adapters", names[:ADAPTERS]), ("in turns", names)):
            report = closed_loop(run, server, busy, requests=4 * busy, voice=own)
            yield name, report | {"percent_of_preset": 100 * report["throughput"] / preset["throughput"]}
        yield "1 client", closed_loop(run, server, 1, requests=run.sizes.few, voice=names[0])
        context = multiprocessing.get_context("fork")
        trainer = context.Process(target=_replace, args=(server, folders[0], stop := context.Event()))
        trainer.start()
        report = closed_loop(run, server, busy, requests=4 * busy, voice=names[: ADAPTERS - 1])
        stop.set()
        trainer.join(REQUEST_SECONDS)
        if trainer.exitcode:
            raise RuntimeError("An adapter could not be replaced")
        yield "replacing", report | {"percent_of_preset": 100 * report["throughput"] / preset["throughput"]}


@torch.inference_mode()
def profile(run: Run) -> Rows:
    """One frame of each request, in the stages called directly: without adapters, and with eight."""
    speaking, uses = Speaking(run, False, enable_lora=True, max_loras=ADAPTERS), []
    for key, folder in enumerate(write_voices(run.folder(TTS), run.scratch / "adapters", ADAPTERS)):
        files = {file.name: file.read_bytes() for file in folder.iterdir()}
        speaking.talker.adapter_manager.load(Adapter(key, files))
        uses.append(AdapterUse(key, 1.0, bytes([key]), ("talker",)))
    gc.freeze()  # As a worker does.
    loads = [(batch, own) for batch in (1, run.sizes.busy) for own in ([], uses)]
    for batch, own in loads:
        with speaking.holding(batch, own):
            host = statistics.median(speaking.speak() for _ in range(3))
        yield f"host at batch {batch}, {len(own)} adapters", 1000 * host / CHUNK
    for batch, own in loads:  # Last: once the profiler has run, launches stay slower.
        with speaking.holding(batch, own):
            yield f"kernels at batch {batch}, {len(own)} adapters", kernels(speaking)
