"""FLUX.2-klein 4B through HTTP, against direct calls of the same pipeline with the same random weights."""

import base64
import io
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import httpx
import numpy as np
import PIL.Image
import torch

from benchmarks.harness import Rows, Server
from benchmarks.setting import KLEIN, Run
from omni_models.diffusion.index import Index
from omni_models.diffusion.weights import dummy_values

CLIENTS, STEPS = 8, 4


def _prompt(number: int) -> str:
    return f"A lighthouse on a cliff at dusk, with {number} gulls above the waves, as an oil painting"


def _pipeline(folder: str, device: str) -> Any:
    """The library's own classes, untouched, with the values that the server draws."""
    index, parts = Index.read(folder), {}
    torch.set_default_dtype(torch.bfloat16 if device == "cuda" else torch.float32)
    for name, kind in index.parts.items():
        if name not in index.networks:
            parts[name] = kind.from_pretrained(Path(folder, name))
            continue
        with torch.device(device):
            path, is_text = Path(folder, name), hasattr(kind, "config_class")
            network = (
                kind(kind.config_class.from_pretrained(path))
                if is_text
                else kind.from_config(kind.load_config(path))
            )
        # Last to first, so that a tied tensor has the values of its first name.
        for key, tensor in reversed(network.state_dict(prefix=f"{name}.").items()):
            tensor.copy_(dummy_values(key, tensor))
        parts[name] = network.eval()
    torch.set_default_dtype(torch.float32)
    pipeline = diffusers.Flux2KleinPipeline(**parts, **index.settings)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _direct(pipeline: Any, side: int, seed: int, batch: int = 1) -> PIL.Image.Image:
    prompts, generator = (
        [_prompt(seed + n) for n in range(batch)],
        torch.Generator(pipeline.device).manual_seed(seed),
    )
    settings = {"height": side, "width": side, "num_inference_steps": STEPS, "guidance_scale": 1.0}
    return pipeline(prompt=prompts, generator=generator, **settings).images[0]


def _served(http: httpx.Client, side: int, seed: int) -> PIL.Image.Image:
    reply = http.post(
        "/v1/images/generations", json={"prompt": _prompt(seed), "size": f"{side}x{side}", "seed": seed}
    )
    if not reply.is_success:
        raise RuntimeError(f"HTTP {reply.status_code}: {reply.text:.300}")
    return PIL.Image.open(io.BytesIO(base64.b64decode(reply.json()["data"][0]["b64_json"])))


def _timed(call: Callable[[int], object], count: int) -> dict[str, float]:
    """Seconds of the first call, and the median of `count` more."""
    seconds = []
    for seed in range(1 + count):
        began = time.perf_counter()
        call(seed)
        seconds.append(time.perf_counter() - began)
    return {"first": seconds[0], "median": statistics.median(seconds[1:])}


def _psnr(one: PIL.Image.Image, other: PIL.Image.Image) -> float:
    """Decibels, and 100 for equal images."""
    error = np.mean((np.asarray(one, float) - np.asarray(other)) ** 2) / 255**2
    return float(-10 * np.log10(max(error, 1e-10)))


def against_direct_calls(run: Run, server: Server) -> Rows:
    (large, small), count = (64, 32) if run.quick else (1024, 512), run.sizes.few
    pipeline = _pipeline(run.folder(KLEIN), run.device)
    with server.http() as http, ThreadPoolExecutor(CLIENTS) as clients:
        alone = {}
        for name, side in (("large", large), ("small", small)):
            ours, alone[name] = (
                _timed(partial(*way, side), count) for way in ((_served, http), (_direct, pipeline))
            )
            yield name, {"omni": ours, "direct": alone[name], "ratio": alone[name]["median"] / ours["median"]}
        rates = []
        for requests in (CLIENTS, CLIENTS * run.sizes.rounds):  # The first warms up.
            began = time.perf_counter()
            list(clients.map(partial(_served, http, small), range(requests)))
            rates.append(requests / (time.perf_counter() - began))
        yield (
            "clients",
            {"images_a_second": rates[1], "cold": rates[0], "ratio": rates[1] * alone["small"]["median"]},
        )
        batched = CLIENTS / _timed(partial(_direct, pipeline, small, batch=CLIENTS), 2)["median"]
        yield "direct batches", {"images_a_second": batched, "ratio": rates[1] / batched}
        yield "new size", _timed(partial(_served, http, small + 16 * (1 if run.quick else 16)), 2)
        fast, eager = _served(http, large, 0), _direct(pipeline, large, 0)
    yield "psnr", _psnr(fast, eager)
    torch.backends.cudnn.allow_tf32 = False
    exact = _direct(pipeline.to(torch.float32), large, 0)
    yield "psnr against float32", {"omni": _psnr(fast, exact), "direct": _psnr(eager, exact)}
