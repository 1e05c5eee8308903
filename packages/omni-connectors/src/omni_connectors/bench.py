"""How long a payload takes from one process to another, beside one `memcpy` of it in the same run."""

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from omni_connectors import (
    ConnectorConfigError,
    ConnectorError,
    OmniConnectorBase,
    PeerError,
    create_connector,
)
from omni_connectors.codec import import_torch


class Way(NamedTuple):
    connector: str
    options: dict[str, Any] = {}
    borrows: bool = False


WAYS = {
    "shm-borrow": Way("shm", borrows=True),
    "shm": Way("shm"),
    "zmq-ipc": Way("zmq"),
    "zmq-tcp": Way("zmq", {"host": "127.0.0.1"}),
    "nccl": Way("nccl"),
    "nixl": Way("nixl"),
}
SIZES = (1_000, 1_000_000, 8_000_000, 98_000_000)
_WARMUP = 3
_WAIT_SECONDS = 300


def run(
    ways: Sequence[str] = (), sizes: Sequence[int] = (), repeats: int = 20, cuda: bool = False
) -> dict[str, Any]:
    """`rows` of medians. Without `ways`, those that are not installed are left out and named in `skipped`."""
    if unknown := [way for way in ways if way not in WAYS]:
        raise ConnectorConfigError(f"There is no way named {unknown[0]!r}. Available: {', '.join(WAYS)}.")
    if repeats < 1 or not all(0 < size <= 10**9 for size in sizes):
        raise ConnectorConfigError("Give at least 1 repeat, and sizes from 1 to 1000000000 bytes")
    if cuda and not import_torch().cuda.is_available():
        raise ConnectorConfigError("There is no CUDA device: leave out --cuda")
    rows, skipped = [], {}
    for way in ways or WAYS:
        try:
            sender = create_connector(WAYS[way].connector, **WAYS[way].options)
        except ConnectorConfigError as error:
            if ways:
                raise
            skipped[way] = str(error)
            continue
        with sender, _receiver(way) as pipe:
            rows += [{"way": way, **_measure(sender, pipe, size, repeats, cuda)} for size in sizes or SIZES]
    return {"rows": rows, "skipped": skipped}


def render(report: dict[str, Any]) -> str:
    lines = [f"{'way':<12}{'bytes':>12}{'ms':>10}{'memcpy ms':>12}{'× memcpy':>10}  came by"]
    lines += [
        f"{row['way']:<12}{row['bytes']:>12,}{row['ms']:>10.3f}{row['memcpy_ms']:>12.4f}"
        f"{row['ratio']:>10.1f}  {row['came_by']}"
        for row in report["rows"]
    ]
    return "\n".join(lines + [f"Skipped {way}. {cause}" for way, cause in report["skipped"].items()])


def _measure(
    sender: OmniConnectorBase, pipe: Connection, size: int, repeats: int, cuda: bool
) -> dict[str, Any]:
    source: Any = np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)
    target: Any = source.copy()
    if cuda:
        source, target = (import_torch().from_numpy(array).cuda() for array in (source, target))
    copies, moves = [], []
    for turn in range(_WARMUP + repeats):
        mark = source[0] = source[-1] = turn % 256
        _finish(cuda)
        start = time.perf_counter()
        target[:] = source
        _finish(cuda)
        copied = time.perf_counter()
        pipe.send_bytes(json.dumps(sender.put("a", "b", "key", source)[2]).encode())
        answer = _hear(pipe)
        moves.append(time.perf_counter() - copied)
        copies.append(copied - start)
        if answer != [size, mark, mark]:
            raise PeerError(f"The receiver did not get what was sent: {answer}")
    pipe.send_bytes(b"null")
    move, copy = (1000 * statistics.median(times[_WARMUP:]) for times in (moves, copies))
    return {"bytes": size, "ms": move, "memcpy_ms": copy, "ratio": move / copy, "came_by": _hear(pipe)}


def _finish(cuda: bool) -> None:
    if cuda:
        import_torch().cuda.synchronize()


def _hear(pipe: Connection) -> Any:
    with contextlib.suppress(EOFError, ConnectionError):
        if pipe.poll(_WAIT_SECONDS):
            return json.loads(pipe.recv_bytes())
    raise PeerError("The receiving process has died or does not answer")


@contextlib.contextmanager
def _receiver(way: str) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_receive, args=(way, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        ours.close()
        process.join(10)
        process.kill()


def _receive(way: str, pipe: Connection) -> None:
    name, options, borrows = WAYS[way]
    os.environ["NCCL_HOSTID"] = "receiver"  # or NCCL would refuse two ranks on one GPU
    before: dict[str, int] = {}
    with create_connector(name, **options) as connector, contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            if (metadata := json.loads(pipe.recv_bytes())) is None:
                now = connector.health()["bytes_got_by"]
                pipe.send_bytes(json.dumps(max(now, key=lambda by: now[by] - before.get(by, 0))).encode())
                before = now
                continue
            arguments = "a", "b", "key", metadata
            with (
                connector.borrow(*arguments)
                if borrows
                else contextlib.nullcontext(connector.get(*arguments)) as got
            ):
                answer = got and [len(got[0]), int(got[0][0]), int(got[0][-1])]
            del got
            pipe.send_bytes(json.dumps(answer).encode())


def main() -> None:
    parser = argparse.ArgumentParser("python -m omni_connectors.bench", description=__doc__)
    parser.add_argument("--way", action="append", default=[], help=f"of {', '.join(WAYS)}; repeatable")
    parser.add_argument("--bytes", action="append", default=[], type=int, help="a payload's size; repeatable")
    parser.add_argument("--repeats", type=int, default=20, help="timed transfers of each size")
    parser.add_argument("--cuda", action="store_true", help="move a CUDA tensor, not a NumPy array")
    parser.add_argument("--json", action="store_true", help="print one JSON object, not a table")
    asked = parser.parse_args()
    try:
        report = run(asked.way, asked.bytes, asked.repeats, asked.cuda)
    except ConnectorError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    print(json.dumps(report) if asked.json else render(report))


if __name__ == "__main__":
    main()
