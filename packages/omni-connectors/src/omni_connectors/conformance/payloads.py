"""What is put arrives, and nothing else passes for it."""

import json
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from omni_connectors import ConnectorError, OmniConnectorBase, PayloadError
from omni_connectors.conformance.ends import Ends, get, held, put
from omni_connectors.conformance.process import Process

_Echo = Callable[[Any], Any]


def payloads() -> st.SearchStrategy[Any]:
    dtypes = npst.scalar_dtypes() | npst.byte_string_dtypes() | npst.unicode_string_dtypes()
    arrays = npst.arrays(dtypes, npst.array_shapes(min_dims=0, min_side=0, max_side=4))
    views = arrays.map(np.transpose) | arrays.filter(lambda array: array.ndim).map(lambda array: array[::-2])
    plain = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats(allow_nan=False)
    return st.recursive(
        plain | st.text() | st.binary() | arrays | views,
        lambda inner: (
            st.lists(inner, max_size=4) | st.dictionaries(st.text() | st.integers(0, 9), inner, max_size=4)
        ),
        max_leaves=8,
    )


def assert_same(got: Any, sent: Any) -> None:
    assert type(got) is type(sent)
    if isinstance(sent, np.ndarray):
        assert (got.dtype, got.shape, got.tobytes()) == (sent.dtype, sent.shape, sent.tobytes())
        assert got.flags.writeable and got.flags.aligned and got.flags.c_contiguous
    elif isinstance(sent, dict):
        assert_same([*got, *got.values()], [*sent, *sent.values()])
    elif isinstance(sent, list):
        for pair in zip(got, sent, strict=True):
            assert_same(*pair)
    else:
        assert got == sent


def tensors(device: str) -> Iterator[tuple[Any, bytes]]:
    """Every dense dtype in several layouts, each with the bytes that it holds."""
    torch = pytest.importorskip("torch")
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    for dtype in sorted((d for d in dtypes if not str(d).startswith(("torch.qint", "torch.quint"))), key=str):
        top = 2 if dtype == torch.bool else 256
        content = np.random.default_rng(0).integers(top, size=(4, 6, dtype.itemsize), dtype=np.uint8)
        tensor = torch.from_numpy(content).to(device).view(dtype)[..., 0]
        yield tensor.T, content.swapaxes(0, 1).tobytes()
        for at in (np.s_[:], np.s_[1, 2], np.s_[:0], np.s_[1:, ::2], np.s_[:1, 3]):
            yield tensor[at], content[at].tobytes()


def assert_tensors(got: list[Any], cases: list[tuple[Any, bytes]]) -> None:
    torch = pytest.importorskip("torch")
    for tensor, (sent, content) in zip(got, cases, strict=True):
        assert (tensor.dtype, tensor.shape, tensor.device) == (sent.dtype, sent.shape, sent.device)
        assert tensor.is_contiguous()
        assert bytes(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).tolist()) == content


class Payloads(Ends):
    @pytest.fixture
    def echo(self, local: OmniConnectorBase, peer: Process) -> _Echo:
        """There by `get`, and back."""
        return lambda data: get(local, peer.run("put(get(metadata))", metadata=put(local, data)))

    def test_payloads_arrive_as_sent(self, echo: _Echo, local: OmniConnectorBase, peer: Process) -> None:
        @settings(derandomize=True, deadline=None, database=None, max_examples=60)
        @given(payloads())
        def check(payload: Any) -> None:
            assert_same(echo(payload), payload)
            code = "with connector.borrow('a', 'b', 'key', metadata) as got: back = put(got[0])\nback"
            assert_same(get(local, peer.run(code, metadata=put(local, payload))), payload)

        check()
        assert held(local) == (0, 0)

    @pytest.mark.filterwarnings("ignore:ComplexHalf")
    def test_tensors_of_every_dtype_and_layout(
        self, echo: _Echo, local: OmniConnectorBase, peer: Process
    ) -> None:
        cases = list(tensors("cpu"))
        metadata = peer.run("put(get(metadata))", metadata=put(local, [tensor for tensor, _ in cases]))
        with local.borrow("a", "b", "key", metadata) as got:
            assert got
            assert_tensors(got[0], cases)
        assert_tensors(echo([tensor for tensor, _ in cases]), cases)

    def test_structs_convert_back(self, echo: _Echo) -> None:
        frame = msgspec.defstruct("Frame", [("request", int), ("samples", np.ndarray)], tag=True)
        got: Any = msgspec.convert(echo(frame(7, np.arange(3))), frame)
        assert (got.request, got.samples.tolist()) == (7, [0, 1, 2])

    def test_sizes_around_any_chunk_boundary(self, echo: _Echo) -> None:
        content = np.random.default_rng(0).integers(256, size=2**24 + 1, dtype=np.uint8)
        for size in [2**power - less for power in (16, 20, 21, 24) for less in (-1, 0, 32, 48)]:
            assert np.array_equal(echo(content[-size:]), content[-size:])

    def test_metadata_is_small_and_plain(self, local: OmniConnectorBase, peer: Process) -> None:
        ok, size, metadata = local.put("a", "b", "key", bytes(10**6))
        assert ok and 10**6 <= size < 10**6 + 1000 and len(json.dumps(metadata)) < 1000
        assert json.loads(json.dumps(metadata, allow_nan=False)) == metadata
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(metadata)) == metadata
        assert peer.run("connector.get('a', 'b', 'key', metadata)[1]", metadata=metadata) == size

    def test_neither_end_shares_memory_with_the_transport(
        self, local: OmniConnectorBase, peer: Process
    ) -> None:
        array = np.ones(10**5)
        first = put(local, array)
        array.fill(2)
        peer.run("first = get(metadata)", metadata=first)
        assert peer.run("[get(metadata).sum(), first.sum()]", metadata=put(local, array)) == [2e5, 1e5]

    def test_both_ends_fetch_at_once_in_any_order(self, local: OmniConnectorBase, peer: Process) -> None:
        order = random.Random(0).sample(range(40), 40)
        ours = [put(local, np.full(5000 * n + 1, n), str(n)) for n in range(40)]
        theirs = peer.run("[put(np.full(5000 * n + 1, n), str(n)) for n in range(40)]")
        peer.start("[get(places[n], str(n)).mean() for n in order]", places=ours, order=order[::-1])
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(lambda n: get(local, theirs[n], str(n)).mean(), order)) == order
        assert peer.hear() == order[::-1]

    def test_threads_share_a_connector(self, local: OmniConnectorBase) -> None:
        def exchange(number: int) -> bool:
            metadata = put(local, np.full(10_000, number), str(number))
            return bool((get(local, metadata, str(number)) == number).all())

        with ThreadPoolExecutor(4) as threads:
            assert all(threads.map(exchange, range(200)))
        assert held(local) == (0, 0)

    def test_what_cannot_be_sent_is_refused(self, echo: _Echo, local: OmniConnectorBase) -> None:
        for data in (object(), np.array([None])):
            with pytest.raises(PayloadError):
                put(local, [np.ones(9), data])
        assert (held(local), echo("next")) == ((0, 0), "next")

    def test_foreign_or_truncated_metadata_harms_nothing(
        self, local: OmniConnectorBase, peer: Process
    ) -> None:
        good = peer.run("put(np.arange(10**5))")
        foreign: Any
        same_keys: Any = dict.fromkeys(good, "junk"), {key: {} for key in good}
        for foreign in ({}, "text", [1], {"other": 1}, *same_keys):
            with pytest.raises(PayloadError):
                get(local, foreign)
        for damaged in _without_one_field(good):
            try:
                with local.borrow("a", "b", "key", damaged, keep=True) as got:  # the field may be spare
                    assert got is None or np.array_equal(got[0], np.arange(10**5))
            except ConnectorError:
                pass
        assert np.array_equal(get(local, good), np.arange(10**5))

    def test_foreign_or_truncated_bytes_are_an_error(self, local: OmniConnectorBase) -> None:
        whole = local.serialize_obj({"a": np.arange(3.0), "b": [b"xyz", np.int8(1)]})
        for content in [whole[:end] for end in range(len(whole))] + [whole + b"\0", b"GET / HTTP/1.1\r\n"]:
            with pytest.raises(PayloadError):
                local.deserialize_obj(content)


def _without_one_field(metadata: Any) -> Iterator[Any]:
    if isinstance(metadata, dict):
        for key, value in metadata.items():
            yield {name: kept for name, kept in metadata.items() if name != key}
            yield from (metadata | {key: less} for less in _without_one_field(value))
