"""Carries chunks, credits and endings between a worker's stages, other workers and the front."""

import itertools
import traceback
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from omni_connectors import ConnectorError, create_connector
from omni_core.errors import InvalidRequestError, StageError
from omni_core.messages import (
    FRONT,
    Abort,
    Add,
    Chunks,
    Credits,
    Failure,
    Launch,
    Mailbox,
    Read,
    Report,
    convert,
    decode,
)
from omni_core.outputs import Audio, Finished, FinishReason, Text
from omni_core.pipeline import Pipeline
from omni_core.stage import EDGE_WINDOW, OUTPUT_WINDOW, UNBOUNDED, Consumed, Job, Notice, Sent, Stage


@dataclass
class _Parcel:
    """What one flush sends along an edge that leaves the worker."""

    requests: list[int] = field(default_factory=list)
    payloads: list[Any] = field(default_factory=list)
    ends: list[tuple[int, FinishReason]] = field(default_factory=list)


class Router:
    def __init__(
        self, launch: Launch, pipeline: Pipeline, stages: Mapping[str, Stage], mailbox: Mailbox
    ) -> None:
        self._hosts, self._stages, self._mailbox = launch.hosts, stages, mailbox
        self._specs = {spec.name: spec for spec in pipeline.stages}
        self._jobs: dict[tuple[int, str], Job] = {}
        self._neighbours: dict[Job, tuple[str, str]] = {}
        self._newest = -1
        self._early: defaultdict[int, list[tuple[str, str, Any]]] = defaultdict(list)
        self._outbox: list[tuple[Job, Notice]] = []
        self._report: list[tuple[int, str, Text | Audio | Finished | Failure]] = []
        self._parcels: defaultdict[tuple[str, str], _Parcel] = defaultdict(_Parcel)
        self._credits: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
        self._keys = itertools.count()
        deployment = launch.deployment
        self._connector = create_connector(
            deployment.connector, shm_threshold_bytes=deployment.shm_threshold_bytes
        )
        for peer in set(launch.hosts.values()) - {launch.index}:
            mailbox.connect(peer)

    def receive(self, message: object) -> None:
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
                    self._credit(request, stage, count)
            case Chunks():
                self._unpack(message)

    def flush(self) -> None:
        """Pass on all that the stages have said. One message goes to each destination."""
        while self._outbox:
            notices = self._outbox.copy()
            self._outbox.clear()
            for job, notice in notices:
                if job in self._neighbours:
                    self._route(job, notice)
        while self._parcels:
            self._ship(*self._parcels.popitem())
        while self._credits:
            stage, counts = self._credits.popitem()
            self._mailbox.send(self._hosts[stage], Credits(stage, counts))
        if self._report:
            self._mailbox.send(FRONT, Report(self._report))
            self._report = []

    def _add(self, message: Add) -> None:
        request = self._newest = message.request
        names = ["", *(leg.stage for leg in message.legs), ""]
        early = self._early.pop(request, ())
        for before, leg, after in zip(names, message.legs, names[2:], strict=False):
            if leg.stage not in self._stages:
                continue
            spec = self._specs[leg.stage]
            job = Job(request, None, leg.sampling, message.priority, bool(before), bool(after), leg.output)
            job.stage, job.outbox, job.send_credit = leg.stage, self._outbox, EDGE_WINDOW
            job.output_credit = OUTPUT_WINDOW[spec.output or "text"]
            self._jobs[request, leg.stage], self._neighbours[job] = job, (before, after)
            try:
                job.input = decode(leg.input, spec.input)
                self._stages[leg.stage].add(job)
            except Exception as error:
                return self._fail(request, leg.stage, error)
        for stage, action, value in early:
            self._deliver(request, stage, action, value)

    def _abort(self, request: int) -> None:
        for name, stage in self._stages.items():
            if job := self._jobs.pop((request, name), None):
                del self._neighbours[job]
                stage.abort(request)

    def _fail(self, request: int, stage: str, error: Exception) -> None:
        """The front, on hearing of it, aborts the request in the other workers."""
        self._abort(request)
        if isinstance(error, InvalidRequestError):
            failure = Failure("InvalidRequestError", str(error), error.param)
        else:
            if not isinstance(error, StageError | ConnectorError):
                traceback.print_exception(error)
            cause = str(error) if isinstance(error, StageError) else f"{type(error).__name__}: {error}"
            failure = Failure("StageError", f"Stage '{stage}' failed on this request: {cause}", None)
        self._report.append((request, stage, failure))

    def _route(self, job: Job, notice: Notice) -> None:
        before, after = self._neighbours[job]
        if isinstance(notice, Sent):
            if after in self._stages:
                self._deliver(job.id, after, "feed", notice.payload)
            else:
                parcel = self._parcels[job.stage, after]
                parcel.requests.append(job.id)
                parcel.payloads.append(notice.payload)
        elif isinstance(notice, Consumed):
            self._credit(job.id, before, notice.count)
        elif isinstance(notice, Exception):
            self._fail(job.id, job.stage, notice)
        else:
            self._report.append((job.id, job.stage, notice))
        if isinstance(notice, Finished):
            del self._jobs[job.id, job.stage], self._neighbours[job]
            if before:  # It may still be running, and nothing it sends from now on is held.
                self._credit(job.id, before, UNBOUNDED)
            if after in self._stages:
                self._deliver(job.id, after, "end", notice.reason)
            elif after:
                self._parcels[job.stage, after].ends.append((job.id, notice.reason))

    def _credit(self, request: int, stage: str, count: int) -> None:
        if stage not in self._stages:
            self._credits[stage].append((request, count))
        elif job := self._jobs.get((request, stage)):
            job.send_credit += count

    def _deliver(self, request: int, stage: str, action: str, value: Any) -> None:
        if request > self._newest:
            self._early[request].append((stage, action, value))  # It overtook the orchestrator's `Add`.
        elif (job := self._jobs.get((request, stage))) and not job.failed:
            call: Callable[[int, Any], None] = getattr(self._stages[stage], action)
            try:
                call(request, value)
            except Exception as error:
                self._fail(request, stage, error)

    def _ship(self, edge: tuple[str, str], parcel: _Parcel) -> None:
        key, metadata = str(next(self._keys)), None
        if parcel.payloads:
            try:
                _, _, metadata = self._connector.put(*edge, key, parcel.payloads)
            except ConnectorError as error:
                parcel.ends = self._lose(parcel.requests, parcel.ends, edge[0], error)
                parcel.requests = []
        self._mailbox.send(self._hosts[edge[1]], Chunks(*edge, parcel.requests, key, metadata, parcel.ends))

    def _unpack(self, chunks: Chunks) -> None:
        ends = chunks.ends
        if chunks.requests:
            try:
                got = self._connector.get(chunks.source, chunks.target, chunks.key, chunks.metadata)
                if got is None:
                    raise StageError(f"a chunk from stage '{chunks.source}' was lost")
            except (ConnectorError, StageError) as error:
                ends = self._lose(chunks.requests, ends, chunks.target, error)
            else:
                kind = self._specs[chunks.source].sends
                for request, payload in zip(chunks.requests, got[0], strict=True):
                    self._deliver(request, chunks.target, "feed", convert(payload, kind))
        for request, reason in ends:
            self._deliver(request, chunks.target, "end", reason)

    def _lose(
        self, requests: list[int], ends: list[tuple[int, FinishReason]], stage: str, error: Exception
    ) -> list[tuple[int, FinishReason]]:
        """Fail the requests whose chunks did not get through. Their ends must not either."""
        lost = set(requests)
        for request in lost:
            self._fail(request, stage, error)
        return [end for end in ends if end[0] not in lost]
