"""Everything that crosses a socket: tagged msgspec structs, never pickle."""

import threading
from typing import Any, Literal, TypeVar

import msgspec
import numpy as np
import zmq

from omni_core import errors
from omni_core.deployment import Deployment
from omni_core.outputs import Audio, Finished, FinishReason, Text
from omni_core.planner import Grant, Need
from omni_core.sampling import SamplingParams
from omni_core.stage import Usage

T = TypeVar("T")
FRONT = -1
"""The orchestrator's address. Workers count from 0."""


class Launch(msgspec.Struct):
    """What a worker is told on its standard input."""

    index: int
    incarnation: int
    parent: int
    folder: str
    family: str
    files: dict[str, str]
    deployment: Deployment
    hosts: dict[str, int]
    """The worker of every stage."""


class _Tagged(msgspec.Struct, tag=True, array_like=True):
    pass


# To a worker, from the orchestrator.


class Start(_Tagged):
    grants: dict[str, Grant]


class WireLeg(msgspec.Struct, array_like=True):
    stage: str
    input: bytes
    """Empty for the stages of other workers."""
    sampling: SamplingParams
    output: bool


class Add(_Tagged):
    request: int
    """Ids only grow, which tells a chunk that is early from one that is late."""
    priority: int
    legs: list[WireLeg]


class Abort(_Tagged):
    request: int


class Read(_Tagged):
    """The caller has taken chunks of a stage's output."""

    request: int
    stage: str
    count: int


class Command(_Tagged):
    id: int
    name: Literal["usage", "reset_caches", "pause", "resume", "start_profile", "stop_profile", "exit"]
    argument: str = ""


# To a worker, from another.


class Chunks(_Tagged):
    """One step's traffic on an edge. The connector holds one payload for each of `requests`."""

    source: str
    target: str
    requests: list[int]
    key: str
    metadata: dict[str, Any] | None
    ends: list[tuple[int, FinishReason]]


class Credits(_Tagged):
    stage: str
    counts: list[tuple[int, int]]


# To the orchestrator.


class Loading(_Tagged):
    stage: str


class Placed(msgspec.Struct):
    need: Need
    device: str
    dtype: str


class Loaded(_Tagged):
    stages: dict[str, Placed]
    gpu_memory: dict[str, tuple[int, int, int]]
    """By device: bytes free, bytes this worker's tensors hold, and the total."""


class Ready(_Tagged):
    pass


class Fatal(_Tagged):
    stage: str
    cause: str
    traceback: str


class Failure(_Tagged):
    kind: str
    message: str
    param: str | None

    def error(self) -> errors.OmniError:
        return getattr(errors, self.kind)(self.message, self.param)


class Report(_Tagged):
    """One step's output. An empty one is a sign of life."""

    items: list[tuple[int, str, Text | Audio | Finished | Failure]]


class Ack(_Tagged):
    id: int
    usage: dict[str, Usage] = {}
    path: str = ""
    error: str = ""


ToWorker = Start | Add | Abort | Read | Command | Chunks | Credits
ToFront = Loading | Loaded | Ready | Fatal | Report | Ack


class Envelope(msgspec.Struct, array_like=True):
    sender: int
    incarnation: int
    body: ToWorker | ToFront


def _from_array(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, np.ascontiguousarray(value).data
    raise NotImplementedError(f"{type(value).__name__} cannot be sent to another process")


def _to_array(kind: type, value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value
    dtype, shape, data = value
    return np.frombuffer(data, dtype).reshape(shape).copy()


def encode(value: Any) -> bytes:
    return msgspec.msgpack.encode(value, enc_hook=_from_array)


def decode(data: bytes, kind: type[T]) -> T:
    return msgspec.msgpack.decode(data, type=kind, dec_hook=_to_array)


def convert(value: Any, kind: Any) -> Any:
    """Give a payload from a connector its edge's type."""
    return msgspec.convert(value, kind, dec_hook=_to_array)


class Mailbox:
    """A process's sockets, in a folder only its user can enter. Sending never blocks: credits, not
    the sockets, bound what can be queued. Any thread may send; one receives."""

    def __init__(self, folder: str, address: int, incarnation: int = 0) -> None:
        self._folder, self._address, self._incarnation = folder, address, incarnation
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._context.sndhwm = self._context.rcvhwm = 0
        self._inbox = self._context.socket(zmq.PULL)
        self._inbox.bind(self._endpoint(address))
        self._peers: dict[int, zmq.Socket[bytes]] = {}
        self._lock = threading.Lock()

    def connect(self, address: int) -> None:
        self._peers[address] = self._context.socket(zmq.PUSH)
        self._peers[address].connect(self._endpoint(address))

    def send(self, address: int, body: ToWorker | ToFront) -> None:
        data = encode(Envelope(self._address, self._incarnation, body))
        with self._lock:
            if not self._context.closed:
                self._peers[address].send(data, zmq.NOBLOCK)

    def receive(self, timeout_ms: int) -> Envelope | None:
        return decode(self._inbox.recv(), Envelope) if self._inbox.poll(timeout_ms) else None

    def close(self) -> None:
        with self._lock:
            self._context.destroy(linger=0)

    def _endpoint(self, address: int) -> str:
        return f"ipc://{self._folder}/{'front' if address == FRONT else address}"
