"""The lifecycle's calls on both Python fronts, with the arguments of both of vLLM-Omni's eras."""

import asyncio
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from omni_core import EngineDeadError, InvalidRequestError, UnavailableError
from omni_entrypoints import AsyncOmni, Omni
from testing.toys import toy_family
from testing.toys.toy_engine import FIRST
from testing.toys.toy_family import WIDTH, save, tensors, trip, weights_in


class Front:
    """Either class, called in the blocking way."""

    def __init__(self, engine, model):
        self.engine, self.model = engine, model

    def __getattr__(self, name):
        def call(*arguments, **keywords):
            result = getattr(self.engine, name)(*arguments, **keywords)
            assert inspect.iscoroutine(result) == isinstance(self.engine, AsyncOmni)
            return asyncio.run(result) if inspect.iscoroutine(result) else result

        return call

    def speak(self):
        async def last():
            return [out async for out in self.engine.generate("2")]

        if isinstance(self.engine, AsyncOmni):
            outputs = asyncio.run(last())
        else:
            outputs = self.engine.generate("2", use_tqdm=False)
        if outputs[0].error_status_code == 503:
            raise UnavailableError(outputs[0].error)
        first, second = weights_in(torch.cat([out.multimodal_output["audio"] for out in outputs]))
        assert first == second
        return first, outputs[-1].weight_version

    def states(self):
        return [stage.state for stage in self.engine._engine.orchestrator.health().stages]


@pytest.fixture(params=[Omni, AsyncOmni])
def front(request, tmp_path):
    model = toy_family.install(tmp_path / "model")
    with request.param(model, process=True) as engine:
        yield Front(engine, model)


def test_sleep_and_wake_take_either_order(front):
    everything, singer = {0: 4 * WIDTH, 1: 8 * WIDTH}, {1: 8 * WIDTH}
    for sleep, freed, wake in [
        (lambda: front.sleep(), {0: 0, 1: 0}, lambda: front.wake_up()),
        (lambda: front.sleep(2), everything, lambda: front.wake_up(["weights", "kv_cache"])),
        (lambda: front.sleep(2, "wait"), everything, lambda: front.wake_up(None, None)),
        (lambda: front.sleep(0), {0: 0, 1: 0}, lambda: front.wake_up(tags=["scheduling"])),
        (lambda: front.sleep([1], 2, "keep"), singer, lambda: front.wake_up([1])),
        (lambda: front.sleep(None, 2), everything, lambda: front.wake_up([0, 1], ["weights", "kv_cache"])),
        (lambda: front.sleep(stage_ids=[1], level=2), singer, lambda: front.wake_up(stage_ids=[1])),
        (
            lambda: front.collective_rpc("sleep", args=(2,)),
            everything,
            lambda: front.collective_rpc("wake_up"),
        ),
        (
            lambda: front.collective_rpc("sleep", 60, (), {"level": 2}, [1]),
            singer,
            lambda: front.collective_rpc("wake_up", args=(["weights", "kv_cache"],), stage_ids=[1]),
        ),
    ]:
        acks = sleep()
        assert {ack.stage_id: ack.freed_bytes for ack in acks} == freed and front.is_sleeping()
        assert front.states() == ["asleep" if number in freed else "ready" for number in (0, 1)]
        assert [(ack.stage_id, ack.status) for ack in acks + wake()] == [(n, "SUCCESS") for n in freed] * 2
        assert not front.is_sleeping() and front.wake_up() == [] and front.speak() == (FIRST, 0)


def test_a_sleeping_or_partly_woken_engine_refuses_requests(front):
    front.sleep()
    for tag in ("weights", "kv_cache"):
        with pytest.raises(UnavailableError, match=f"asleep.*{tag}"):
            front.speak()
        front.wake_up(tag)
    assert front.speak() == (FIRST, 0)


def test_a_request_to_a_paused_engine_waits(front):
    front.pause_generation(wait_for_inflight_requests=True, stage_ids=[1])
    assert front.is_paused() and front.states() == ["ready", "paused"]
    with ThreadPoolExecutor() as pool:
        speaking = pool.submit(front.speak)
        with pytest.raises(TimeoutError):
            speaking.result(0.3)
        front.update_weights(tensors(b=1))
        front.resume_generation()
        assert speaking.result(120) == ((0, 1, 0), 1) and not front.is_paused()


def test_weights_come_in_every_form_and_outputs_carry_their_version(front, tmp_path):
    assert [ack.status for ack in front.update_weights(iter(tensors(a=1, b=2).items()))] == ["SUCCESS"] * 2
    assert front.speak() == ((1, 2, 0), 1)
    front.collective_rpc("reload_weights")
    assert front.speak() == (FIRST, 2)
    save(tmp_path / "new", 3, 4, 5)
    assert [ack.stage_id for ack in front.update_weights(tmp_path / "new", [1])] == [1]
    assert front.speak() == ((0, 4, 5), 3)
    front.collective_rpc("reload_weights", kwargs={"weights_path": save(tmp_path / "newer", 6, 7, 8)})
    front.start_weight_update()
    front.update_weights({"singer.c": torch.nn.Parameter(torch.full([WIDTH], 9, dtype=torch.bfloat16))})
    front.finish_weight_update("step 7")
    assert front.speak() == ((6, 7, 9), "step 7") and front.engine.weight_version == "step 7"

    front.sleep(2)
    assert [ack.metadata for ack in front.wake_up()] == [{}, {"missing_tensors": 1}]
    with pytest.raises(UnavailableError, match="send them again"):
        front.speak()


def test_a_failure_is_in_its_stage_s_acknowledgement(front):
    trip(front.model, "singer", "sleep", "raise")
    counter, singer = front.sleep()
    assert (counter.status, counter.error_msg, singer.status) == ("SUCCESS", None, "ERROR")
    assert "a sour note" in singer.error_msg and counter.task_id == singer.task_id


def test_bad_arguments_are_refused_and_change_nothing(front):
    for call, why in [
        (lambda: front.sleep(3), "level"),
        (lambda: front.sleep(True), "level"),
        (lambda: front.sleep(mode="later"), "mode"),
        (lambda: front.sleep([2]), "stages from 0 to 1"),
        (lambda: front.sleep([]), "stages from 0 to 1"),
        (lambda: front.wake_up(["cache"]), "tags"),
        (lambda: front.wake_up([0, "weights"]), "stage_ids"),
        (lambda: front.pause_generation(mode="keep", wait_for_inflight_requests=True), "not both"),
        (lambda: front.resume_generation([-1]), "stages from 0 to 1"),
        (lambda: front.start_weight_update(False), "is_checkpoint_format"),
        (lambda: front.finish_weight_update(1.5), "weight_version"),
        (lambda: front.finish_weight_update(), "No weight update is open"),
        (lambda: front.update_weights("no/such/folder"), "not a folder"),
        (lambda: front.update_weights({}), "no tensors"),
        (lambda: front.update_weights({"counter.a": [1.0]}), "torch tensors by name"),
        (lambda: front.update_weights([*tensors(a=1).items()] * 2), "once"),
        (lambda: front.collective_rpc("exit"), "method must be one of"),
    ]:
        with pytest.raises(InvalidRequestError, match=why):
            call()
    with pytest.raises(TypeError, match="once at most"):
        front.sleep(1, level=2)
    assert front.states() == ["ready"] * 2 and front.speak() == (FIRST, 0)


def test_closing_ends_a_call_under_way_and_refuses_later_ones(front):
    trip(front.model, "singer", "sleep", "hang")
    closing = threading.Timer(0.3, front.engine.shutdown, [0.1])
    closing.start()
    for call in (front.sleep, front.wake_up):
        with pytest.raises(EngineDeadError, match="closed"):
            call()
    closing.join()
