"""Messages of every size arrive whole and in order, however far their reader is behind."""

import random
import select
import socket
import tempfile
import time
from contextlib import ExitStack, closing

import pytest

from omni_core.ipc.connectors import Node
from omni_core.ipc.frames import BUFFER_BYTES, LENGTH, READ_BYTES, FrameReader, FrameWriter
from omni_core.ipc.mailbox import Mailbox
from omni_core.ipc.messages import Loading, StayAwake
from omni_core.ipc.shortcut import MAX_BYTES


@pytest.mark.parametrize("seed", range(5))
def test_a_mailbox_keeps_each_senders_order_across_its_two_ways(seed):
    rng = random.Random(seed)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        receiver, *senders = (stack.enter_context(closing(Mailbox(Node(folder), n))) for n in range(3))
        sent, got = {1: [], 2: []}, {1: [], 2: []}

        def receive(timeout_ms):
            if envelope := receiver.receive(timeout_ms):
                got[envelope.sender].append(envelope.body.stage)

        for sender in senders:
            sender.connect(0, receiver.endpoint)
        for number in range(2000):
            size = rng.choices([0, MAX_BYTES - 20 + number % 20, 1 << 20], [90, 9, 1])[0]
            sent[address := rng.choice([1, 2])].append(text := f"{number}" + "x" * size)
            senders[address - 1].send(0, Loading(text))
            for _ in range(rng.randrange(4) * (number // 200 % 2)):
                receive(0)
        deadline = time.monotonic() + 60
        while sum(map(len, got.values())) < 2000 and time.monotonic() < deadline:
            receive(100)
        assert got == sent


def test_a_small_message_waits_for_no_thread():
    with tempfile.TemporaryDirectory() as folder, closing(Mailbox(Node(folder), 0)) as mailbox:
        mailbox.connect(0, mailbox.endpoint)
        for number in range(100):
            mailbox.send(0, Loading(str(number)))
            assert mailbox.receive(0).body.stage == str(number)


def test_a_mailbox_that_is_told_to_stay_awake_polls_and_then_sleeps_again(monkeypatch):
    with tempfile.TemporaryDirectory() as folder, closing(Mailbox(Node(folder), 0)) as mailbox:
        mailbox.connect(0, mailbox.endpoint)
        monkeypatch.setattr("os.sched_yield", lambda: mailbox.send(0, Loading("meanwhile")))
        assert mailbox.receive(1) is None
        mailbox.send(0, StayAwake(600))
        assert mailbox.receive(60_000) is None
        assert mailbox.receive(1).body == Loading("meanwhile")
        mailbox.send(0, StayAwake(0))
        assert mailbox.receive(1) is None and mailbox.receive(1) is None


@pytest.fixture
def link():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield FrameWriter(ours), FrameReader(theirs), ours


@pytest.mark.parametrize("seed", range(5))
def test_frames_keep_their_order_through_a_full_socket(link, seed):
    (writer, reader, _), rng, sent, got = link, random.Random(seed), [], []
    for _ in range(150):
        sizes = [rng.randrange(20), READ_BYTES - rng.randrange(20), 1 << 20, BUFFER_BYTES + 1]
        batch = [rng.randbytes(size) for size in rng.choices(sizes, [80, 17, 2, 1], k=rng.randrange(1, 4))]
        writer.write(batch)
        sent += batch
        if rng.random() < 0.3:
            got += reader.read()
    while len(got) < len(sent):
        assert select.select([reader.socket], [], [], 60)[0]
        got += reader.read()
    assert list(map(bytes, got)) == sent and not reader.has_ended


def test_a_frame_may_come_a_byte_at_a_time_and_half_of_one_is_dropped(link):
    (writer, reader, raw), got = link, []
    for byte in LENGTH.pack(3) + b"abc" + LENGTH.pack(0) + LENGTH.pack(2) + b"d":
        raw.send(bytes([byte]))
        got += reader.read()
    writer.close()
    assert list(map(bytes, got)) == [b"abc", b""] and not reader.read() and reader.has_ended


def test_a_writer_whose_reader_is_gone_drops_its_messages(link):
    writer, reader, raw = link
    writer.write([bytes(4 * BUFFER_BYTES)])
    reader.socket.close()
    writer.write([b"more"])
    writer.close()
    deadline = time.monotonic() + 60
    while raw.fileno() >= 0:
        assert time.monotonic() < deadline
        time.sleep(0.01)
