"""New weights: whole or refused, never mixed, and never older than the version that is reported."""

import asyncio
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

from omni_core import InvalidRequestError, UnavailableError, WeightBucket
from omni_core.orchestrator import updates
from testing.toys.toy_engine import (
    COUNTER,
    FIRST,
    LONG,
    SINGER,
    begun,
    errors,
    heard,
    in_loop,
    kill,
    restarts,
    states,
    until,
    weights,
)
from testing.toys.toy_engine import start as start
from testing.toys.toy_family import WIDTH, plan, save, tensors, trip

TRAINER = """
import json, sys
from testing.toys import toy_family
from omni_connectors import create_connector

connectors = {name: create_connector(name) for name in ("shm", "zmq")}
for key, line in enumerate(sys.stdin):
    name, values = json.loads(line)
    metadata = values and connectors[name].put("trainer", "engine", str(key), toy_family.tensors(**values))[2]
    print(json.dumps([str(key), metadata, connectors[name].health()["waiting"]]), flush=True)
"""


@pytest.fixture(scope="module")
def trainer():
    """Has another process put a bucket. Gives it, and how many that process now holds."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", TRAINER], env=environment, text=True, **pipes) as process:

        def put(connector, **values):
            print(json.dumps([connector, values]), file=process.stdin, flush=True)
            key, metadata, held = json.loads(process.stdout.readline())
            return WeightBucket(connector=connector, key=key, metadata=metadata), held

        yield put


async def refuses(engine, why):
    with pytest.raises(UnavailableError, match=why):
        await weights(engine)


@pytest.mark.parametrize("process", [False, True], ids=["one worker", "a worker per stage"])
@in_loop
async def test_folders_and_tensors_replace_weights_and_caches_and_count_versions(start, tmp_path, process):
    engine = start(process)
    life = engine.lifecycle
    assert (await weights(engine), life.version) == (FIRST, 0)
    for version, (source, owners, expected) in enumerate(
        [
            (save(tmp_path / "one", 1, 2, 3), None, (1, 2, 3)),
            (tensors(a=4, c=5), None, (4, 2, 5)),
            (save(tmp_path / "two", 6, 7, 8), SINGER, (4, 7, 8)),
            (tensors(a=9, b=9), COUNTER, (9, 7, 8)),
        ],
        1,
    ):
        assert not errors(life.update(source, owners))
        assert (await weights(engine), life.version) == (expected, version)
    life.start_update()
    life.finish_update(None)
    assert life.version == 4
    for given, expected in [("step 9", "step 9"), (None, 6), (100, 100), (None, 101)]:
        life.start_update()
        life.update(tensors(a=1))
        life.finish_update(given)
        assert life.version == expected


@in_loop
async def test_an_update_waits_for_running_requests_and_kept_ones_report_both_versions(start):
    engine = start()
    running = await begun(engine)
    updating = asyncio.create_task(asyncio.to_thread(engine.lifecycle.update, tensors(a=1, b=1)))
    await until(lambda: engine._supervisor.requests._gate.queued_stages)
    late = engine.submit(plan(2))
    assert await heard(running) == [FIRST] * LONG and not errors(await updating)
    assert await heard(late) == [(1, 1, 0)] * 2
    assert [(one.first_weight_version, one.weight_version) for one in (running, late)] == [(0, 0), (1, 1)]

    kept = await begun(engine)
    engine.lifecycle.pause("keep", True, SINGER)
    engine.lifecycle.update(tensors(a=2, b=2))
    engine.lifecycle.resume()
    chunks = await heard(kept)
    assert (chunks[0], chunks[-1], len(chunks)) == ((1, 1, 0), (2, 2, 0), LONG)
    assert (kept.first_weight_version, kept.weight_version) == (1, 2)


@in_loop
async def test_a_refused_update_changes_nothing(start, tmp_path, monkeypatch):
    engine = start()
    life, good = engine.lifecycle, tensors(a=1, b=1)
    (tmp_path / "empty").mkdir()
    refusals = [
        (good | {"singer.c": torch.ones(3)}, rf"singer.c is \[3\], but the model's is \[{WIDTH}\]"),
        (good | tensors(c="nan"), "singer.c holds values that are not finite"),
        (good | {"singer.d": torch.ones(3)}, "no tensor 'singer.d'"),
        (save(tmp_path / "bad", 1, 1, float("inf")), "not finite"),
        (str(tmp_path / "empty"), "holds no model"),
        (WeightBucket(key="0", metadata={}), "cannot be read"),
        (WeightBucket(key="0", metadata={}, connector="pigeon"), "no connector named 'pigeon'"),
    ]
    for size in (updates.BUCKET_BYTES, 1):  # In one bucket, then with the good tensors in earlier ones.
        monkeypatch.setattr(updates, "BUCKET_BYTES", size)
        for source, why in refusals:
            with pytest.raises(InvalidRequestError, match=why):
                life.update(source)
            assert (await weights(engine), life.version) == (FIRST, 0)
    with pytest.raises(InvalidRequestError, match="No weight update is open"):
        life.finish_update(None)
    life.sleep(1, "abort", SINGER)
    for call in (life.start_update, lambda: life.update(good)):
        with pytest.raises(InvalidRequestError, match="weights are asleep"):
            call()
    life.wake()
    assert not errors(life.update(good)) and await weights(engine) == (1, 1, 0)


@pytest.mark.parametrize("connector", ["shm", "zmq"])
@in_loop
async def test_the_whole_cycle_with_buckets_from_another_process(start, trainer, connector):
    engine = start(replicas=2)
    life = engine.lifecycle
    for step in (1, 2):
        life.sleep(2, "abort")
        life.wake(["weights"])
        life.start_update()
        life.update(bucket := trainer(connector, a=step)[0])
        with pytest.raises(InvalidRequestError, match="expired, or was read before"):
            life.update(bucket)
        with pytest.raises(InvalidRequestError, match="not finite"):
            life.update(trainer(connector, b="inf")[0])
        assert not errors(life.update(trainer(connector, c=-step)[0]))
        assert trainer(connector)[1] == 0 and states(engine) == ["updating"] * 4
        assert not errors(life.finish_update(f"step {step}"))
        await refuses(engine, r"asleep \(kv_cache\)")
        life.wake(["kv_cache"])
        streams = [engine.submit(plan(20, cached=True)) for _ in range(2)]
        assert [await heard(stream) for stream in streams] == [[(step, 0, -step)] * 20] * 2
        assert len({worker for stream in streams for worker in stream.route.values()}) == 4
        assert {stream.weight_version for stream in streams} == {f"step {step}"}


@pytest.mark.parametrize("loss", ["restart", "sleep"])
@in_loop
async def test_a_folder_comes_back_by_itself_and_tensors_must_be_sent_again(start, tmp_path, loss):
    engine = start()
    life = engine.lifecycle

    async def lose():
        if loss == "restart":
            return await kill(engine, "singer")
        life.sleep(2, "abort", SINGER)
        life.wake()

    life.update(folder := save(tmp_path / "new", 1, 2, 3))
    await lose()
    assert await weights(engine) == (1, 2, 3)

    life.update(tensors(a=4, b=5))
    await lose()
    await refuses(engine, r"lacks 1 tensors, first singer\.b")
    assert states(engine) == ["ready", "needs_weights"] and not engine.health().serving
    assert "singer.b" in errors(life.update(tensors(c=6)))["singer"]
    await refuses(engine, "failed part-way")
    assert not errors(life.update(tensors(b=5, c=6)))
    assert await weights(engine) == (4, 5, 6) and engine.health().serving

    life.update(folder)
    shutil.rmtree(folder)
    await lose()
    await refuses(engine, "lacks 2 tensors")
    life.update(save(folder, 7, 8, 9))
    assert await weights(engine) == (7, 8, 9)


@pytest.mark.parametrize("blow", ["kill", "sleep", "raise", "exit", "abandon"])
@in_loop
async def test_an_interrupted_update_refuses_requests_until_it_is_redone(start, blow):
    engine = start()
    life = engine.lifecycle
    life.start_update()
    life.update(tensors(a=1, b=1))
    await refuses(engine, "unfinished")
    if blow == "kill":
        await kill(engine, "singer")
    elif blow == "sleep":
        life.sleep(2, "abort")
        life.wake()
    elif blow != "abandon":
        trip(engine.model, "singer", "write", blow)
        assert list(errors(life.update(tensors(c=1)))) == ["singer"]
    if blow != "abandon":
        for call in (lambda: life.update(tensors(c=1)), lambda: life.finish_update(None)):
            with pytest.raises(UnavailableError, match="interrupted"):
                call()
        await refuses(engine, "interrupted")
        assert not engine.health().serving
    life.start_update()
    life.update(tensors(c=2))
    assert not errors(life.finish_update(None))
    assert (await weights(engine), life.version) == ((0, 0, 2), 1)


@pytest.mark.parametrize("call", ["check_folder", "begin", "write_folder", "commit"])
@in_loop
async def test_a_worker_that_dies_in_an_update_by_folder_leaves_no_mixture(start, tmp_path, call):
    engine = start()
    life, folder = engine.lifecycle, save(tmp_path / "new", 1, 2, 3)
    trip(engine.model, "singer", call, "exit")
    if call == "check_folder":
        with pytest.raises(UnavailableError, match="exited"):
            life.update(folder)
        assert await weights(engine) == FIRST
    else:
        assert "singer" in errors(life.update(folder))
        # The counter has the folder's weights, and these would leave the singer with the old ones.
        for source, owners in [(tensors(a=5), None), (folder, COUNTER)]:
            with pytest.raises(InvalidRequestError, match="must send its folder to stage"):
                life.update(source, owners)
        life.start_update()
        with pytest.raises(InvalidRequestError, match="must send its folder"):
            life.finish_update(None)
        await refuses(engine, "unfinished")
    assert life.version == 0 and not errors(life.update(folder))
    if call != "check_folder":
        life.finish_update(None)
    assert (await weights(engine), life.version, restarts(engine)) == ((1, 2, 3), 1, [0, 1])


@in_loop
async def test_a_worker_that_dies_between_the_check_and_the_update_does_not_miss_it(start, monkeypatch):
    engine = start()
    life, begin = engine.lifecycle, engine.lifecycle._begin
    with monkeypatch.context() as patch:
        patch.setattr(life, "_begin", lambda: (asyncio.run(kill(engine, "singer")), begin()))
        assert errors(await asyncio.to_thread(life.update, tensors(a=1, b=1)))
    await refuses(engine, "failed part-way")
    assert not errors(life.update(tensors(a=1, b=1))) and await weights(engine) == (1, 1, 0)


@in_loop
async def test_a_kept_request_never_runs_on_an_unfinished_update(start):
    engine = start()
    kept = await begun(engine)
    engine.lifecycle.pause("keep", True, SINGER)
    engine.lifecycle.start_update()
    engine.lifecycle.update(tensors(a=1, b=1))
    engine.lifecycle.resume()
    with pytest.raises(UnavailableError, match="unfinished"):
        async for _, item in kept:
            assert len(set(item.samples)) == 1


@in_loop
async def test_a_restart_does_not_serve_what_was_saved_over_the_model_s_own_folder(start):
    engine = start()
    save(engine.model, 1, 2, 3)
    await kill(engine, "singer")
    await refuses(engine, "lacks 2 tensors")
    assert not errors(engine.lifecycle.update(engine.model)) and await weights(engine) == (1, 2, 3)
