"""Attention's own share of a long reply. Qwen2.5-Omni's talker takes four steps a frame, so it shows most."""

import json
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch

from benchmarks.chat import STEPS_A_FRAME
from benchmarks.direct import seconds_of
from benchmarks.flatness import growth
from benchmarks.harness import Rows
from benchmarks.setting import FRAME_SECONDS, QWEN2_5_OMNI, Run
from omni_core import StageOptions
from omni_core.device.budget import BLOCK_SIZE
from omni_core.device.device import Device
from omni_core.kernels.attention import rotate_and_attend
from omni_core.kernels.layout import Layout

KEYS = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim")


@torch.inference_mode()
def subtracted(run: Run) -> Rows:
    """A frame's attention is timed alone, at the middle of each window of the reply."""
    talker = json.loads(Path(run.folder(QWEN2_5_OMNI), "config.json").read_bytes())["talker_config"]
    layers, heads, kv_heads, size = map(talker.get, KEYS)
    reply, steps = run.figures["qwen2.5-omni-flatness"], STEPS_A_FRAME[QWEN2_5_OMNI]
    ends = [round(steps * seconds / FRAME_SECONDS) for seconds in (0, *reply["speech_seconds"])]
    device, times = Device("talker", run.device, StageOptions()), []
    with device.stream(), device.torch:
        table, frequencies = torch.arange(ends[-1] // BLOCK_SIZE + 1)[None], torch.rand(size // 2)
        # Each call has a cache of its own: in a real step, the weights have pushed the keys out of L2.
        caches = torch.randn(
            steps * layers, 2, table.numel() * BLOCK_SIZE, kv_heads, size, dtype=device.dtype
        )
        qkv = torch.randn(1, heads + 2 * kv_heads, size, dtype=device.dtype)

        def frame(layout: Layout) -> None:
            for cache in caches:
                rotate_and_attend(qkv, None, 0.0, frequencies, layout, cache)

        for first, last in pairwise(ends):
            tile = torch.tensor([[0, 1, middle := (first + last) // 2, 0]])
            at = torch.tensor([middle])
            replay = device.capture(partial(frame, Layout(at, at, tile, table, 1, single=True)))
            times.append(1000 * seconds_of(device, replay, run.sizes.rounds))
    yield "attention_ms", times
    yield "time_growth", growth([whole - own for whole, own in zip(reply["frame_ms"], times, strict=True)])
