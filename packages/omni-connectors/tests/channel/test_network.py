"""The side channel, and what the three transports that use it do beyond the conformance suite."""

import os
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import psutil
import pytest
import zmq

from omni_connectors import ConnectorConfigError, ConnectorError, PayloadError, PeerError, create_connector
from omni_connectors.channel.link import Link
from omni_connectors.channel.server import Reply
from omni_connectors.conformance.ends import eventually, get, held, put
from omni_connectors.conformance.process import Process

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs nixl and abstract sockets")
every_transport = pytest.mark.parametrize("name", ["zmq", "nccl", "nixl"])


@pytest.fixture(scope="module")
def peer():
    with Process() as process:
        yield process


def offer(process, name, **options):
    code = "connector = create_connector(name, **options); put(np.ones(4 * 10**6))"
    return process.run(code, name=name, options=options)


def after_asking(monkeypatch, action):
    """Run `action` once the sender has agreed to a transfer."""
    ask, actions = Link.ask, [action]

    def ask_then_act(*arguments):
        answer = ask(*arguments)
        while actions:
            actions.pop()()
        return answer

    monkeypatch.setattr(Link, "ask", ask_then_act)


@every_transport
def test_the_bytes_take_the_named_transport(peer, name, monkeypatch):
    import nixl
    import torch.distributed as dist

    seen = dict.fromkeys(["zmq", "nccl", "nixl"], 0)

    def watch(way, owner, method, count):
        real = getattr(owner, method)

        def watched(*arguments, **keywords):
            result = real(*arguments, **keywords)
            seen[way] += count(arguments, result)
            return result

        monkeypatch.setattr(owner, method, watched)

    watch("zmq", zmq.Socket, "recv", lambda _, message: len(message))
    watch("nccl", dist.ProcessGroupGloo, "recv", lambda arguments, _: arguments[1][0].nbytes)
    watch("nixl", nixl.nixlAgent, "createXferReq", lambda arguments, _: arguments[2][0][1])
    with create_connector(name) as local:
        data, size = local.get("a", "b", "key", offer(peer, name))
        assert data.all() and local.health()["bytes_got_by"] == {"gloo" if name == "nccl" else name: size}
    assert seen.pop(name) >= size and sum(seen.values()) < size / 100


@every_transport
def test_a_sender_killed_once_the_transfer_has_begun_is_reported(name, monkeypatch):
    with Process() as sender, create_connector(name, timeout_seconds=3600) as local:
        assert get(local, offer(sender, name)).all()
        after_asking(monkeypatch, sender.kill)
        with pytest.raises(PeerError):
            get(local, sender.run("put(np.ones(10**7))"))
        eventually(lambda: local.health()["peers"] == 0)


@every_transport
def test_a_sender_that_stalls_in_mid_transfer_times_out_and_serves_again(peer, name, monkeypatch):
    with create_connector(name) as warm:  # so that no import runs against the short clock
        get(warm, offer(peer, name))
    metadata = peer.run("put(np.ones(4 * 10**6))")
    after_asking(monkeypatch, lambda: os.kill(peer.pid, signal.SIGSTOP))
    with create_connector(name, timeout_seconds=1) as local:
        try:
            with pytest.raises(PeerError, match=r"timeout|timed out"):
                get(local, metadata)
            eventually(lambda: local.health()["peers"] == 0)
        finally:
            os.kill(peer.pid, signal.SIGCONT)

        def recovered():
            try:
                return get(local, peer.run("put(5)")) == 5
            except PeerError:  # a busy machine may need more than the second
                return False

        eventually(recovered)


@every_transport
def test_a_payload_overwritten_in_mid_transfer_is_absent(peer, name, monkeypatch):
    metadata = offer(peer, name)
    after_asking(monkeypatch, lambda: peer.run("connector.cleanup('key'); put(np.zeros(4 * 10**6))"))
    with create_connector(name) as local:
        assert get(local, metadata) is None


@every_transport
def test_a_stopped_sender_delays_no_close(peer, name):
    with ThreadPoolExecutor(1) as thread, create_connector(name, timeout_seconds=3600) as local:
        assert get(local, offer(peer, name)).all()
        metadata = peer.run("put(1)")
        os.kill(peer.pid, signal.SIGSTOP)
        try:
            eventually(lambda: psutil.Process(peer.pid).status() == "stopped")
            waiting = thread.submit(get, local, metadata)
            time.sleep(0.1)
            local.close()
            with pytest.raises(ConnectorError, match="closed"):
                waiting.result(120)
        finally:
            os.kill(peer.pid, signal.SIGCONT)


@every_transport
def test_only_a_receiver_with_the_secret_is_served(peer, name):
    metadata = offer(peer, name, host="127.0.0.2", secret="right")
    assert metadata[name]["endpoint"].startswith("tcp://127.0.0.2:") and "right" not in str(metadata)
    for options in ({}, {"secret": "wrong"}):
        with create_connector(name, **options) as local, pytest.raises(PeerError, match="secrets differ"):
            get(local, metadata)
    with create_connector(name, secret="right") as local:
        assert get(local, metadata).all()


def test_a_port_is_used_and_a_successor_on_it_is_not_taken_for_the_sender():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with (
            create_connector("zmq", port=port) as sender,
            pytest.raises(ConnectorConfigError, match=str(port)),
        ):
            put(sender, 1)
    with create_connector("zmq") as local:
        with create_connector("zmq", port=port) as first:
            old = put(first, "old")
        with create_connector("zmq", port=port) as second:
            new = put(second, "new")
            with pytest.raises(PeerError, match="another connector"):
                get(local, old)
            assert (new["zmq"]["endpoint"], get(local, new)) == (f"tcp://127.0.0.1:{port}", "new")


def test_foreign_bytes_on_the_side_channel_harm_nothing():
    with create_connector("zmq", host="127.0.0.1") as local, zmq.Context() as context:
        metadata = put(local, "data")
        endpoint = metadata["zmq"]["endpoint"]
        with socket.create_connection(("127.0.0.1", int(endpoint.rsplit(":")[-1]))) as stranger:
            stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        request = msgspec.msgpack.encode(["dance", metadata["zmq"]])
        with context.socket(zmq.DEALER) as stranger:
            stranger.linger, stranger.rcvtimeo = 0, 120_000
            stranger.connect(endpoint)
            for frames in ([b""], [b"junk", b"more"], [request[:-3]], [request]):
                stranger.send_multipart(frames)
                assert msgspec.msgpack.decode(stranger.recv(), type=Reply).error
        for change in ({"size": 2**40}, {"offset": 1}):
            with pytest.raises(PayloadError):
                get(local, {"zmq": metadata["zmq"] | change})
        assert (get(local, metadata), held(local)) == ("data", (0, 0))


@pytest.mark.parametrize(
    ("answer", "cause"),
    [([b"junk"], "MessagePack|Expected"), ([msgspec.msgpack.encode(Reply(True)), b"short"], "sent 5 bytes")],
)
def test_a_foreign_or_truncated_answer_is_an_error(answer, cause):
    with create_connector("zmq") as local, zmq.Context() as context, context.socket(zmq.ROUTER) as server:
        server.linger, server.rcvtimeo = 0, 120_000
        endpoint = f"tcp://127.0.0.1:{server.bind_to_random_port('tcp://127.0.0.1')}"
        with ThreadPoolExecutor(1) as thread:
            fetch = thread.submit(get, local, {"zmq": put(local, 1)["zmq"] | {"endpoint": endpoint}})
            receiver, _ = server.recv_multipart()
            for message in answer:
                server.send_multipart([receiver, message])
            with pytest.raises(PeerError, match=cause):
                fetch.result(120)


def test_the_programs_default_group_is_left_alone(peer):
    script = """
        import torch, torch.distributed as dist
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        connector = create_connector("nccl")
        tensor = torch.from_numpy(get(metadata))
        dist.all_reduce(tensor)
        result = [tensor.tolist(), dist.get_world_size()]
        dist.destroy_process_group()
        result
    """
    with create_connector("nccl") as local:
        assert peer.run(script, metadata=put(local, np.arange(3))) == [[0, 1, 2], 1]


def test_a_process_that_leaves_its_connectors_open_ends_cleanly():
    with Process() as process:
        process.run("left = []")
        for name in ("zmq", "nccl", "nixl"):
            with create_connector(name) as local:
                code = "left.append(connector := create_connector(name)); get(put(0)); put(get(metadata))"
                assert get(local, process.run(code, name=name, metadata=put(local, 7))) == 7
        process.popen.stdin.close()
        assert process.popen.wait(120) == 0


@pytest.mark.parametrize("role", ["sender", "receiver"])
def test_gloo_lets_go_of_a_transfer_whose_peer_dies_halfway(role):
    def pairs():
        return {thread for thread in threading.enumerate() if thread.name == "omni-connector-pair"}

    size, before = 3 * 10**8, pairs()
    with create_connector("nccl", timeout_seconds=3600) as local, ThreadPoolExecutor(1) as thread:
        with Process() as victim:
            victim.run("connector = create_connector('nccl')")
            assert get(local, victim.run("put(get(metadata))", metadata=put(local, 1))) == 1
            metadata = (
                victim.run(f"put(np.ones({size}, 'u1'))")
                if role == "sender"
                else put(local, np.ones(size, "u1"))
            )
            receiver = psutil.Process(None if role == "sender" else victim.pid)
            begun = receiver.memory_info().rss + size // 20
            if role == "sender":
                fetch = thread.submit(get, local, metadata)
            else:
                fetch = thread.submit(victim.start, "kept = get(metadata)", metadata=metadata)
            eventually(lambda: receiver.memory_info().rss > begun)
        assert isinstance(fetch.exception(120), PeerError | None)
        eventually(lambda: pairs() <= before)


@every_transport
@pytest.mark.parametrize("kind", ["array", "tensor"])
def test_a_receiver_reuses_memory_only_once_nothing_refers_to_it(name, kind):
    import torch

    full = np.full if kind == "array" else torch.full
    with create_connector(name) as local:
        views = [
            get(local, put(local, full((10**5,), 1)))[5:][:1],
            memoryview(np.asarray(get(local, put(local, full((10**5,), 2))))),
        ]
        for number in range(3, 6):
            assert (get(local, put(local, full((10**5,), number))) == number).all()
        assert [int(view[0]) for view in views] == [1, 2]
