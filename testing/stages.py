"""Drives a stage by direct calls, with no worker around it."""

import time

import torch

from omni_core.deployment import StageOptions
from omni_core.device import Device
from omni_core.planner import plan_memory
from omni_core.stage import StageContext


def start(spec_or_build, **options):
    """Load and start a stage, on the CPU unless `device` says otherwise."""
    build = getattr(spec_or_build, "build", spec_or_build)
    name = getattr(spec_or_build, "name", "stage")
    options = StageOptions(**{"device": "cpu", **options})
    with torch.inference_mode():
        stage = build(StageContext(name, options, Device(name, options.device, options)))
        need = stage.load()
        budget = need.weights + need.working + need.slots + (4 << 30)
        stage.start(plan_memory({name: need}, budget, 0, "the budget")[name])
    return stage


@torch.inference_mode()
def drive(stage, jobs=(), seconds=300):
    """Add the jobs and step until the stage can do no more. Launches run ahead of collects, as on a GPU."""
    for job in jobs:
        stage.add(job)
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if stage.deadline() is not None:
            stage.launch()
        elif stage.collect():
            time.sleep(0.0002)
        elif stage.deadline() is None:
            return
    raise TimeoutError("the stage is still working")


def notices(job, kind):
    return [notice for owner, notice in job.outbox if owner is job and isinstance(notice, kind)]
