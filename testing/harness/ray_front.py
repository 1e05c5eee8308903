"""What `test_ray.py` runs on the head node: `python -m testing.harness.ray_front FOLDER HEAD_ADDRESS`."""

import asyncio
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
import zmq
from msgspec.structs import replace
from safetensors.torch import load_file

from omni_core import ConfigError, Deployment, StageOptions, WorkerDiedError
from omni_core.ipc.messages import ORCHESTRATOR, Envelope, Exit, encode
from omni_core.orchestrator import Orchestrator
from omni_core.outputs import Audio
from testing.harness.inspection import first_pids
from testing.reference.omni_answers import answers, assert_equal, read, submit

folder, head = sys.argv[1:]
with Orchestrator(folder) as engine:
    expected = answers(engine)

on_ray = Deployment(distributed_executor_backend="ray", ray_address=f"{head}:6379")
here, there = StageOptions(node=head), StageOptions(node="voice")
for wrong, message in [(StageOptions(node="moon"), "'moon'.*voice"), (StageOptions(device="cuda"), "1 GPUs")]:
    with pytest.raises(ConfigError, match=message):
        Orchestrator(folder, replace(on_ray, defaults=wrong))


def kill_there(pid, parent):
    import ray

    @ray.remote(num_cpus=0, resources={"voice": 0.001})
    def kill():
        os.kill(psutil.Process(pid).ppid() if parent else pid, signal.SIGKILL)

    ray.get(kill.remote(), timeout=120)


async def interrupted(parent):
    stream = submit(engine, "text", frames=400)
    while not isinstance((await anext(stream))[1], Audio):
        pass
    kill_there(first_pids(engine)["talker"], parent)
    with pytest.raises(WorkerDiedError, match="Ray actor" if parent else "signal 9"):
        await read(stream)


with Orchestrator(folder, replace(on_ray, defaults=here, stages={"talker": there})) as engine:
    near, far = (worker.loaded.peer for worker in engine._supervisor.workers)
    assert near.endpoint.startswith(f"tcp://{head}:") and head not in far.endpoint
    assert_equal(answers(engine), expected)

    with zmq.Context() as context, context.socket(zmq.PUSH) as without_the_secret:
        without_the_secret.linger = 0
        without_the_secret.connect(far.endpoint)
        without_the_secret.send(encode(Envelope(ORCHESTRATOR, 0, Exit())))
        time.sleep(1)
    assert_equal(answers(engine), expected)
    assert not any(stage.restarts for stage in engine.health().stages)

    for parent in (False, True):
        asyncio.run(interrupted(parent))
        assert_equal(answers(engine), expected)

    name = "talker.codec_head.weight"
    [weight] = [
        part[name] for path in Path(folder).glob("model*.safetensors") if name in (part := load_file(path))
    ]
    for tensor, same in [(weight.flip(0), False), (weight, True)]:
        assert not any(outcome.error for outcome in engine.lifecycle.update({name: tensor}))
        assert (answers(engine)[0][1].codes == expected[0][1].codes).all() == same
