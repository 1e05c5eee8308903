"""Starts that fail, workers that die or stick, and parents that end: never a hang, and nothing left."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from omni_core import ConfigError, Deployment, EngineDeadError, StageOptions, StartupError
from omni_core.ipc.connectors import Node
from omni_core.ipc.messages import Launch, encode
from omni_core.orchestrator import Orchestrator
from testing.harness.inspection import first_pids
from testing.toys import toy_family

pytestmark = pytest.mark.real_processes

SPLIT = StageOptions(process=True)


@pytest.fixture
def sockets(monkeypatch):
    """Where engines put their sockets. Every test must leave it empty, and /dev/shm as it was."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        monkeypatch.setenv("TMPDIR", folder)
        before = set(Path("/dev/shm").glob("*"))
        yield Path(folder)
        assert not list(Path(folder).glob("omni-*"))
        assert set(Path("/dev/shm").glob("*")) <= before


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def loaded_pids(model):
    return [int(path.read_text()) for path in Path(model).glob("*.pid")]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("raises", ["OSError: the disk is on fire", "Traceback", "toy_family.py"]),
        ("exits", ["exited with code 3"]),
    ],
)
def test_a_stage_that_fails_ends_the_start_at_once(tmp_path, sockets, fault, words):
    model = toy_family.install(tmp_path, hangs="counter", **{fault: "singer"})
    with pytest.raises(StartupError, match="'singer'") as caught:
        Orchestrator(model, Deployment(defaults=SPLIT))
    assert time.time() - (tmp_path / "singer.pid").stat().st_mtime < 2
    assert all(word in str(caught.value) for word in words)
    assert not any(map(alive, loaded_pids(model)))


@pytest.mark.parametrize("limit", ["stage_init_timeout", "init_timeout"])
def test_a_stage_that_never_gets_ready_ends_the_start_at_the_timeout(tmp_path, sockets, limit):
    with pytest.raises(StartupError, match=f"'singer' was not ready within {limit}=2 s"):
        Orchestrator(toy_family.install(tmp_path, hangs="singer"), Deployment(**{limit: 2}))
    assert not any(map(alive, loaded_pids(tmp_path)))


@pytest.mark.parametrize(
    ("deployment", "message"),
    [
        (Deployment(stages={"talker": SPLIT}), "no stage 'talker'.*0 or counter, 1 or singer"),
        (Deployment(stages={"0": SPLIT, "counter": SPLIT}), "the same stage"),
        (Deployment(stages={"1": StageOptions(model="other")}), "'singer' cannot take another model"),
        (Deployment(connector="MooncakeConnector"), "no connector named 'MooncakeConnector'.*shm"),
    ],
)
def test_a_wrong_deployment_is_refused_before_any_stage_loads(tmp_path, sockets, deployment, message):
    with pytest.raises(ConfigError, match=message):
        Orchestrator(toy_family.install(tmp_path), deployment)
    assert not loaded_pids(tmp_path)


@pytest.mark.parametrize(
    ("how", "message", "seconds"),
    [
        (signal.SIGKILL, "'counter' was killed by signal 9", 2),
        (signal.SIGSTOP, "'counter' made no progress", 30),
    ],
)
def test_a_dead_or_stuck_worker_fails_its_requests(tmp_path, sockets, how, message, seconds):
    async def main(engine):
        stream = engine.submit(toy_family.plan(100_000))
        await anext(stream)
        os.kill(first_pids(engine)["counter"], how)
        with pytest.raises(EngineDeadError, match=message):
            async with asyncio.timeout(seconds):
                async for _ in stream:
                    pass
        with pytest.raises(EngineDeadError, match=message):
            engine.submit(toy_family.plan(1))

    with Orchestrator(
        toy_family.install(tmp_path), Deployment(defaults=SPLIT, step_timeout=4, max_restarts=0)
    ) as engine:
        asyncio.run(main(engine))
        assert not engine.is_running and isinstance(engine.error, EngineDeadError)
    assert not any(map(alive, first_pids(engine).values()))


def test_close_fails_requests_and_may_be_repeated(tmp_path, sockets):
    async def main(engine):
        stream = engine.submit(toy_family.plan(100_000))
        engine.close()
        engine.close()
        with pytest.raises(EngineDeadError, match="closed"):
            [item async for item in stream]

    engine = Orchestrator(toy_family.install(tmp_path))
    asyncio.run(main(engine))
    assert engine.error is None and not alive(first_pids(engine)["counter"])


def test_a_forgotten_engine_closes_itself(tmp_path, sockets):
    pids = first_pids(Orchestrator(toy_family.install(tmp_path)))
    gc.collect()
    assert not alive(pids["counter"])


PARENT = """
import asyncio, sys
from testing.toys import toy_family
from omni_core import Deployment, StageOptions
from omni_core.orchestrator import Orchestrator

async def main():
    async for n in engine.submit(toy_family.plan(300, size=100_000)):
        print("streaming", flush=True)
        await asyncio.sleep(600)

engine = Orchestrator(toy_family.install(sys.argv[1]), Deployment(defaults=StageOptions(process=True)))
asyncio.run(main())
"""


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill -9"])
def test_nothing_outlives_the_parent(tmp_path, sockets, how):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(
        [sys.executable, "-c", PARENT, tmp_path], stdout=subprocess.PIPE, env=environment
    ) as parent:
        try:
            assert parent.stdout.readline() == b"streaming\n"
            workers = loaded_pids(tmp_path)
            assert len(set(workers)) == 2 and all(map(alive, workers)) and list(sockets.glob("omni-*"))
            os.kill(workers[0], signal.SIGSTOP)
            parent.send_signal(how)
            parent.wait(30)
        finally:
            parent.kill()
    deadline = time.monotonic() + 10
    while any(map(alive, workers)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_the_next_start_sweeps_up_after_an_engine_that_was_killed_whole(tmp_path, sockets):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    left = []
    for _ in range(3):
        with subprocess.Popen(
            [sys.executable, "-c", PARENT, tmp_path], stdout=subprocess.PIPE, env=environment
        ) as parent:
            try:
                assert parent.stdout.readline() == b"streaming\n"
                for pid in loaded_pids(tmp_path):  # First, or they would tidy up.
                    os.kill(pid, signal.SIGSTOP)
                parent.kill()
                for pid in loaded_pids(tmp_path):
                    os.kill(pid, signal.SIGKILL)
            finally:
                parent.kill()
        (folder,) = sockets.glob("omni-*")
        assert folder not in left and list(folder.iterdir())
        left.append(folder)
    with pytest.raises(StartupError):
        Orchestrator(toy_family.install(tmp_path), Deployment(init_timeout=0.01))


def test_a_worker_whose_engine_stopped_as_it_started_leaves_without_a_word(tmp_path):
    node = Node(str(tmp_path / "removed"))
    launch = Launch(family="", files={}, deployment=Deployment(), node=node, parent=os.getpid())
    command = [sys.executable, "-m", "omni_core.worker"]
    done = subprocess.run(command, input=encode(launch), capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
