"""Calls between two ends of a link, here on one event loop."""

import asyncio
import socket
from typing import Any

import numpy as np
import pytest

from omni_core import EngineDeadError, InvalidRequestError, OmniError
from omni_core.ipc.messages import SMALL_BYTES, View
from omni_core.ipc.rpc import RpcPeer
from testing.toys.toy_engine import in_loop


class Notebook:
    def __init__(self):
        self.notes = []

    def note(self, arrays: list[np.ndarray], other: Any) -> None:
        self.notes.append((arrays, other))

    async def count(self) -> int:
        return len(self.notes)

    async def fail(self, is_expected: bool) -> None:
        raise InvalidRequestError("No.", "field") if is_expected else KeyError("a secret")

    async def hang(self) -> None:
        await asyncio.Event().wait()


def linked():
    (a, b), (c, d) = socket.socketpair(), socket.socketpair()
    ours, theirs = RpcPeer(a, c), RpcPeer(d, b)
    theirs.serve(notebook := Notebook())
    return ours, theirs, notebook


@in_loop
async def test_calls_run_in_order_with_their_arrays_and_views():
    ours, theirs, notebook = linked()
    sizes = [0, 3, SMALL_BYTES // 4, SMALL_BYTES // 4 + 1, 3 << 20]
    sent = [([np.arange(size, dtype=np.float32), np.ones((2, size)).T], bytes(4 * size)) for size in sizes]
    for number, (arrays, data) in enumerate(sent):
        (ours.send if number % 2 else ours.post)(Notebook.note, arrays, View(memoryview(data)))
    assert await ours.proxy(Notebook).count() == len(sent)
    for (arrays, data), (got, view) in zip(sent, notebook.notes, strict=True):
        assert view == data and all(one.flags.writeable and one.flags.aligned for one in got)
        for expected, array in zip(arrays, got, strict=True):
            np.testing.assert_array_equal(array, expected, strict=True)
    ours.close()
    await theirs.closed


@in_loop
async def test_an_error_reaches_the_caller_and_so_does_the_end_of_the_link():
    ours, theirs, _ = linked()
    with pytest.raises(InvalidRequestError, match="No") as refused:
        await ours.call(Notebook.fail, True)
    assert refused.value.param == "field"
    with pytest.raises(OmniError, match=r"^Internal error"):
        await ours.call(Notebook.fail, False)
    hanging = asyncio.ensure_future(ours.call(Notebook.hang))
    ours.send(Notebook.note, "no arrays", None)
    with pytest.raises(EngineDeadError):
        await hanging
    assert theirs.closed.done()
