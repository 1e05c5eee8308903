import struct

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given, settings

from omni_connectors import OmniConnectorBase, PayloadError, create_connector
from omni_connectors.conformance.payloads import assert_same, assert_tensors, payloads, tensors

seeded = settings(derandomize=True, deadline=None)
serialize, deserialize = OmniConnectorBase.serialize_obj, OmniConnectorBase.deserialize_obj


@pytest.fixture(scope="module", params=[2**30, 0], ids=["inline", "pooled"])
def send(request):
    with (
        create_connector("shm", shm_threshold_bytes=request.param) as sender,
        create_connector("shm") as receiver,
    ):

        def send(data):
            ok, size, metadata = sender.put("a", "b", "key", data)
            received, got = receiver.get(
                "a", "b", "key", msgspec.msgpack.decode(msgspec.msgpack.encode(metadata))
            )
            assert (ok, got) == (True, size)
            return received

        yield send
        assert sender.health()["inline_puts" if request.param == 0 else "pooled_puts"] == 0


@seeded
@given(payloads())
def test_payloads_arrive_as_sent(send, payload):
    assert_same(send(payload), payload)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_tensors_arrive_as_sent_and_arrays_own_their_memory(send):
    cases = list(tensors("cpu"))
    assert_tensors(send([tensor for tensor, _ in cases]), cases)
    assert send(np.ones(3)).flags.owndata


@pytest.mark.parametrize(
    "value",
    [np.float32(1.5), np.float64(2), np.int8(-3), np.True_, np.str_("é"), np.str_(""), np.bytes_(b"")],
)
def test_numpy_scalars_keep_their_type(send, value):
    assert_same(send([value, np.arange(2)]), [value, np.arange(2)])


def test_lazy_tensors_arrive_with_their_values(send):
    number = torch.tensor([1 + 2j])
    sent = [number.conj(), number.conj().imag, torch.nn.Parameter(torch.ones(1)), torch.ones(1).expand(3)]
    with torch.device("meta"):
        got = send(sent)
    assert [tensor.tolist() for tensor in got] == [[1 - 2j], [-2], [1], [1, 1, 1]]


def cycle():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (object, "object is not plain data"),
        (lambda: np.array([None]), "dtype object"),
        (lambda: np.zeros(1, "i4,f4"), "one plain array per field"),
        (lambda: np.ma.masked_array([1], [True]), "MaskedArray"),
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.empty(1, device="meta"), "meta"),
        (lambda: 2**64, "serialize ints"),
        (lambda: "\ud800", "surrogates"),
        (cycle, "recursion"),
    ],
)
def test_what_cannot_be_sent_is_refused(send, make, cause):
    with pytest.raises(PayloadError, match=cause):
        send({"value": make()})
    assert send("next") == "next"


WIRE = serialize({"a": np.arange(3.0), "b": [torch.ones(2, 2), b"xyz", np.int8(1)]})


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_damaged_byte_raises_nothing_but_a_payload_error():
    refused = 0
    for position in range(len(WIRE)):
        for value in range(256):
            try:
                deserialize(WIRE[:position] + bytes([value]) + WIRE[position + 1 :])
            except PayloadError:
                refused += 1
    assert refused >= 12 * 255  # any change to the header, at the least


@pytest.mark.filterwarnings("ignore:.*quantized tensor")
@pytest.mark.parametrize(
    ("code", "dtype", "shape"),
    [
        (77, "|O", [1]),
        (77, "<f8", [2**40]),
        (77, "<f8", [-1, -1]),
        (79, "load", [1]),
        (79, "qint8", [8]),
        (80, "int8", [0]),
    ],
)
def test_a_layout_no_connector_writes_is_refused(code, dtype, shape):
    skeleton = msgspec.msgpack.encode(msgspec.msgpack.Ext(code, msgspec.msgpack.encode([dtype, shape])))
    with pytest.raises(PayloadError):
        deserialize(
            WIRE[:4] + struct.pack("<Q", len(skeleton)) + skeleton + bytes(-(12 + len(skeleton)) % 16 + 8)
        )


def test_bytes_written_without_alignment_are_still_read():
    skeleton = msgspec.msgpack.encode(msgspec.msgpack.Ext(77, msgspec.msgpack.encode(["<i2", [2]])))
    assert deserialize(b"OMN1" + struct.pack("<Q", len(skeleton)) + skeleton + b"\1\0\2\0").tolist() == [1, 2]
