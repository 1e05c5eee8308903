import errno
import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from omni_connectors import (
    BufferFullError,
    PayloadError,
    PeerError,
    codec,
    create_connector,
)
from omni_connectors.channel import outbox as pool
from omni_connectors.conformance.ends import get, held, put

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the pool needs memfd")


@pytest.fixture
def shm():
    with create_connector("shm", shm_threshold_bytes=0, pool_bytes=2**20, ttl_seconds=100) as connector:
        yield connector


def test_the_threshold_picks_the_way():
    size = len(create_connector("shm").serialize_obj(bytes(50)))
    with create_connector("shm", shm_threshold_bytes=size) as connector:
        assert list(put(connector, bytes(49))) == ["inline"]
        assert held(connector) == (0, 0)
        assert list(put(connector, bytes(50))) == ["shm"]
        assert held(connector) == (1, 64)


def test_get_frees_the_space_and_the_same_memory_is_used_again(shm):
    places = set()
    for number in range(20):
        metadata = put(shm, np.full(100_000, number))
        assert (get(shm, metadata) == number).all()
        assert get(shm, metadata) is None
        places.add((metadata["shm"]["pool"], metadata["shm"]["offset"]))
    assert len(places) == 1
    assert held(shm) == (0, 0)
    assert (shm.health()["puts"], shm.health()["gets"]) == (20, 20)


def test_a_full_pool_names_the_size_and_harms_nothing(shm):
    first = put(shm, b"1" * 600_000)
    needed = len(shm.serialize_obj(bytes(600_000)))
    with pytest.raises(BufferFullError, match=f"Shared memory has no room for a payload of {needed} bytes"):
        put(shm, bytes(600_000))
    assert get(shm, first) == b"1" * 600_000
    assert get(shm, put(shm, bytes(600_000))) == bytes(600_000)


def test_the_number_of_waiting_payloads_is_bounded(shm):
    for _ in range(pool.SLOTS):
        last = put(shm, 1)
    with pytest.raises(BufferFullError, match="4096 unfetched"):
        put(shm, 2)
    assert get(shm, last) == 1
    assert get(shm, put(shm, 2)) == 2


@pytest.mark.parametrize("pool_exists", [False, True])
def test_memory_the_system_refuses_is_an_error_and_leaks_nothing(shm, monkeypatch, pool_exists):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if pool_exists:
        get(shm, put(shm, 1))
    descriptors = os.listdir("/proc/self/fd")
    with monkeypatch.context() as patch:
        patch.setattr(os, "posix_fallocate", refuse)
        with pytest.raises(BufferFullError, match=r"shared memory for a payload of 500\d+ bytes.*No space"):
            put(shm, bytes(500_000))
    assert (held(shm), os.listdir("/proc/self/fd")) == ((0, 0), descriptors)
    assert get(shm, put(shm, bytes(500_000))) == bytes(500_000)


def test_what_is_never_fetched_expires(shm, monkeypatch):
    now = time.monotonic()
    monkeypatch.setattr(time, "monotonic", lambda: now)
    old = put(shm, bytes(600_000))
    now += 60
    young = put(shm, "young")
    now += 60
    assert get(shm, old) is None
    put(shm, bytes(600_000))
    assert shm.health()["expired"] == 1
    assert get(shm, young) == "young"


@pytest.mark.parametrize("successor", [np.ones(9), "another layout"], ids=["same", "other"])
def test_a_payload_overwritten_during_the_read_is_absent(shm, monkeypatch, successor):
    decode, later = codec.decode, []

    def overtaken(*content, copy):
        shm.cleanup("key")
        later.append(put(shm, successor))
        return decode(*content, copy=copy)

    metadata = put(shm, np.zeros(9))
    with monkeypatch.context() as patch:
        patch.setattr(codec, "decode", overtaken)
        assert get(shm, metadata) is None
    assert np.array_equal(get(shm, later[0]), successor)


def test_damaged_metadata_is_an_error(shm):
    good = put(shm, "data")
    changes = [{"slot": -1}, {"size": 2**40}, {"size": 3}, {"offset": 1}, {"pid": "self"}]
    for metadata in [
        {},
        "text",
        {"zmq": 1},
        {"inline": b"junk"},
        *({"shm": good["shm"] | c} for c in changes),
    ]:
        with pytest.raises(PayloadError):
            get(shm, metadata)
    assert get(shm, good) == "data"


def test_a_descriptor_that_is_now_another_file_is_left_alone(shm, tmp_path):
    path = tmp_path / "other"
    path.write_bytes(b"mine")
    with path.open("r+b") as other, pytest.raises(PeerError, match="another file"):
        get(shm, {"shm": put(shm, 1)["shm"] | {"fd": other.fileno()}})
    assert path.read_bytes() == b"mine"


def test_close_frees_everything(shm):
    descriptors = os.listdir("/proc/self/fd")
    with shm:
        metadata = put(shm, 1)
        assert metadata["shm"]["pool"] in Path("/proc/self/maps").read_text()
    assert metadata["shm"]["pool"] not in Path("/proc/self/maps").read_text()
    assert os.listdir("/proc/self/fd") == descriptors
    with pytest.raises(PeerError, match="keep its connector open"):
        get(create_connector("shm"), metadata)


def test_without_memfd_everything_travels_inline(shm, monkeypatch):
    monkeypatch.delattr(os, "memfd_create")
    metadata = put(shm, bytes(2**21))
    assert list(metadata) == ["inline"]
    assert get(shm, metadata) == bytes(2**21)


@pytest.mark.parametrize("make", [np.ones, torch.ones])
def test_borrow_reads_the_senders_own_memory(shm, make):
    with create_connector("shm") as receiver:
        with receiver.borrow("a", "b", "key", put(shm, make(9))) as (view, _):
            assert view.tolist() == [1] * 9
        put(shm, make(9) * 2)
        assert view.tolist() == [2] * 9


def test_an_inline_payload_is_plain_and_can_be_read_again():
    with create_connector("shm") as connector:
        metadata = json.loads(json.dumps(put(connector, [b"\xff", np.arange(2)])))
        connector.discard("a", "b", "key", metadata)
        with connector.borrow("a", "b", "key", metadata, keep=True) as (data, _):
            assert data[0] == get(connector, metadata)[0] == b"\xff"
        with pytest.raises(PayloadError):
            get(connector, {"inline": metadata["inline"][:-4]})


def test_a_connector_that_is_dropped_frees_its_pool():
    connector = create_connector("shm", shm_threshold_bytes=0, ttl_seconds=float("inf"))
    metadata = json.loads(json.dumps(put(connector, 1), allow_nan=False))
    assert get(connector, metadata) == 1
    del connector
    assert metadata["shm"]["pool"] not in Path("/proc/self/maps").read_text()
