"""A family from outside Omni, for testing the engine: one stage counts, the next turns counts into sound.

Chunk n is all n, plus the mean of one of the three weights in each of its samples 1 to 3. They start at zero.
The model is a folder whose config.json may name a stage to fail or hang while loading, or a chunk to lose.
"""

import json
import os
import sys
import time
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
from safetensors.numpy import save_file

from omni_connectors.transports.shm import SharedMemoryConnector
from omni_core.errors import InvalidRequestError
from omni_core.outputs import Audio
from omni_core.pipeline import Pipeline, Processor, StageSpec
from omni_core.request import Leg, Plan

WEIGHTS = ("counter.a", "singer.b", "singer.c")
WIDTH = 1 << 15
"""Too many floats to travel inside a message."""


class Count(msgspec.Struct):
    until: int = 0
    size: int = 4
    fail_at: int = -1
    fault: str = "raise"
    cached: bool = False


class Numbers(msgspec.Struct):
    values: np.ndarray


def plan(until, size=4, fail_at=-1, fault="raise", cached=False):
    """The singer meets `fault`, which `_misbehave` lists, at chunk `fail_at`."""
    counter, singer = Count(until, size, cached=cached), Count(fail_at=fail_at, fault=fault)
    return Plan(legs=[Leg("counter", counter), Leg("singer", singer, output=True)])


def install(folder, **config):
    """Register the family through its entry point, as an installed package would, and write a model."""
    folder = Path(folder)
    info = folder / "toy-1.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text("Name: toy\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[omni.pipelines]\ntoy = testing.toys.toy_family:family\n")
    configure(folder, **config)
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    return save(folder, 0, 0, 0)


def configure(folder, **config):
    Path(folder, "config.json").write_text(json.dumps({"model_type": "toy", **config}))


def save(folder, *values):
    """A checkpoint with these three weights."""
    Path(folder).mkdir(exist_ok=True)
    arrays = {name: np.full(WIDTH, value, np.float32) for name, value in zip(WEIGHTS, values, strict=True)}
    save_file(arrays, Path(folder, "model.safetensors"))
    return str(folder)


def tensors(**values):
    """Some of the weights, by their letters, as a trainer has them."""
    import torch

    return {name: torch.full([WIDTH], float(values[name[-1]])) for name in WEIGHTS if name[-1] in values}


def weights_in(samples):
    """The weights that made each of some chunks of four samples. The chunks must count from 0."""
    chunks = np.asarray(samples).reshape(-1, 4)
    assert chunks[:, 0].tolist() == list(range(len(chunks)))
    return [tuple(row) for row in (chunks[:, 1:] - chunks[:, :1]).tolist()]


def trip(model, stage, call, fault):
    """Have a stage's keeper meet `fault` the next time that it gets `call`."""
    Path(model, f"{stage}.{call}.trip").write_text(fault)


def _misbehave(fault):
    import torch

    if fault == "exit":
        os._exit(3)
    if fault == "hang":
        time.sleep(600)
    kinds = {"raise": ArithmeticError, "refuse": InvalidRequestError, "cuda": torch.AcceleratorError}
    raise kinds[fault]("a sour note")


def _lose_in_transit(number):
    put = SharedMemoryConnector.put

    def lossy(connector, source, target, key, chunks):
        result = put(connector, source, target, key, chunks)
        if any(chunk.values[0] == number for chunk in chunks):
            connector.cleanup(key)
        return result

    SharedMemoryConnector.put = lossy


class _Tripping:
    def __init__(self, weight_manager, path):
        self._keeper, self._path = weight_manager, path

    def __getattr__(self, call):
        if (path := Path(f"{self._path}.{call}.trip")).exists():
            fault = path.read_text()
            path.unlink()
            _misbehave(fault)
        return getattr(self._keeper, call)


def _build(folder, context):
    import torch

    from omni_core.runners.oneshot import Items, OneShotModel, OneShotRunner
    from omni_core.weights import Checkpoint, load_model
    from omni_core.weights.manager import NativeWeightManager

    own = {name[-1]: at for at, name in enumerate(WEIGHTS, 1) if name.startswith(context.name)}

    def marked(values, weights):
        values = values.copy()
        for letter, at in own.items():
            values[at : at + 1] += float(weights[letter].mean())
        return values

    class Counter(OneShotModel):
        def items(self, job):
            items = Items(job)
            items.begin = lambda: [(n, job.input.size, job.input.cached) for n in range(job.input.until)]
            return items

        def key(self, item):
            return item if item[2] else None

        def run(self, item):
            return marked(np.full(item[1], item[0], np.float32), self.weights)

        def deliver(self, job, result):
            job.send(Numbers(result))

    class Singer(OneShotModel):
        def items(self, job):
            items = Items(job)
            items.begin, items.receive = list, lambda payload: [(payload.values, job.input)]
            return items

        def run(self, item):
            values, count = item
            if values[0] == count.fail_at:
                _misbehave(count.fault)
            return marked(values, self.weights)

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
        if "loses" in config:
            _lose_in_transit(config["loses"])
        model = Counter() if context.name == "counter" else Singer()
        model.weights = load_model(
            lambda: torch.nn.ParameterDict({letter: torch.empty(WIDTH) for letter in own}),
            Checkpoint(folder, f"{context.name}.", schema=None),
            context,
            torch.float32,
        )
        runner.weight_manager = _Tripping(NativeWeightManager(context), Path(folder, context.name))
        return model

    runner = OneShotRunner(context, load)
    return runner


class Planner(Processor):
    def plan(self, request, max_model_len):
        """The prompt is the number of chunks."""
        return plan(int(request.prompt), cached=True)


class Toy:
    def fetch(self, model, deployment):
        return {"model": model}

    def pipeline(self, files, deployment):
        build = partial(_build, files["model"])
        counter = StageSpec(name="counter", build=build, input=Count, sends=Numbers)
        singer = StageSpec(name="singer", build=build, input=Count, output="audio")
        return Pipeline(stages=(counter, singer), processor=Planner)


family = Toy()
