"""The receiver's process. It joins a trainer's group, and lives as long as the trainer and the engine do."""

import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

import torch

from omni_core.errors import first_line
from omni_core.ipc.connectors import Connectors
from omni_core.ipc.messages import decode, encode
from omni_core.orchestrator.broadcast.nccl import ID_KEY, Communicator, unique_id
from omni_core.orchestrator.broadcast.protocol import Join, Receive, Report, lay_out
from omni_core.orchestrator.updates import BUCKET_BYTES, in_buckets, put_buckets

WATCH_SECONDS = 0.25
lending = threading.Lock()
"""Held while the workers may be reading this process's memory."""


def _leave_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(WATCH_SECONDS)
    os._exit(1)


def _leave_with_trainer(store: Any) -> None:
    """The store is served by the trainer's process. NCCL itself may never notice that it has gone."""
    with suppress(RuntimeError):
        while True:
            store.check([ID_KEY])
            time.sleep(WATCH_SECONDS)
    with lending:
        os._exit(0)


def _join(join: Join) -> Communicator:
    info, id = join.info, join.info.nccl_unique_id_b64
    if id is None:
        timeout = timedelta(seconds=join.deployment.stage_init_timeout)
        distributed: Any = torch.distributed
        store = distributed.TCPStore(info.master_address, info.master_port, info.world_size, timeout=timeout)
        id = unique_id(store.get(ID_KEY))
        threading.Thread(target=_leave_with_trainer, args=[store], daemon=True).start()
    return Communicator(id, info.rank_offset, info.world_size, torch.device(join.device))


def _tensors(group: Communicator, update: Receive, sizes: list[int]) -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor, as soon as its last byte has come."""
    info, (starts, spans) = update.info, lay_out(sizes, update.packing, update.buffer_bytes)
    broadcasts, first, end, received = iter(spans), 0, 0, torch.empty(0)
    described = zip(info.names, info.dtype_names, info.shapes, starts, sizes, strict=True)
    for name, dtype, shape, start, size in described:
        tensor, done = torch.empty(size, dtype=torch.uint8, device=group.device), 0
        while done < size:
            if start + done >= end:
                first, end = next(broadcasts)
                del received  # So that two buffers are never held.
                received = group.receive(end - first, info.src)
            count, offset = min(size, end - start) - done, start + done - first
            tensor[done : done + count] = received[offset : offset + count]
            done += count
        yield name, tensor.view(getattr(torch, dtype)).view(shape) if size else tensor.new_empty(shape)


def _serve(link: Connection) -> None:
    join = decode(link.recv_bytes(), Join)
    threading.Thread(target=_leave_with_parent, args=[join.parent], daemon=True).start()
    group, links = _join(join), Connectors(join.deployment, join.node)
    while True:
        link.send_bytes(encode(Report()))
        update = decode(link.recv_bytes(), Receive)
        types = zip(update.info.dtype_names, update.info.shapes, strict=True)
        sizes = [getattr(torch, dtype).itemsize * math.prod(shape) for dtype, shape in types]
        largest = min(sum(sizes), max(BUCKET_BYTES, *sizes))
        for bucket in put_buckets(links, in_buckets(_tensors(group, update, sizes)), largest, len(sizes)):
            with lending:
                link.send_bytes(encode(Report(bucket)))
                link.recv_bytes()
        torch.cuda.empty_cache()


def main() -> None:
    link = Connection(int(sys.argv[1]))
    try:
        _serve(link)
    except Exception as error:
        with suppress(OSError):
            link.send_bytes(encode(Report(error=first_line(error))))
    os._exit(1)


main()
