"""Where a frame of Qwen3-TTS spends its time, with the stages called directly.

Each stage is loaded twice. The eager copy shows what its model is called with in a real step; each such
call is then captured in a graph of its own, and timed. The copy with graphs gives the host's time and the
kernels. On a CPU there are no graphs, and operators stand in for kernels.
"""

import gc
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.direct import Stages, add, finish, notices, seconds_of
from benchmarks.harness import Rows
from benchmarks.setting import TTS, Run
from omni_core.adapters import AdapterUse
from omni_core.device.device import Device
from omni_core.outputs import Finished
from omni_core.request import Speech
from omni_core.runners.vocoder.frames import Frames
from omni_core.stage import Sent
from omni_entrypoints.bench.texts import text

CONTEXT, CHUNK, KERNELS_SHOWN = 512, 16, 12


class _Watched:
    """Stands in for a method of a model, and notes its time and its last arguments."""

    def __init__(self, model: torch.nn.Module, name: str) -> None:
        self.method, self.seconds, self.arguments = getattr(model, name), 0.0, ()
        setattr(model, name, self)

    def __call__(self, *arguments: Any) -> Any:
        self.arguments, began = arguments, time.perf_counter()
        result = self.method(*arguments)
        self.seconds += time.perf_counter() - began
        return result


class Speaking:
    """A talker and a vocoder that can be held at a steady batch."""

    def __init__(self, run: Run, enforce_eager: bool, **options: Any) -> None:
        options |= {"load_format": "dummy", "enforce_eager": enforce_eager, "codec_chunk_frames": CHUNK}
        self._stages = Stages(run.folder(TTS), run.device, max(run.sizes.batches), CONTEXT, **options)
        (self.talker, self.device), (self.vocoder, _) = map(self._stages.start, ("talker", "code2wav"))
        self.step, self.sample = _Watched(self.talker.model, "step"), _Watched(self.talker.model, "sample")
        self.vocode = _Watched(self.vocoder.model, "forward")

    @contextmanager
    def holding(self, batch: int, adapters: Sequence[AdapterUse] = ()) -> Iterator[None]:
        endless = {"max_tokens": CONTEXT // 2, "min_tokens": CONTEXT // 2}
        texts = [Speech(text=text(batch, n), initial_codec_chunk_frames=CHUNK) for n in range(batch)]
        talks, sounds = zip(*(self._stages.plan(endless, speech=speech) for speech in texts), strict=True)
        jobs = add(self.talker, talks, adapters, has_downstream=True)
        self._sounds = add(self.vocoder, sounds, has_upstream=True)
        while not all(notices(job, Sent) for job in jobs):
            self._step(self.talker)
        self.speak()
        yield
        for job in [*jobs, *self._sounds]:
            if notices(job, Finished):
                raise RuntimeError(f"A request ended early, so the batch was not {batch}")
            self.talker.abort(job.id)
            self.vocoder.abort(job.id)

    def speak(self) -> float:
        """One chunk for each request. Gives the seconds that the runners took outside their models."""
        watched, model = (self.step, self.sample, self.vocode), self.vocoder.model
        seconds = sum(one.seconds for one in watched) + sum(self._step(self.talker) for _ in range(CHUNK))
        codes = np.random.default_rng(0).integers(model.codebook_size, size=(CHUNK, 1, model.codebooks))
        began = time.perf_counter()
        for frame in codes:
            for job in self._sounds:
                self.vocoder.feed(job.id, Frames(frame))
        seconds += time.perf_counter() - began
        while self.vocoder.deadline() is not None:
            seconds += self._step(self.vocoder)
        return seconds - sum(one.seconds for one in watched)

    def begin(self, number: int) -> tuple[float, float]:
        """A lone request: the seconds until its first frame is on the host, and then until its audio is."""
        talk, sound = self._stages.plan({}, speech=Speech(text=text(0, number)))
        marks = [time.perf_counter()]
        [job] = add(self.talker, [talk], has_downstream=True)
        add(self.vocoder, [sound], has_upstream=True)
        self._step(self.talker)
        marks.append(time.perf_counter())
        self.vocoder.feed(job.id, notices(job, Sent)[0].payload)
        self._step(self.vocoder)
        marks.append(time.perf_counter())
        self.talker.abort(job.id)
        self.vocoder.abort(job.id)
        return marks[1] - marks[0], marks[2] - marks[1]

    def _step(self, stage: Any) -> float:
        """Seconds in `launch` and `collect`, without the wait for the device between them."""
        began = time.perf_counter()
        stage.launch()
        launching = time.perf_counter() - began
        self.device.synchronize()
        began = time.perf_counter()
        stage.collect()
        return launching + time.perf_counter() - began


def _ceilings(device: Device, repeats: int) -> dict[str, float]:
    size, side = (1 << 30, 8192) if device.is_gpu else (1 << 26, 512)  # More bytes than any cache holds.
    source, target = torch.zeros(2, size, dtype=torch.uint8, device=device.torch)
    matrix = torch.randn(side, side, dtype=device.dtype, device=device.torch)
    device.synchronize()
    return {
        "bytes_a_second": 2 * size / seconds_of(device, partial(target.copy_, source), repeats),
        "flops": 2 * side**3 / seconds_of(device, partial(torch.mm, matrix, matrix), repeats),
    }


def _weights(*modules: torch.nn.Module) -> int:
    return sum(weight.numel() for module in modules for weight in module.parameters())


def _vocoder_flops(run: Run) -> float:
    """The flops for one frame, counted on the CPU, since only PyTorch's own operators can be counted."""
    stages = Stages(run.folder(TTS), "cpu", 1, CONTEXT, load_format="dummy")
    vocoder, _ = stages.start("code2wav")
    add(vocoder, stages.plan({}, speech=Speech(text="One frame."))[1:], has_upstream=True)
    vocoder.feed(0, Frames(np.zeros((1, vocoder.model.codebooks), np.int64)))
    with FlopCounterMode(display=False) as counter:
        finish(vocoder)
    return counter.get_total_flops()


def _parts(
    eager: Speaking, timed: Callable[..., float], vocoder_flops: float
) -> dict[str, tuple[float, ...]]:
    """For a frame of each request held: each part's seconds, the values it must read, and its flops."""
    model, (hidden, draw) = eager.talker.model, eager.sample.arguments
    shape, predictor, batch = model.shape, model.code_predictor, len(hidden)
    talker = _weights(model.model.layers, model.text_projection)
    cached = int(eager.step.arguments[2].positions.sum()) * shape.layers * 2 * shape.kv_heads * shape.head_dim
    one_pass = _weights(predictor.model.layers)
    heads = _weights(model.codec_head, predictor.lm_head)
    undrawn = torch.zeros(batch, dtype=torch.int64, device=hidden.device)
    predicting = timed(eager.sample.method, hidden, lambda *_: undrawn)
    vocoder_steps = batch / eager.vocode.arguments[0][..., 0].numel()
    return {
        "talker": (timed(eager.step.method, *eager.step.arguments), talker + cached, 2 * talker * batch),
        "predictor": (
            predicting,
            (shape.codebooks - 1) * one_pass + heads,
            2 * (shape.codebooks * one_pass + heads) * batch,  # Its first pass is of two rows.
        ),
        "sampling": (
            timed(eager.sample.method, hidden, draw) - predicting,
            batch * sum(model.code_limits),
            0,
        ),
        "vocoder": (
            vocoder_steps * timed(eager.vocode.method, *eager.vocode.arguments),
            vocoder_steps * _weights(eager.vocoder.model),
            vocoder_flops * batch,
        ),
    }


def kernels(speaking: Speaking) -> dict[str, Any]:
    on_gpu = speaking.device.is_gpu
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]) as profiler:
        speaking.speak()
    totals: dict[str, list[float]] = {}
    # The raw events: `key_averages` first makes a tree of them, in Python, which is slow.
    before = 0
    for event in sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.end_ns()):
        if event.device_type() == (DeviceType.CUDA if on_gpu else DeviceType.CPU):
            # A chained kernel starts early and waits, so it counts only from the end of the one before.
            totals.setdefault(event.name(), []).append((event.end_ns() - max(event.start_ns(), before)) / 1e6)
            before = event.end_ns()
    if not totals:
        raise RuntimeError("The profiler saw no kernel")
    longest = sorted(totals.items(), key=lambda item: -sum(item[1]))[:KERNELS_SHOWN]
    return {
        "count": sum(map(len, totals.values())) / CHUNK,
        "ms": sum(map(sum, totals.values())) / CHUNK,
        "top": [
            {"name": name[:120], "count": len(ms) / CHUNK, "ms": sum(ms) / CHUNK} for name, ms in longest
        ],
    }


@torch.inference_mode()
def split(run: Run) -> Rows:
    """Every figure is for one frame of each request in the batch."""
    eager, graphs, repeats = Speaking(run, True), Speaking(run, False), 2 * run.sizes.rounds
    device = graphs.device
    gc.freeze()  # As a worker does.

    def timed(method: Callable[..., Any], *arguments: Any) -> float:
        device.synchronize()
        with device.stream():
            replay = device.capture(partial(method, *arguments))
        return seconds_of(device, replay, repeats)

    yield "ceilings", (ceilings := _ceilings(device, repeats))
    yield "vocoder_flops", (vocoder_flops := _vocoder_flops(run))
    talker, vocoder = (
        1000 * statistics.median(part) for part in zip(*map(graphs.begin, range(repeats)), strict=True)
    )
    yield "first audio", {"talker_ms": talker, "vocoder_ms": vocoder}
    for batch in run.sizes.batches:
        served, parts = run.figures["front"][f"batch {batch}"], {}
        with eager.holding(batch):
            if (rows := len(eager.sample.arguments[0])) != batch:
                raise RuntimeError(f"The talker's step had {rows} rows, not {batch}")
            for name, (seconds, values, flops) in _parts(eager, timed, vocoder_flops).items():
                limits = {
                    "memory": values * device.dtype.itemsize / ceilings["bytes_a_second"],
                    "compute": flops / ceilings["flops"],
                }
                bound = max(limits, key=limits.__getitem__)
                parts[name] = {"ms": 1000 * seconds, "limit_ms": 1000 * limits[bound], "bound": bound}
        with graphs.holding(batch):
            parts["host"] = {"ms": 1000 * statistics.median(graphs.speak() for _ in range(3)) / CHUNK}
        yield (
            f"batch {batch}",
            parts | {"http": {"ms": served["http_ms"]}, "served": {"ms": served["served_ms"]}},
        )
    for batch in run.sizes.batches:  # Last: once the profiler has run, launches stay slower.
        with graphs.holding(batch):
            yield f"kernels at batch {batch}", kernels(graphs)
