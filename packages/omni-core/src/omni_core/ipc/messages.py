"""Everything that crosses a socket: tagged msgspec structs, never pickle."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec.msgpack import Ext

from omni_core import errors
from omni_core.adapters import AdapterFit, AdapterUse
from omni_core.deployment import Deployment
from omni_core.device.budget import MemoryBudget, MemoryDemand, Room
from omni_core.ipc.commands import Command, LoadAdapter
from omni_core.ipc.connectors import Node
from omni_core.ipc.shared_arrays import SharedArrays, mapped
from omni_core.ipc.stats import Heartbeat
from omni_core.outputs import FinishReason, Output
from omni_core.sampling import SamplingParams
from omni_core.stage import Usage
from omni_core.weight_manager import Provenance

T = TypeVar("T")
ORCHESTRATOR = -1
"""The orchestrator's address. Workers count from 0."""


class Launch(msgspec.Struct, kw_only=True):
    """What a worker is told on its standard input."""

    family: str
    files: dict[str, str]
    deployment: Deployment
    index: int = 0
    incarnation: int = 0
    stages: dict[str, int] = {}
    """The replica number of each stage that it hosts."""
    frontend: str = ""
    """The endpoint of the orchestrator's mailbox."""
    node: Node = Node()
    parent: int = 0
    neighbours: int = 1
    """Workers that share this machine's cores, itself included."""
    rooms: dict[str, Room] = {}
    """Each stage's room at the first start, which a restart keeps along with its budget."""


class _Tagged(msgspec.Struct, tag=True, array_like=True):
    pass


class StayAwake(_Tagged):
    """To any mailbox, which keeps it to itself: poll without sleeping, since a message will come soon."""

    seconds: float


# To a worker, from the orchestrator.


class Peer(_Tagged):
    """Where a worker's present incarnation is."""

    index: int
    incarnation: int
    endpoint: str
    machine: str


class Start(_Tagged):
    budgets: dict[str, MemoryBudget]
    provenance: dict[str, Provenance]
    """Where a restarted worker finds each stage's weights."""
    adapters: list[LoadAdapter] = []


class WireLeg(msgspec.Struct, array_like=True):
    stage: str
    input: memoryview
    """The encoded `Leg.input`, which decoding does not copy. Empty for the stages of other workers."""
    sampling: SamplingParams
    output: bool
    worker: int


class Add(_Tagged):
    request: int
    """The request's id. Ids only grow, which tells a chunk that is early from one that is late."""
    priority: int
    legs: list[WireLeg]
    traced: bool = False
    grace: float = 0.0
    """Seconds until its output is needed, during which live streams go first."""
    paced: bool = False
    prefill_only: bool = False
    speed: float = 1.0
    lora: AdapterUse | None = None
    cache_salt: bytes = b""


class Abort(_Tagged):
    request: int


class Read(_Tagged):
    """The caller has taken chunks of a stage's output."""

    request: int
    stage: str
    count: int


class Execute(_Tagged):
    """A command, which is answered by an `Ack` with this id."""

    id: int
    command: Command


class Exit(_Tagged):
    pass


# To a worker, from another.


class Chunks(_Tagged):
    """One step's traffic on an edge. The connector holds one payload for each of `requests`."""

    source: str
    target: str
    connector: str
    requests: list[int]
    key: str
    metadata: dict[str, Any] | None
    ends: list[tuple[int, FinishReason]]
    sent: float | None = None
    """When the connector had taken it. None between machines, whose clocks cannot be compared."""


class Fetched(_Tagged):
    """To a worker from itself: a payload has come in on another thread."""


class Credits(_Tagged):
    stage: str
    counts: list[tuple[int, int]]


# To the orchestrator.


class Loading(_Tagged):
    stage: str


class Placed(msgspec.Struct):
    need: MemoryDemand
    device: str
    dtype: str
    memory: str
    """The name of the GPU or machine whose memory it takes, equal for all that share it."""
    room: Room = Room()
    takes_adapters: bool = False


class Loaded(_Tagged):
    stages: dict[str, Placed]
    gpu_memory: dict[str, tuple[int, int, int]]
    """By `Placed.memory`: bytes free, bytes this worker's tensors hold, and the total."""
    host_memory: int
    peer: Peer


class Ready(_Tagged):
    lost: list[str]
    """Tensors that a restart could not bring back."""
    provenance: dict[str, Provenance]
    free: dict[str, int] = {}
    """The bytes left on each of its GPUs, by the device's name."""


class Fatal(_Tagged):
    stage: str
    cause: str
    traceback: str


class Failure(_Tagged):
    kind: str
    message: str
    param: str | None
    in_transit: bool = False
    """Whether a chunk could not be fetched, which may be the first sign of its sender's death."""

    def error(self) -> errors.OmniError:
        return getattr(errors, self.kind)(self.message, self.param)


class Report(_Tagged):
    """One step's output. An empty one is a sign of life."""

    items: list[tuple[int, str, Output | Failure]]
    heartbeat: Heartbeat | None = None


class Outcome(msgspec.Struct):
    """What a command did in one replica of a stage."""

    stage: str
    replica: int = 0
    error: str = ""
    refused: bool = False
    """Whether the error lies with the caller, and changed nothing."""
    freed_bytes: int = 0
    usage: Usage | None = None
    path: str = ""
    unknown: list[str] = []
    """The checked tensors, or the folder, that mean nothing to this stage."""
    lost: list[str] = []
    provenance: Provenance | None = None
    fit: AdapterFit | None = None


class Ack(_Tagged):
    id: int
    outcomes: list[Outcome]


ToWorker = Peer | Start | Add | Abort | Read | Execute | Exit | Chunks | Fetched | Credits
ToOrchestrator = Loading | Loaded | Ready | Fatal | Report | Ack


class Envelope(msgspec.Struct, array_like=True):
    sender: int
    incarnation: int
    body: ToWorker | ToOrchestrator | StayAwake


SMALL_BYTES = 16 << 10
LARGE_BYTES = 1 << 20
"""A larger array stays in the memory of its message, if that can be written. A video has tens of MB."""
INLINE, ATTACHED, SHARED = 0, 1, 2
"""Extension types, which hold bytes, the number of an attachment, or the address of a shared array. Other
bytes are decoded as a copy."""


class View:
    """Bytes that `decode` gives as a `memoryview` of their message, or of their attachment."""

    def __init__(self, data: memoryview) -> None:
        self.data = data.cast("B")


def _from_array(attachments: list[memoryview] | None, shared: SharedArrays | None, value: Any) -> Any:
    if isinstance(value, np.ndarray):
        data = np.ascontiguousarray(value).data
        return value.dtype.str, value.shape, View(data) if value.nbytes > SMALL_BYTES else data
    if not isinstance(value, View):
        raise NotImplementedError(f"{type(value).__name__} cannot be sent to another process")
    if shared and len(value.data) > LARGE_BYTES and (address := shared.add(value.data)):
        return Ext(SHARED, address)
    if attachments is None or len(value.data) <= SMALL_BYTES:
        return Ext(INLINE, value.data)
    attachments.append(value.data)
    return Ext(ATTACHED, b"%d" % (len(attachments) - 1))


def _to_array(attachments: Sequence[memoryview], kind: type, value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value
    dtype, shape, data = value
    array = np.frombuffer(data, dtype).reshape(shape)
    may_stay = array.nbytes > (SMALL_BYTES if attachments else LARGE_BYTES)  # An attachment has no more.
    return array if may_stay and array.flags.writeable and array.flags.aligned else array.copy()


def encode(
    value: Any, attachments: list[memoryview] | None = None, shared: SharedArrays | None = None
) -> bytes:
    """With `attachments`, larger arrays and views are put there uncopied, and `decode` must be given them.
    With `shared`, the largest are copied there, and it must stay open until `decode_input`."""
    return msgspec.msgpack.encode(value, enc_hook=partial(_from_array, attachments, shared))


def decode(
    data: bytes | memoryview | msgspec.Raw, kind: type[T], attachments: Sequence[memoryview] = ()
) -> T:
    def to_view(code: int, view: memoryview) -> memoryview:
        return attachments[int(bytes(view))] if code == ATTACHED else view

    return msgspec.msgpack.decode(data, type=kind, dec_hook=partial(_to_array, attachments), ext_hook=to_view)


def decode_input(data: memoryview, kind: type[T]) -> T:
    """A leg's input. No other message may name a shared array."""

    def to_view(code: int, view: memoryview) -> memoryview:
        return mapped(bytes(view)) if code == SHARED else view

    return msgspec.msgpack.decode(data, type=kind, dec_hook=partial(_to_array, ()), ext_hook=to_view)


def convert(value: Any, kind: Any) -> Any:
    """Give a payload from a connector its edge's type."""
    return msgspec.convert(value, kind, dec_hook=partial(_to_array, ()))
