import struct

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from omni_connectors import OmniConnectorBase, PayloadError, create_connector

seeded = settings(derandomize=True, deadline=None)
serialize, deserialize = OmniConnectorBase.serialize_obj, OmniConnectorBase.deserialize_obj

dtypes = npst.scalar_dtypes() | npst.byte_string_dtypes() | npst.unicode_string_dtypes()
arrays = npst.arrays(dtypes, npst.array_shapes(min_dims=0, min_side=0, max_side=4))
views = arrays.map(np.transpose) | arrays.filter(lambda array: array.ndim).map(lambda array: array[::-2])
plain = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats(allow_nan=False)
payloads = st.recursive(
    plain | st.text() | st.binary() | arrays | views,
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.text() | st.integers(0, 9), inner, max_size=4)
    ),
    max_leaves=8,
)
TORCH_DTYPES = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
DENSE_DTYPES = sorted(
    (d for d in TORCH_DTYPES if not str(d).startswith(("torch.qint", "torch.quint"))), key=str
)


@pytest.fixture(scope="module", params=[2**30, 0], ids=["inline", "pooled"])
def send(request):
    with (
        create_connector("shm", shm_threshold_bytes=request.param) as sender,
        create_connector("shm") as receiver,
    ):

        def send(data, then=lambda: None):
            ok, size, metadata = sender.put("a", "b", "key", data)
            then()
            received, got = receiver.get(
                "a", "b", "key", msgspec.msgpack.decode(msgspec.msgpack.encode(metadata))
            )
            assert (ok, got) == (True, size)
            return received

        yield send
        assert sender.health()["inline_puts" if request.param == 0 else "pooled_puts"] == 0


def assert_same(got, sent):
    assert type(got) is type(sent)
    if isinstance(sent, np.ndarray):
        assert (got.dtype, got.shape, got.tobytes()) == (sent.dtype, sent.shape, sent.tobytes())
        assert got.flags.writeable and got.flags.owndata
    elif isinstance(sent, dict):
        assert_same([*got, *got.values()], [*sent, *sent.values()])
    elif isinstance(sent, list):
        for pair in zip(got, sent, strict=True):
            assert_same(*pair)
    else:
        assert got == sent


@seeded
@given(payloads)
def test_payloads_arrive_as_sent(send, payload):
    assert_same(send(payload), payload)


@pytest.mark.parametrize(
    "value",
    [np.float32(1.5), np.float64(2), np.int8(-3), np.True_, np.str_("é"), np.str_(""), np.bytes_(b"")],
)
def test_numpy_scalars_keep_their_type(send, value):
    assert_same(send([value, np.arange(2)]), [value, np.arange(2)])


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", DENSE_DTYPES, ids=str)
def test_tensors_of_every_dtype_and_layout(send, dtype):
    size = dtype.itemsize
    content = np.random.default_rng(0).integers(
        2 if dtype == torch.bool else 256, size=(4, 6, size), dtype="u1"
    )
    tensor = torch.from_numpy(content).view(dtype)[..., 0]
    cases = [(tensor, content), (tensor.T, content.swapaxes(0, 1))]
    cases += [(tensor[at], content[at]) for at in (np.s_[1, 2], np.s_[:0], np.s_[1:, ::2], np.s_[:1, 3])]
    for sent, expected in cases:
        got = send(sent)
        assert (got.dtype, got.shape) == (dtype, sent.shape)
        assert got.untyped_storage().tolist() == expected.ravel().tolist()


def test_lazy_tensors_arrive_with_their_values(send):
    number = torch.tensor([1 + 2j])
    sent = [number.conj(), number.conj().imag, torch.nn.Parameter(torch.ones(1)), torch.ones(1).expand(3)]
    with torch.device("meta"):
        got = send(sent)
    assert [tensor.tolist() for tensor in got] == [[1 - 2j], [-2], [1], [1, 1, 1]]


class Frame(msgspec.Struct, tag=True, array_like=True):
    request: int
    samples: np.ndarray


def test_structs_convert_back(send):
    (frame,) = msgspec.convert(send([Frame(7, np.arange(3))]), list[Frame])
    assert (frame.request, frame.samples.tolist()) == (7, [0, 1, 2])


def test_the_sender_may_overwrite_its_data_on_return(send):
    array, tensor = np.ones(5), torch.ones(5)
    got = send([array, tensor], then=lambda: (array.fill(0), tensor.zero_()))
    assert [item.sum() for item in got] == [5, 5]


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


def test_every_truncation_and_any_surplus_is_an_error():
    for content in [WIRE[:end] for end in range(len(WIRE))] + [WIRE + b"\0", b"GET / HTTP/1.1\r\n"]:
        with pytest.raises(PayloadError, match="truncated or was not written by a connector"):
            deserialize(content)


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
    [(77, "|O", [1]), (77, "<f8", [2**40]), (77, "<f8", [-1, -1]), (79, "load", [1]), (79, "qint8", [8])],
)
def test_a_layout_no_connector_writes_is_refused(code, dtype, shape):
    skeleton = msgspec.msgpack.encode(msgspec.msgpack.Ext(code, msgspec.msgpack.encode([dtype, shape])))
    with pytest.raises(PayloadError):
        deserialize(WIRE[:4] + struct.pack("<Q", len(skeleton)) + skeleton + bytes(8))
