"""A pipeline's stages in this process, called directly, with no worker around them."""

import pkgutil
import time
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from omni_core import Deployment, StageOptions
from omni_core.adapters import AdapterUse
from omni_core.device.budget import BLOCK_SIZE, MemoryBudget
from omni_core.device.device import Device
from omni_core.hub import find_family
from omni_core.request import Leg, Request
from omni_core.stage import Job, StageContext


class Stages:
    """Stages for `slots` requests of `context` tokens. Use them under `torch.inference_mode`."""

    def __init__(self, model: str, device: str, slots: int, context: int, **options: Any) -> None:
        self._options = StageOptions(device=device, max_num_seqs=slots, max_model_len=context, **options)
        self._budget = MemoryBudget(slots * -(-context // BLOCK_SIZE), context)
        deployment, family = (
            Deployment(defaults=self._options),
            pkgutil.resolve_name(find_family(model, None)),
        )
        self.files = family.fetch(model, deployment)
        self._pipeline = family.pipeline(self.files, deployment)
        self._specs = {spec.name: spec for spec in self._pipeline.stages}
        self._processor = self._pipeline.processor()

    def start(self, name: str) -> tuple[Any, Device]:
        device = Device(name, self._options.device, self._options)
        stage = self._specs[name].build(StageContext(name, self._options, device))
        with device.stream():
            stage.load()
        stage.start(self._budget)
        return stage, device

    def plan(self, sampling: dict[str, Any], **request: Any) -> list[Leg]:
        """`sampling` is laid over the defaults of every stage that samples."""
        settings = [
            spec.sampling if spec.output == "audio" else replace(spec.sampling, **sampling)
            for spec in self._pipeline.numbered
        ]
        lengths = dict.fromkeys(self._specs, self._budget.max_model_len)
        return self._processor.plan(Request(sampling=settings, **request), lengths).legs


def add(stage: Any, legs: Sequence[Leg], adapters: Sequence[AdapterUse] = (), **ends: bool) -> list[Job]:
    """Give a stage one job for each leg, numbered from 0. They take the adapters in turn."""
    jobs = [Job(number, leg.input, wants_output=leg.output, **ends) for number, leg in enumerate(legs)]
    for job, leg in zip(jobs, legs, strict=True):
        job.sampling = leg.sampling or job.sampling
        if adapters:
            job.lora = adapters[job.id % len(adapters)]
            job.cache_salt = job.lora.cache_key
        stage.add(job)
    return jobs


def finish(stage: Any) -> None:
    """Step until the stage can do no more. Launches run ahead of collects, as in a worker."""
    while stage.collect() or stage.deadline() is not None:
        if stage.deadline() is not None:
            stage.launch()


def notices(job: Job, kind: Any) -> list[Any]:
    """What the stage has said of a job. Raises the job's error, if it has one."""
    for _, notice in job.outbox:
        if isinstance(notice, Exception):
            raise notice
    return [notice for _, notice in job.outbox if isinstance(notice, kind)]


def seconds_of(device: Device, call: Callable[[], Any], repeats: int) -> float:
    with device.stream():
        call()
        device.synchronize()
        began = time.perf_counter()
        for _ in range(repeats):
            call()
        device.synchronize()
    return (time.perf_counter() - began) / repeats
