"""CUDA tensors between two processes on one GPU."""

import os
import signal
import time

import psutil
import pytest
import torch

from omni_connectors import BufferFullError, PeerError, create_connector
from omni_connectors.channel.link import Link
from omni_connectors.conformance.ends import eventually, get, held, put
from omni_connectors.conformance.faults import files_of
from omni_connectors.conformance.payloads import assert_tensors, tensors
from omni_connectors.conformance.process import Process

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

WAYS = {"shm": "cuda_ipc", "nccl": "nccl", "nixl": "nixl"}
ONES = "put(torch.ones(size, device='cuda'))"


def start(**environment):
    # NCCL takes two ranks on one GPU only if it believes them to be on different machines.
    process = Process(**{"NCCL_HOSTID": os.urandom(8).hex()} | environment)
    process.start("import torch; torch.cuda.is_available() and torch.ones(1, device='cuda').item()")
    return process


def equip(process, name):
    process.run("connector = create_connector(name, **options)", name=name, options=options(name))
    return process


def options(name):
    return {"shm_threshold_bytes": 0} if name == "shm" else {"timeout_seconds": 30}


@pytest.fixture(scope="module")
def shared():
    with start() as process:
        process.hear()
        yield process


@pytest.fixture(params=WAYS)
def name(request):
    return request.param


@pytest.fixture
def local(name):
    with create_connector(name, **options(name)) as connector:
        yield connector


@pytest.fixture
def peer(shared, name):
    yield equip(shared, name)
    shared.run("connector.close()")


def echo(local, peer, data):
    return get(local, peer.run("put(get(metadata))", metadata=put(local, data)))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_gpu_tensors_arrive_on_the_gpu_by_the_named_way(local, peer, name):
    cases = [*tensors("cuda"), *tensors("cpu")]
    assert_tensors(echo(local, peer, [tensor for tensor, _ in cases]), cases)
    for size in (1, 3 * 10**6, 25 * 10**6, 5):  # the pool grows twice
        with torch.inference_mode(size == 25 * 10**6):
            sent = torch.randn(size, device="cuda")
            assert torch.equal(echo(local, peer, {"x": sent})["x"], sent)
    ways = local.health()["bytes_got_by"]
    assert ways[WAYS[name]] > 10**8 and "cuda_by_host" not in ways
    assert echo(local, peer, torch.empty(0, 3, device="cuda")).is_cuda
    assert held(local) == (0, 0)
    assert {entry.laddr[0] for entry in psutil.Process(peer.pid).net_connections()} <= {"127.0.0.1"}
    assert peer.run("start = time.process_time(); time.sleep(2); time.process_time() - start") < 0.02 * 2


def test_gpu_payloads_outlive_the_pools_growth_and_the_senders_overwriting(local, peer):
    places = []
    for number, size in enumerate((10, 10**7, 10**8)):
        tensor = torch.full((size,), number + 1, dtype=torch.uint8, device="cuda")
        places.append(put(local, tensor))
        tensor.zero_()
    assert peer.run("[get(places[n]).unique().item() for n in (2, 0, 1)]", places=places) == [3, 1, 2]


def test_gpu_payloads_within_one_process_and_past_the_bound(name):
    with create_connector(name, pool_bytes=2**20, **options(name)) as connector:
        with pytest.raises(BufferFullError, match="4000000 bytes of CUDA tensors"):
            put(connector, torch.ones(10**6, device="cuda"))
        got = get(connector, put(connector, torch.ones(9, device="cuda")))
        assert got.is_cuda and got.sum() == 9 and held(connector) == (0, 0)


def test_gpu_tensors_reach_a_receiver_without_a_gpu():
    with start(CUDA_VISIBLE_DEVICES="") as receiver:
        receiver.hear()
        for name, size in [*((name, 10**6) for name in (*WAYS, "zmq")), ("shm", 1)]:
            with create_connector(name) as local:
                metadata = put(local, torch.ones(size, device="cuda"))
                code = "got = get(metadata); [got.device.type, got.sum().item()]"
                assert equip(receiver, name).run(code, metadata=metadata) == ["cpu", size]


def test_gpu_tensors_that_travel_inline_arrive_on_the_gpu():
    with create_connector("shm") as connector:
        metadata = put(
            connector, [torch.ones(3, device="cuda"), torch.empty(0, device="cuda"), torch.ones(1)]
        )
        assert "inline" in metadata
        assert [tensor.is_cuda for tensor in get(connector, metadata)] == [True, True, False]
        assert get(connector, put(connector, torch.empty(0, device="cuda"))).is_cuda


def test_gpu_memory_is_borrowed_in_place_and_a_late_view_is_harmless():
    with start() as sender, create_connector("shm") as local:
        sender.hear()
        with local.borrow("a", "b", "key", equip(sender, "shm").run(ONES, size=10**8)) as (view, _):
            assert view.is_cuda and (view == 1).all()
        sender.run("put(torch.zeros(size, device='cuda'))")
        assert not view.any()
        sender.kill()
        eventually(lambda: not local.health()["peers"])
        assert view.add_(1).all()
        free = torch.cuda.mem_get_info()[0]
        del view
        eventually(lambda: torch.cuda.mem_get_info()[0] >= free + 4 * 10**8)


def test_gpu_transfers_go_on_after_a_peer_is_killed(local, peer, name, monkeypatch):
    before = set(os.listdir("/dev/shm"))
    with start() as sender, start() as receiver:
        for process in (sender, receiver):
            process.hear()
            assert echo(local, equip(process, name), torch.ones(9, device="cuda")).sum() == 9
        files = files_of(sender.pid) - files_of(os.getpid())

        metadata, ask = sender.run(ONES, size=2 * 10**8), Link.ask

        def kill_in_mid_transfer(link, verb, address, argument=None):
            answer = ask(link, verb, address, argument)
            if argument != "gloo":
                sender.kill()
            return answer

        if name == "shm":
            sender.kill()
        with monkeypatch.context() as patch, pytest.raises(PeerError) as raised:
            patch.setattr(Link, "ask", kill_in_mid_transfer)
            get(local, metadata)
        assert "timeout" not in str(raised.value)
        assert not [*filter(os.path.exists, files)]

        receiver.start(
            "say(0); get(metadata).numel()", metadata=put(local, torch.ones(2 * 10**8, device="cuda"))
        )
        receiver.hear()
        time.sleep(0.05)
        os.kill(receiver.pid, signal.SIGSTOP)
        assert echo(local, peer, torch.ones(9, device="cuda")).sum() == 9
    assert echo(local, peer, torch.ones(10**6, device="cuda")).sum() == 10**6
    torch.cuda.synchronize()  # no kernel still waits for the dead
    assert set(os.listdir("/dev/shm")) <= before
