"""A family from outside Omni, for testing the engine: one stage counts, the next turns counts into sound.

The model is a folder whose config.json may name a stage to fail or hang while loading.
"""

import json
import os
import sys
import time
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from omni_core.outputs import Audio
from omni_core.pipeline import Pipeline, StageSpec
from omni_core.request import Leg, Plan


class Count(msgspec.Struct):
    until: int = 0
    size: int = 4
    fail_at: int = -1


class Numbers(msgspec.Struct):
    values: np.ndarray


def plan(until, size=4, fail_at=-1):
    return Plan(legs=[Leg("counter", Count(until, size)), Leg("singer", Count(fail_at=fail_at), output=True)])


def install(folder, **config):
    """Register the family through its entry point, as an installed package would, and write a model."""
    folder = Path(folder)
    info = folder / "toy-1.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text("Name: toy\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[omni.pipelines]\ntoy = toy_family:family\n")
    (folder / "config.json").write_text(json.dumps({"model_type": "toy", **config}))
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    return str(folder)


def _build(folder, context):
    from omni_core.runners.oneshot import Items, OneShotModel, OneShotRunner

    class Counter(OneShotModel):
        def items(self, job):
            items = Items(job)
            items.begin = lambda: [np.full(job.input.size, n, np.float32) for n in range(job.input.until)]
            return items

        def run(self, item):
            return item

        def deliver(self, job, result):
            job.send(Numbers(result))

    class Singer(OneShotModel):
        def items(self, job):
            items = Items(job)
            items.begin, items.receive = list, lambda payload: [(payload.values, job.input.fail_at)]
            return items

        def run(self, item):
            values, fail_at = item
            if values[0] == fail_at:
                raise ArithmeticError("a sour note")
            return values

        def deliver(self, job, result):
            job.output(Audio(result))

    def load():
        config = json.loads(Path(folder, "config.json").read_text())
        Path(folder, f"{context.name}.pid").write_text(str(os.getpid()))
        if config.get("raises") == context.name:
            raise OSError("the disk is on fire")
        if config.get("exits") == context.name:
            os._exit(3)
        if config.get("hangs") == context.name:
            time.sleep(600)
        return Counter() if context.name == "counter" else Singer()

    return OneShotRunner(context, load)


class Toy:
    def fetch(self, model, deployment):
        return {"model": model}

    def pipeline(self, files, deployment):
        build = partial(_build, files["model"])
        counter = StageSpec(name="counter", build=build, input=Count, sends=Numbers)
        singer = StageSpec(name="singer", build=build, input=Count, output="audio")
        return Pipeline(stages=(counter, singer), processor=object)


family = Toy()
