"""Carries chunks, credits and endings between a worker's stages, other workers and the frontend."""

import time
import traceback
from collections import defaultdict
from collections.abc import Mapping

from omni_connectors import ConnectorError
from omni_core.errors import (
    InvalidRequestError,
    OverloadedError,
    RequestTimeoutError,
    StageError,
    UpstreamError,
)
from omni_core.ipc.connectors import Connectors
from omni_core.ipc.mailbox import Mailbox
from omni_core.ipc.messages import (
    ORCHESTRATOR,
    Abort,
    Add,
    Chunks,
    Credits,
    Failure,
    Fetched,
    Peer,
    Read,
    Report,
    decode_input,
)
from omni_core.ipc.stats import Meters
from omni_core.outputs import Chunk, Finished, FinishReason, Output
from omni_core.pipeline import Pipeline
from omni_core.stage import EDGE_WINDOW, OUTPUT_WINDOW, UNBOUNDED, Consumed, Job, Notice, Sent, Stage
from omni_core.worker.transfers import Hop, LostChunkError, Transfer, Transfers

PASSED_ON = (InvalidRequestError, OverloadedError, RequestTimeoutError, UpstreamError)
"""The errors of a stage that reach the caller as they are."""


class Router:
    def __init__(
        self, index: int, pipeline: Pipeline, stages: Mapping[str, Stage], mailbox: Mailbox, links: Connectors
    ) -> None:
        self.meters = Meters()
        self._index, self._stages, self._mailbox = index, stages, mailbox
        self._transfers = Transfers(index, pipeline, mailbox, links, self.meters, self)
        self._specs = {spec.name: spec for spec in pipeline.stages}
        self._jobs: dict[tuple[int, str], Job] = {}
        self._neighbours: dict[Job, tuple[Hop | None, Hop | None]] = {}
        self._newest = -1
        self._early = defaultdict[int, list[tuple[str, Sent | FinishReason, Transfer | None]]](list)
        self._outbox: list[tuple[Job, Notice]] = []
        self._report: list[tuple[int, str, Output | Failure]] = []
        self._credits: defaultdict[Hop, list[tuple[int, int]]] = defaultdict(list)

    def receive(self, message: object, sender: tuple[int, int]) -> None:
        """Handle a message. `sender` is an address and its incarnation."""
        match message:
            case Add():
                self._add(message)
            case Abort(request):
                self._abort(request)
            case Read(request, stage, count):
                if job := self._jobs.get((request, stage)):
                    job.output_credit += count
            case Credits(stage, counts):
                for request, count in counts:
                    self._credit(request, Hop(stage, self._index), count)
            case Chunks():
                self._transfers.take(sender, message)
            case Fetched():
                self._transfers.take_fetched()
            case Peer():
                self._transfers.meet(message)

    def flush(self) -> None:
        """Pass on all that the stages have said. One message goes to each destination."""
        while self._outbox:
            notices = self._outbox.copy()
            self._outbox.clear()
            for job, notice in notices:
                if job in self._neighbours:
                    self._route(job, notice)
        self._transfers.flush()
        while self._credits:
            (stage, worker), counts = self._credits.popitem()
            self._mailbox.send(worker, Credits(stage, counts))
        if self._report:
            self._mailbox.send(ORCHESTRATOR, Report(self._report))
            self._report = []

    def deliver(
        self, request: int, stage: str, item: Sent | FinishReason, transfer: Transfer | None = None
    ) -> None:
        """Give a stage a chunk from the one before it, or that one's end."""
        if request > self._newest:
            # It overtook the orchestrator's `Add`.
            self._early[request].append((stage, item, transfer))
        elif (job := self._jobs.get((request, stage))) and not job.has_ended:
            if job.timing.first_input is None:
                job.timing.first_input = time.monotonic() - job.arrival
            if transfer:
                transfer.charge(job, self.meters.tracing)
            try:
                if isinstance(item, Sent):
                    self._stages[stage].feed(request, item.payload)
                else:
                    self._stages[stage].end(request, item)
            except Exception as error:
                self.fail(request, stage, error)

    def fail(self, request: int, stage: str, error: Exception) -> None:
        """Fail a request here. The orchestrator then aborts it in the other workers."""
        self._abort(request)
        if kind := next((kind for kind in PASSED_ON if isinstance(error, kind)), None):
            failure = Failure(kind.__name__, str(error), getattr(error, "param", None))
        else:
            if not isinstance(error, StageError | ConnectorError):
                traceback.print_exception(error)
            cause = str(error) if isinstance(error, StageError) else f"{type(error).__name__}: {error}"
            message = f"Stage '{stage}' failed on this request: {cause}"
            failure = Failure("StageError", message, None, isinstance(error, LostChunkError))
        self._report.append((request, stage, failure))

    def _add(self, message: Add) -> None:
        request = self._newest = message.request
        self.meters.tracing = message.traced
        hops = [None, *(Hop(leg.stage, leg.worker) for leg in message.legs), None]
        early = self._early.pop(request, ())
        salt = message.cache_salt
        for before, leg, after in zip(hops, message.legs, hops[2:], strict=False):
            lora = message.lora if message.lora and leg.stage in message.lora.stages else None
            salt += lora.cache_key if lora else b""
            if leg.worker != self._index:
                continue
            spec = self._specs[leg.stage]
            job = Job(request, None, leg.sampling, message.priority, bool(before), bool(after), leg.output)
            job.paced, job.prefill_only, job.speed = message.paced, message.prefill_only, message.speed
            job.stage, job.outbox, job.send_credit = leg.stage, self._outbox, EDGE_WINDOW
            job.lora, job.cache_salt = lora, salt
            job.output_credit = OUTPUT_WINDOW[spec.output or "text"]
            if after and after.worker == self._index:
                job.sends_on_device = getattr(self._stages[after.stage], "takes_device_tensors", False)
            if message.grace:
                job.playing_until = job.arrival + message.grace
            self._jobs[request, leg.stage], self._neighbours[job] = job, (before, after)
            try:
                job.input = decode_input(leg.input, spec.input)
                self._stages[leg.stage].add(job)
            except Exception as error:
                return self.fail(request, leg.stage, error)
        for delivery in early:
            self.deliver(request, *delivery)

    def _abort(self, request: int) -> None:
        for name, stage in self._stages.items():
            if job := self._jobs.pop((request, name), None):
                del self._neighbours[job]
                stage.abort(request)

    def _route(self, job: Job, notice: Notice) -> None:
        before, after = self._neighbours[job]
        if job.timing.first_output is None and isinstance(notice, Sent | Chunk):
            job.timing.first_output = time.monotonic() - job.arrival
        if isinstance(notice, Sent):
            assert after
            self._pass_on(job, after, notice)
        elif isinstance(notice, Consumed):
            self._credit(job.id, before, notice.count)
        elif isinstance(notice, Exception):
            self.fail(job.id, job.stage, notice)
        else:
            self._report.append((job.id, job.stage, notice))
        if isinstance(notice, Finished):
            job.timing.work = self.meters.work_since(job.stage, job.arrival)
            notice.timing = job.timing  # Not a copy: its last chunks are yet to be shipped.
            del self._jobs[job.id, job.stage], self._neighbours[job]
            # The stage before may still be running, and nothing it sends from now on is held.
            self._credit(job.id, before, UNBOUNDED)
            if after:
                self._pass_on(job, after, notice.reason)

    def _credit(self, request: int, hop: Hop | None, count: int) -> None:
        if hop and hop.worker != self._index:
            self._credits[hop].append((request, count))
        elif hop and (job := self._jobs.get((request, hop.stage))):
            job.send_credit += count

    def _pass_on(self, job: Job, hop: Hop, item: Sent | FinishReason) -> None:
        if hop.worker == self._index:
            self.deliver(job.id, hop.stage, item)
        else:
            self._transfers.pack(job, hop, item)
