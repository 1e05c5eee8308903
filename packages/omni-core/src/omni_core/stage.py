"""The stage protocol. A stage knows nothing of processes or sockets, so tests call it directly.

It is provisional. Most families need not implement it: a runner in `omni_core.runners` makes a model a stage.
"""

import tempfile
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import msgspec

from omni_core.adapters import AdapterUse
from omni_core.deployment import Deployment, StageOptions
from omni_core.device.budget import MemoryBudget, MemoryDemand, Room
from omni_core.outputs import Chunk, Finished, FinishReason, Output, StageTiming
from omni_core.sampling import SamplingParams

if TYPE_CHECKING:
    from omni_core.device.device import Device

__all__ = ["Job", "Stage", "StageContext", "Usage"]

EDGE_WINDOW = 256
"""Chunks of one request that may lie unconsumed between two stages."""
OUTPUT_WINDOW = {"text": 256, "audio": 8, "image": 256, "video": 256}
"""Chunks of one request that may lie unread by the caller."""
UNBOUNDED = 1 << 60


class Sent(msgspec.Struct):
    """A chunk for the next stage."""

    payload: Any


@dataclass(slots=True)
class Consumed:
    """Credit for the stage before."""

    count: int


Notice = Sent | Consumed | Output | Exception


@dataclass(slots=True, eq=False)
class Job:
    """One request as one stage sees it. All that the stage has to say goes into `outbox`."""

    id: int
    input: Any
    """The `Leg.input` that the processor planned."""
    sampling: SamplingParams = field(default_factory=SamplingParams)
    priority: int = 0
    """The request's priority. Lower goes first."""
    has_upstream: bool = False
    has_downstream: bool = False
    wants_output: bool = True
    """Whether the caller gets this stage's output."""
    send_credit: int = UNBOUNDED
    output_credit: int = UNBOUNDED
    outbox: list[tuple["Job", Notice]] = field(default_factory=list)
    stage: str = ""
    arrival: float = field(default_factory=time.monotonic)
    playing_until: float = 0.0
    """When the output so far will have been played, on the monotonic clock. 0 until the first `made`."""
    paced: bool = False
    """Whether the request is a live stream that is spoken while a thinker writes it, and so at its pace."""
    prefill_only: bool = False
    """Whether it only fills the caches with its prompt, and has no output. See `Processor.prefills`."""
    speed: float = 1.0
    """How many seconds of its audio the client plays each second."""
    failed: bool = False
    has_ended: bool = False
    """Whether it has finished or failed. It is then given no more input, even if some is on its way."""
    timing: StageTiming = field(default_factory=StageTiming)
    sends_on_device: bool = False
    """Whether chunks may hold tensors on the device, since the next stage is in this worker and has
    `takes_device_tensors` set."""
    lora: AdapterUse | None = None
    """The request's adapter, if this stage has a part of it. See `AdapterManager`."""
    cache_salt: bytes = b""
    """For the key of whatever is cached of this job. It covers the request's salt, and its adapter and scale
    if those change this stage or one before it."""

    @property
    def credit(self) -> int:
        """How many more chunks the stage may start making."""
        return min(self.send_credit, self.output_credit)

    @property
    def deadline(self) -> float:
        """When playback would run out of what this stage has made so far."""
        return self.playing_until or self.arrival

    def made(self, seconds: float) -> None:
        """Move the deadline on by the playing time of a new chunk."""
        self.playing_until = (self.playing_until or time.monotonic()) + seconds / self.speed

    def send(self, payload: Any) -> None:
        """Pass a chunk to the next stage, if the request goes on to one."""
        if self.has_downstream:
            self.send_credit -= 1
            self.outbox.append((self, Sent(payload)))

    def output(self, chunk: Chunk) -> None:
        """Pass a chunk to the caller, if the caller asked for this stage's output."""
        if self.wants_output:
            self.output_credit -= 1
            self.outbox.append((self, chunk))

    def consumed(self, count: int = 1) -> None:
        """Give the stage before this one credit for chunks that are no longer held."""
        self.outbox.append((self, Consumed(count)))

    def finish(
        self,
        reason: FinishReason,
        stop: int | str | None = None,
        tokens_in: int = 0,
        tokens_out: int = 0,
        stop_token: tuple[int, float] | None = None,
    ) -> None:
        """The stage has made all it will. `stop` is the token or string that ended it."""
        self.has_ended, seconds = True, time.monotonic() - self.arrival
        self.outbox.append((self, Finished(reason, stop, tokens_in, tokens_out, seconds, stop_token)))

    def fail(self, error: Exception) -> None:
        """End this request alone. The worker then aborts it in every stage, this one included."""
        self.failed = self.has_ended = True
        self.outbox.append((self, error))


class Usage(msgspec.Struct):
    """What a stage holds now, and what it has done since it started."""

    requests: int = 0
    slots: int = 0
    blocks: int = 0
    steps: int = 0
    preemptions: int = 0
    cache_hits: int = 0
    """Tokens served from the prefix cache, or pieces from an encoder's cache."""


@dataclass(frozen=True)
class StageContext:
    """What `StageSpec.build` is given."""

    name: str
    options: StageOptions
    device: "Device"
    scratch: str = field(default_factory=tempfile.gettempdir)
    """A folder for temporary files. In a worker it is private, and removed however the engine ends."""
    step_timeout: float = Deployment().step_timeout
    """The step deadline, for a stage in another process, whose hang the worker's heartbeat would hide."""
    sleep_mode: bool = False
    room: Room = field(default_factory=Room)


class Stage(Protocol):
    """A stage of a pipeline. An exception from `add`, `feed` or `end` fails that request; any other ends the
    worker. A stage whose memory is not all in `Device.memory` also has a `weight_manager`, and one that
    applies LoRA adapters an `adapter_manager`."""

    def load(self) -> MemoryDemand:
        """Load the weights, and say how much more memory the stage needs."""

    def start(self, budget: MemoryBudget) -> None:
        """Allocate caches and capture graphs."""

    def add(self, job: Job) -> None:
        """Take a request. If it `has_upstream`, `feed` and `end` follow."""

    def feed(self, request: int, payload: Any) -> None:
        """Take a chunk from the stage before."""

    def end(self, request: int, reason: FinishReason) -> None:
        """The stage before has sent its last chunk."""

    def abort(self, request: int) -> None:
        """Free all that the request holds. An unknown id does nothing."""

    def deadline(self) -> float | None:
        """The earliest `Job.deadline` among the work `launch` could start; None if there is none."""

    def launch(self) -> int | None:
        """Enqueue one bounded step. Never waits for the device. For the metrics, it may give the number
        of requests in the step, which is 0 if it made none."""

    def collect(self) -> bool:
        """Report the steps that have ended, and say whether any still runs. Never waits."""

    def reset_cache(self) -> None:
        """Forget all that was computed from the weights. No step is in flight, and a running request must go
        on without its KV cache, after a sleep or with new weights."""

    def usage(self) -> Usage: ...


@runtime_checkable
class SelfStepping(Protocol):
    """A stage that steps without being launched, as one in another process does. It is told of a halt, and
    keeps the watch on `step_timeout` itself."""

    def pause(self) -> None: ...

    def resume(self) -> None: ...
