"""Where stages are seated, which replica a request takes, and which connector an edge does."""

import asyncio
import os
import random
import signal
from collections import Counter

import pytest

from omni_core import ConfigError, Deployment, StageError, StageOptions
from omni_core.ipc.connectors import Connectors, Node
from omni_core.ipc.messages import Launch
from omni_core.orchestrator import Orchestrator
from omni_core.orchestrator.plan.placement import WorkerPlacement, assign_workers
from omni_core.orchestrator.requests.balancer import Balancer
from omni_core.outputs import Audio
from omni_core.worker.loading import _replica_options
from testing.harness.inspection import replica_pids
from testing.toys import toy_family


def placements(tmp_path, **stages):
    deployment = Deployment(stages=stages)
    pipeline = toy_family.family.pipeline({"model": toy_family.install(tmp_path)}, deployment)
    return [(placement.stages, placement.device) for placement in assign_workers(pipeline, deployment)]


def test_stages_share_a_devices_worker_and_replicas_do_not(tmp_path):
    first, second = StageOptions(device="cuda"), StageOptions(device="cuda:1")
    assert placements(tmp_path, counter=first, singer=StageOptions(device="cuda:0")) == [
        ({"counter": 0, "singer": 0}, "cuda:0")
    ]
    assert placements(tmp_path, counter=first, singer=second) == [
        ({"counter": 0}, "cuda:0"),
        ({"singer": 0}, "cuda:1"),
    ]
    spread = StageOptions(num_replicas=2, replica_devices=("cuda:0", "cuda:2"))
    assert placements(tmp_path, counter=first, singer=spread) == [
        ({"counter": 0}, "cuda:0"),
        ({"singer": 0}, "cuda:0"),
        ({"singer": 1}, "cuda:2"),
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"defaults": StageOptions(replica_devices=("cpu", "cpu"))}, "2 devices, but num_replicas is 1"),
        ({"defaults": StageOptions(node="10.0.0.2")}, "node needs.*ray"),
        ({"ray_address": "127.0.0.1:6379"}, "ray_address needs.*ray"),
        ({"defaults": StageOptions(input_connector="smh")}, "no connector named 'smh'"),
        ({"connector_options": {"zmq": {"prot": 1}}}, "prot"),
    ],
)
def test_a_placement_that_cannot_be_had_is_refused(tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        Orchestrator(toy_family.install(tmp_path), Deployment(**settings))


def test_replicas_and_restarts_draw_their_own_seeds():
    options = StageOptions(seed=7, num_replicas=2, replica_devices=("cuda:0", "cuda:1"))
    launch = {"family": "", "files": {}, "deployment": Deployment(defaults=options)}
    own = [
        _replica_options(Launch(**launch, stages={"a": replica}, incarnation=life), "a", 0)
        for life in range(2)
        for replica in range(2)
    ]
    assert own[0].seed == 7 and len({one.seed for one in own}) == 4
    assert [one.device for one in own] == ["cuda:0", "cuda:1"] * 2


def test_an_edge_follows_its_machines_unless_told():
    free, told = Connectors(Deployment(), Node()), Connectors(Deployment(connector="nixl"), Node())
    assert [free.choose(None, apart) for apart in (False, True)] == ["shm", "zmq"]
    assert [told.choose(None, False), told.choose("nccl", True)] == ["nixl", "nccl"]


@pytest.mark.parametrize("seed", range(20))
def test_a_request_takes_the_least_loaded_replica_that_is_up(seed):
    rng, held = random.Random(seed), []
    routes = Balancer([WorkerPlacement({"a": replica}, "cpu", None) for replica in range(4)])
    for _ in range(200):
        routes.up = set(rng.sample(range(4), rng.randrange(5)))
        if held and rng.random() < 0.4:
            routes.load[held.pop(rng.randrange(len(held)))] -= 1
        elif route := routes.choose(["a"], ()):
            load = Counter(held)
            assert route["a"] in routes.up and load[route["a"]] == min(load[one] for one in routes.up)
            routes.take(route)
            held.append(route["a"])
        else:
            assert not routes.up


async def heard(stream):
    return [int(item.samples[0]) async for _, item in stream if isinstance(item, Audio)]


def test_a_told_connector_carries_the_chunks_and_a_stopped_replica_holds_up_no_other(tmp_path):
    async def main():
        with pytest.raises(StageError, match=r"'counter'.*no room"):  # It would fit in shm's pool.
            await heard(engine.submit(toy_family.plan(1, size=1 << 20)))
        stopped, moving = (engine.submit(toy_family.plan(600)) for _ in range(2))
        await anext(stopped)
        pid = replica_pids(engine, "counter")[stopped.route["counter"]]
        os.kill(pid, signal.SIGSTOP)
        try:
            assert await heard(moving) == list(range(600))
        finally:
            os.kill(pid, signal.SIGCONT)
        assert await heard(stopped) == list(range(1, 600))

    deployment = Deployment(
        stages={"counter": StageOptions(num_replicas=2), "singer": StageOptions(input_connector="zmq")},
        connector_options={"zmq": {"pool_bytes": 1 << 20, "timeout_seconds": 500}},
    )
    with Orchestrator(toy_family.install(tmp_path), deployment) as engine:
        asyncio.run(asyncio.wait_for(main(), 200))
