"""The small Qwen3-Omni gives one answer wherever its stages run, and whatever joins them."""

import asyncio
import os
import signal

import psutil
import pytest

from omni_core import Deployment, StageOptions, WorkerDiedError
from omni_core.orchestrator import Orchestrator
from omni_core.outputs import Audio
from testing.checkpoints import tiny_qwen3_omni
from testing.harness.inspection import first_pids
from testing.reference.omni_answers import answers, assert_equal, read, submit


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(tiny_qwen3_omni.write(tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def expected(folder):
    with Orchestrator(folder) as engine:
        return answers(engine)


@pytest.mark.parametrize("connector", ["shm", "zmq", "nccl", "nixl"])
def test_two_talkers_answer_alike_over_each_connector_and_die_alone(folder, expected, connector):
    async def kill_a_talker():
        streams = [submit(engine, "text", frames=200) for _ in range(4)]
        for stream in streams:
            while not isinstance((await anext(stream))[1], Audio):
                pass
        workers = [stream.route["talker"] for stream in streams]
        assert sorted(workers) == [1, 1, 2, 2]
        os.kill(first_pids(engine)["talker"], signal.SIGKILL)
        ends = await asyncio.gather(*map(read, streams), return_exceptions=True)
        assert [type(end) for end in ends] == [WorkerDiedError if at == 1 else tuple for at in workers]
        assert engine.health().serving
        while any(stage.state != "ready" for stage in engine.health().stages):
            await asyncio.sleep(0.05)

    stages = {"talker": StageOptions(num_replicas=2)}
    with Orchestrator(
        folder, Deployment(stages=stages, connector=connector, shm_threshold_bytes=0)
    ) as engine:
        assert_equal(answers(engine), expected)
        for pid in {os.getpid(), *first_pids(engine).values()}:
            listening = [one for one in psutil.Process(pid).net_connections() if one.status == "LISTEN"]
            assert all(one.laddr.ip.endswith(("127.0.0.1", "::1")) for one in listening)
        asyncio.run(asyncio.wait_for(kill_a_talker(), 300))
        assert_equal(answers(engine), expected)
        assert not any(usage.requests or usage.blocks for usage in engine.usage().values())
