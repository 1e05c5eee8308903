"""vLLM's weight-transfer routes, with a trainer in another process.

On a CPU a stand-in takes NCCL's place. With OMNI_TEST_GPU=1 it is NCCL, told that the two ranks of the one
card are on two machines.
"""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from msgspec.structs import replace

from omni_core import ConfigError
from omni_core.orchestrator.broadcast.protocol import lay_out
from omni_entrypoints import Omni
from omni_entrypoints.inputs.media.sources import Access
from omni_entrypoints.server.app import build_app
from omni_entrypoints.server.run import serve
from omni_entrypoints.server.settings import Settings, WeightTransfer
from testing.checkpoints import trained
from testing.harness.serving import attached, refusal, until
from testing.trainers import host_nccl, sender

ON_GPU = bool(os.environ.get("OMNI_TEST_GPU"))
ONE_CARD = {"NCCL_HOSTID": "engine", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
ASK = {"prompt": "The keeper", "max_tokens": 6, "temperature": 0, "logprobs": 0, "ignore_eos": True}
BUFFER = 50_000
GROUP = {"rank_offset": 1, "world_size": 2, "packed": True, "packed_buffer_size_bytes": BUFFER}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return trained.write("text", tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def omni(folders, tmp_path_factory):
    variables = (
        ONE_CARD if ON_GPU else {"VLLM_NCCL_SO_PATH": host_nccl.build(tmp_path_factory.mktemp("nccl"))}
    )
    options = {"device": "gpu", "kv_cache_memory_bytes": 1 << 24} if ON_GPU else {"device": "cpu"}
    with pytest.MonkeyPatch.context() as patch, Omni(folders[0], **options, **trained.LIMITS) as omni:
        for name, value in variables.items():
            patch.setenv(name, value)
        yield omni


@pytest.fixture(scope="module")
def http(omni):
    with attached(omni, "tiny", weight_transfer=WeightTransfer(vllm_version="0.35.0")) as client:
        yield client


@pytest.fixture(scope="module")
def answers(omni, http, folders):
    """With the old weights and the new, loaded from their folders."""
    old = answer(http)
    omni.update_weights(folders[1])
    new = answer(http)
    assert new != old
    return old, new


@pytest.fixture(autouse=True)
def old_weights(omni, folders, answers):
    omni.start_weight_update()
    omni.update_weights(folders[0])
    omni.finish_weight_update()


@pytest.fixture
def new(folders):
    return trained.stored(folders[1])


def answer(http):
    [choice] = http.post("/v1/completions", json=ASK).raise_for_status().json()["choices"]
    return choice["logprobs"]["token_logprobs"]


@contextmanager
def joined(http, folder, by_id=False):
    with sender.started(folder, NCCL_HOSTID="trainer") as trainer:
        place = {"nccl_unique_id_b64": trainer.id} if by_id else trainer.address
        http.post("/init_weight_transfer_engine", json={"init_info": GROUP | place}).raise_for_status()
        yield trainer


def announced(tensors):
    return {
        "names": list(tensors),
        "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()],
        "shapes": [list(tensor.shape) for tensor in tensors.values()],
    }


def packed(tensors, packing="cut"):
    contents = [tensor.view(-1).view(torch.uint8).numpy().tobytes() for tensor in tensors.values()]
    starts, spans = lay_out([*map(len, contents)], packing, BUFFER)
    stream = bytearray(spans[-1][1])
    for start, content in zip(starts, contents, strict=True):
        stream[start : start + len(content)] = content
    return [stream[first:end] for first, end in spans]


def send(http, trainer, tensors, packing="cut", info=None):
    trainer.broadcast(packed(tensors, packing))
    reply = http.post("/update_weights", json={"update_info": announced(tensors) if info is None else info})
    trainer.wait_until_sent()
    return reply


def is_refusing(http):
    reply = http.post("/v1/completions", json=ASK)
    return (reply.status_code, http.get("/health").status_code) == (503, 503) and "interrupted" in reply.text


def test_broadcast_weights_are_the_folders_and_refused_ones_change_nothing(
    http, omni, answers, folders, new, tmp_path
):
    old, version = trained.stored(folders[0]), omni.weight_version
    with joined(http, tmp_path) as trainer:
        http.post("/start_weight_update").raise_for_status()
        send(http, trainer, new).raise_for_status()
        assert http.post("/v1/completions", json=ASK).status_code == 503
        http.post("/finish_weight_update").raise_for_status()
        assert answer(http) == answers[1]
        assert http.get("/weight_info").json() == {"weight_version": str(version + 1)}

        send(http, trainer, old, info={}).raise_for_status()  # The last announcement, and a whole update.
        assert answer(http) == answers[0]
        wide = {name: tensor.double() for name, tensor in new.items()}
        send(http, trainer, wide, "single", announced(wide) | {"packed": False}).raise_for_status()
        assert answer(http) == answers[1]

        assert "no tensor 'stray'" in refusal(send(http, trainer, old | {"stray": torch.ones(3)}))
        assert answer(http) == answers[1]

        # Trainers finish an update whatever has happened to it.
        http.post("/start_weight_update").raise_for_status()
        send(http, trainer, dict([*old.items()][:3])).raise_for_status()
        assert "model.norm" in refusal(send(http, trainer, {"model.norm.weight": torch.ones(3)}))
        assert http.post("/finish_weight_update").status_code == 503 and is_refusing(http)
        http.post("/start_weight_update").raise_for_status()
        send(http, trainer, old).raise_for_status()
        http.post("/finish_weight_update").raise_for_status()
        assert answer(http) == answers[0]

        http.post("/start_weight_update").raise_for_status()
        send(http, trainer, dict([*new.items()][:3])).raise_for_status()
        trainer.die()
        until(lambda: is_refusing(http))


def test_a_trainer_that_dies_in_a_broadcast_frees_the_server_at_once(http, answers, new, tmp_path):
    with joined(http, tmp_path) as trainer, ThreadPoolExecutor(1) as pool:
        reply = pool.submit(http.post, "/update_weights", json={"update_info": announced(new)})
        trainer.broadcast(packed(new)[:3])
        trainer.wait_until_sent()
        trainer.die()
        assert reply.result(30).status_code == 409 and "trainer has gone" in reply.result().text
    assert answer(http) == answers[0]
    assert "init_weight_transfer_engine" in refusal(http.post("/update_weights", json={"update_info": {}}))


def test_an_older_vllms_trainer_and_one_that_stalls(omni, answers, new, tmp_path, monkeypatch):
    with (
        attached(omni, "tiny", weight_transfer=WeightTransfer(vllm_version="0.9.2")) as http,
        joined(http, tmp_path, by_id=True) as trainer,
    ):
        send(http, trainer, new, "whole").raise_for_status()
        assert answer(http) == answers[1]
        trainer.process.send_signal(signal.SIGSTOP)
        orchestrator = omni._engine.orchestrator
        monkeypatch.setattr(
            orchestrator, "deployment", replace(orchestrator.deployment, stage_init_timeout=1)
        )
        reply = http.post("/update_weights", json={"update_info": {}})
        assert reply.status_code == 409 and "stage_init_timeout" in reply.text
        assert answer(http) == answers[1]


@pytest.mark.parametrize(
    ("info", "cause"),
    [
        (None, "init_info is missing"),
        (GROUP, "master_address and master_port"),
        (GROUP | {"master_address": "127.0.0.1"}, "master_address and master_port"),
        (GROUP | {"nccl_unique_id_b64": "AAAA"}, "length >= 128"),
        (GROUP | {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 2}, "below world_size"),
        (GROUP | {"sparse": True}, "unknown field"),
    ],
)
def test_a_bad_group_is_refused(http, info, cause):
    assert cause in refusal(http.post("/init_weight_transfer_engine", json={"init_info": info}))


def test_the_routes_are_guarded(omni, http):
    assert (
        http.post("/shutdown_weight_transfer_engine", headers={"origin": "http://a.test"}).status_code == 403
    )
    with attached(omni, "tiny") as closed, attached(omni, "tiny", dev_mode=True) as without_nccl:
        assert {closed.post(path).status_code for path in ("/update_weights", "/reset_prefix_cache")} == {404}
        assert closed.get("/server_info").status_code == 404
        assert "--weight-transfer-config" in without_nccl.post("/update_weights").text
        config = without_nccl.get("/server_info?config_format=json").json()["vllm_config"]
        assert (config["weight_transfer_config"], config["lora_config"]) == (None, None)
        assert config["model_config"]["dtype"] == "torch.float32"
        assert without_nccl.post("/reset_prefix_cache?reset_external=true").json() == {"success": True}


@pytest.mark.skipif(ON_GPU, reason="It is about a CPU.")
def test_a_start_that_cannot_work_is_refused(omni, monkeypatch):
    monkeypatch.delenv("VLLM_NCCL_SO_PATH")
    transfer = WeightTransfer.parse('{"backend": "nccl", "vllm_version": "0.35.0rc1"}')
    settings = Settings(model="tiny", names=("tiny",), access=Access(), weight_transfer=transfer)
    with pytest.raises(ConfigError, match="needs a stage on a CUDA GPU"):
        build_app(omni._engine, settings)
    with pytest.raises(ConfigError, match="Set --api-key"):
        serve(settings, {}, "0.0.0.0", 0, "info")
    for text, cause in [('{"backend": "nccl"}', "pip show vllm"), ('{"backend": "ipc"}', "Invalid enum")]:
        with pytest.raises(ConfigError, match=cause):
            WeightTransfer.parse(text)
