"""Draining, the queue and slow clients, on a small app with no engine behind it."""

import asyncio
import json
import signal
import socket
import threading
from contextlib import contextmanager, suppress
from http.client import IncompleteRead

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from omni_entrypoints.server.http import connection, endpoint
from omni_entrypoints.server.http.drain import Drain
from omni_entrypoints.server.http.endpoint import HttpEndpoint, RequestSlots, send_events
from omni_entrypoints.server.http.errors import HttpError
from omni_entrypoints.server.http.sockets import SocketEndpoint
from testing.harness.serving import answer, hosted, posted, until

LARGE = 32 << 20


@contextmanager
def served(places=8, **timeouts):
    """Its requests wait until `server.go` is set."""
    go, seen = threading.Event(), []

    async def released():
        while not go.is_set():
            await asyncio.sleep(0.01)

    async def two_events():
        yield {"n": 1}
        await released()
        yield {"n": 2}

    async def handler(body, reply):
        path = reply.scope["path"]
        seen.append(path)
        if path == "/events":
            return await send_events(reply, two_events())
        if path == "/endless":
            await reply.start("audio/pcm", {})
            while True:
                await reply.write(bytes(1 << 16))
                await asyncio.sleep(0)
        if path == "/wait":
            await released()
        await reply.whole("text/plain", bytes(LARGE) if path == "/large" else b"done")

    drain = Drain(HttpEndpoint(handler, RequestSlots(places), lambda: 0), ["/probe"])
    with hosted(drain, **timeouts) as server:
        server.go, server.seen, server.drain = go, seen, drain
        yield server


def has_stopped(server):
    server.thread.join(30)
    return not server.thread.is_alive()


def test_a_drain_refuses_new_work_answers_probes_and_ends_with_the_last_request():
    with served(drain_timeout=600) as server:
        whole, stream = posted(server.port, "/wait"), answer(posted(server.port, "/events"))
        until(lambda: len(server.seen) == 2)
        server.handle_exit(signal.SIGTERM, None)
        late = answer(posted(server.port, "/now"))
        assert (late.status, late.headers["connection"]) == (503, "close")
        assert "shutting down" in json.load(late)["error"]["message"]
        assert answer(posted(server.port, "/probe")).read() == b"done"
        server.go.set()
        assert answer(whole).read() == b"done" and stream.read().endswith(b"[DONE]\n\n")
        assert has_stopped(server)


@pytest.mark.parametrize(
    ("timeout", "names"), [(0.2, ["SIGTERM"]), (600, ["SIGTERM", "SIGTERM"]), (600, ["SIGINT"])]
)
def test_what_is_left_at_the_end_of_a_drain_gets_an_error(timeout, names):
    with served(drain_timeout=timeout) as server:
        whole, stream = posted(server.port, "/wait"), answer(posted(server.port, "/events"))
        until(lambda: len(server.seen) == 2)
        for name in names:
            server.handle_exit(signal.Signals[name], None)
        assert answer(whole).status == 503
        with pytest.raises(IncompleteRead) as cut:
            stream.read()
        assert json.loads(cut.value.partial.rpartition(b"data: ")[2])["error"]["code"] == 503
        assert has_stopped(server)


def test_a_drain_waits_for_a_finished_reply_to_be_read():
    with served(drain_timeout=600) as server:
        response = answer(posted(server.port, "/large"))
        until(lambda: not server.drain.open)
        server.handle_exit(signal.SIGTERM, None)
        server.thread.join(2)
        assert len(response.read()) == LARGE and has_stopped(server)


def test_websockets_are_drained_too(caplog):
    async def echo(socket):
        await socket.send(await socket.receive(60))

    with hosted(Drain(SocketEndpoint(echo, RequestSlots(8), 60)), drain_timeout=600) as server:
        url = f"ws://127.0.0.1:{server.port}/"
        with connect(url, proxy=None) as polite, connect(url, proxy=None) as lingering:
            server.handle_exit(signal.SIGTERM, None)
            with pytest.raises(InvalidStatus, match="503"), connect(url, proxy=None):
                pass
            polite.send(b"bye")
            assert list(polite) == [b"bye"] and polite.close_code == 1000
            assert lingering.ping().wait(60) and server.thread.is_alive()
            server.handle_exit(signal.SIGTERM, None)
            with pytest.raises(ConnectionClosed, match="received 1012"):
                lingering.recv(60)
        server.thread.join(60)
        assert not server.thread.is_alive()
    assert not [record for record in caplog.records if record.exc_info]


def test_a_full_queue_answers_before_the_body_comes_and_a_disconnect_makes_room():
    with served(places=2) as server, posted(server.port, "/wait"):
        with posted(server.port, "/wait"):
            until(lambda: len(server.seen) == 2)
            refused = answer(posted(server.port, "/now", length=1000))
            assert (refused.status, refused.headers["retry-after"]) == (429, "1")
            assert "--max-num-requests" in json.load(refused)["error"]["message"]
        until(lambda: answer(posted(server.port, "/now")).status == 200)


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.sampled_from("abcd"), st.integers(0, 6))))
def test_a_claim_succeeds_exactly_when_it_fits(steps):
    room, held = RequestSlots(5), {}
    for holder, places in steps:
        held.pop(holder, None)
        if places and places + sum(held.values()) <= 5:
            room.claim(holder, places)
            held[holder] = places
            continue
        if places:
            with pytest.raises(HttpError) as refusal:
                room.claim(holder, places)
            assert refusal.value.status_code == (400 if places > 5 else 429)
        room.release(holder)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(connection, "TICK_SECONDS", 0.05)
    monkeypatch.setattr(connection, "HEAD_SECONDS", 1)
    monkeypatch.setattr(endpoint, "BODY_SECONDS", 0.3)
    with served(stall_timeout=0.3) as server:
        yield server


@pytest.mark.parametrize(
    ("opening", "drip", "reply"),
    [
        (b"", b"", b""),
        (b"POST /now HTTP/1.1\r\nname: ", b"a", b""),
        (b"POST /now HTTP/1.1\r\n\r\nPOST /now HTTP/1.1\r\nname: ", b"a", b"HTTP/1.1 200"),
        (b"POST /now HTTP/1.1\r\ncontent-length: 99999\r\n\r\n", b"a", b"HTTP/1.1 408"),
    ],
    ids=["silent", "headers", "second headers", "body"],
)
def test_a_slow_sender_is_cut_off(impatient, opening, drip, reply):
    heard = bytearray()

    def is_cut_off():
        try:
            client.sendall(drip)
            heard.extend(piece := client.recv(4096))
            return not piece
        except OSError as error:
            return isinstance(error, ConnectionError)

    with socket.create_connection(("127.0.0.1", impatient.port), timeout=0.05) as client:
        client.sendall(opening)
        until(is_cut_off)
    assert heard[:12] == reply


def test_endless_headers_are_refused():
    with served() as server, socket.create_connection(("127.0.0.1", server.port), timeout=30) as client:
        client.sendall(b"POST /now HTTP/1.1\r\nname: " + b"a" * connection.MAX_HEAD_BYTES)
        response = answer(client)
        assert (response.status, response.read()) == (400, b"The headers are over the limit of 64 KiB.")


@pytest.mark.parametrize("path", ["/endless", "/large"])
def test_a_stalled_reader_loses_its_request_and_its_socket_but_one_who_waits_does_not(impatient, path):
    waiting, stalled = posted(impatient.port, "/wait"), answer(posted(impatient.port, path))
    until(lambda: len(impatient.server_state.connections) == len(impatient.drain.open) == 1)
    with suppress(ConnectionError), pytest.raises(IncompleteRead):
        stalled.read()
    impatient.thread.join(1.5)
    impatient.go.set()
    assert answer(waiting).read() == b"done"
