"""The streams that are in the workers: what is sent for them, what comes back, their credits and clocks."""

import itertools
from collections.abc import Mapping

from msgspec.structs import replace

from omni_core.deployment import Deployment
from omni_core.errors import ListenerStalledError, OmniError, RequestTimeoutError
from omni_core.ipc.mailbox import Mailbox
from omni_core.ipc.messages import Abort, Add, Read
from omni_core.orchestrator.requests.admission import CUSHION_SECONDS
from omni_core.orchestrator.requests.balancer import Balancer
from omni_core.orchestrator.requests.lookahead import GRACE_SECONDS
from omni_core.orchestrator.requests.prefills import PREFILL_GRACE, PREFILL_PRIORITY
from omni_core.orchestrator.requests.state import DEFAULT_POLICY, Status, StreamState
from omni_core.outputs import Audio, Finished, Output
from omni_core.stage import UNBOUNDED

LOSS_SECONDS = 2
"""How long after a chunk was lost its sender's death may still be reported."""


class Running:
    """The request table calls it under its lock, and alone ends a stream."""

    def __init__(
        self, mailbox: Mailbox, balancer: Balancer, windows: Mapping[str, int], deployment: Deployment
    ) -> None:
        self.by_id: dict[int, StreamState] = {}
        self.prefills: set[StreamState] = set()
        """Those that are prefill-only."""
        self.sample_rate = 1
        self._mailbox, self._balancer = mailbox, balancer
        self._windows, self._deployment = windows, deployment
        self._ids = itertools.count()

    def __len__(self) -> int:
        return len(self.by_id)

    def streams(self) -> list[StreamState]:
        return list(self.by_id.values())

    def start(self, stream: StreamState, route: dict[str, int], traced: bool) -> None:
        """Send a stream's legs to its workers."""
        # Ids are given here, because workers must hear of requests in the order of their ids.
        stream.id, stream.route, stream.unfinished = next(self._ids), route, set(route)
        stream.status, stream.ends = Status.RUNNING, {}
        self.by_id[stream.id] = stream
        self._balancer.take(route)
        policy = DEFAULT_POLICY if stream.is_ahead else stream.policy
        paced = policy.live and any(stage in self._windows for stage in stream.stages[:-1])
        if policy.prefill_only:
            self.prefills.add(stream)
            priority, grace = PREFILL_PRIORITY, PREFILL_GRACE
        else:
            cushion = self._balancer.enter(stream, policy, paced)
            stream.cushion_samples = round(cushion * policy.live * policy.speed * self.sample_rate)
            priority = stream.rank[0]
            grace = GRACE_SECONDS if stream.is_ahead else cushion * (cushion == CUSHION_SECONDS)
        for worker in set(route.values()):
            legs = [
                replace(leg, worker=at, input=leg.input if at == worker else memoryview(b""))
                for leg, at in zip(stream.legs, route.values(), strict=True)
            ]
            add = Add(stream.id, priority, legs, traced, grace, paced, policy.prefill_only, policy.speed)
            add.lora, add.cache_salt = stream.lora, stream.cache_salt
            self._mailbox.send(worker, add)
        if stream.is_ahead:
            self.lift_credit(stream)

    def withdraw(self, stream: StreamState) -> None:
        """Abort it in the stages that have not finished."""
        del self.by_id[stream.id]
        self.prefills.discard(stream)
        workers = [stream.route[stage] for stage in stream.unfinished]
        self._balancer.load.subtract(workers)
        for worker in set(workers):
            self._mailbox.send(worker, Abort(stream.id))
        stream.unfinished = set()

    def arrived(self, stream: StreamState, stage: str, item: Output, now: float) -> None:
        """Count a stage's chunk or end. A stream that has output cannot be retried, and drops its legs."""
        if isinstance(item, Finished):
            stream.ends[stage] = now, item
            stream.unfinished.remove(stage)
            self._balancer.load[stream.route[stage]] -= 1
            if any(leg.stage == stage and leg.output for leg in stream.legs):
                stream.legs = []
        else:
            stream.unread[stage] += 1
            self._return_credits(stream, stage)
            stream.legs = []
            if isinstance(item, Audio):
                for admission in stream.admissions:
                    stream.is_buffering = admission.made(stream, len(item.samples) / self.sample_rate, now)
                if stream.is_buffering and stream.policy.speed > 1:  # It may be held back to its end.
                    stream.owed[stage] -= 1  # Its credit goes back before it is read.
                    self._mailbox.send(stream.route[stage], Read(stream.id, stage, 1))
        has_more_audio = stream.stages[-1] in stream.unfinished or stream.has_more
        # With a stage's credits used up, the audio that it is buffering for might never come.
        if not has_more_audio or (stream.is_buffering and self._is_unread(stream)):
            stream.is_buffering = False
            for admission in stream.admissions:
                admission.release(stream, has_more_audio)

    def read(self, stream: StreamState, stage: str) -> None:
        stream.unread[stage] -= 1
        stream.stalled = 0.0
        stream.owed[stage] += 1
        self._return_credits(stream, stage)

    def lift_credit(self, stream: StreamState) -> None:
        for stage, worker in stream.route.items():
            self._mailbox.send(worker, Read(stream.id, stage, UNBOUNDED))

    def age(self, stream: StreamState, seconds: float, is_paused: bool) -> OmniError | None:
        """Move its clocks on. Gives the error to end it with, if one has run out."""
        is_unread = self._is_unread(stream)
        for admission in stream.admissions:
            admission.set_idle(stream, is_paused or is_unread)
        stream.since_loss += seconds
        if not is_paused:
            stream.age += seconds
            stream.stalled += seconds * is_unread
        if stream.loss and stream.since_loss > LOSS_SECONDS:
            return stream.loss
        if stream.stalled > self._deployment.stall_timeout:
            return self.stall_error()
        if stream.age > (limit := self._deployment.request_timeout):
            return RequestTimeoutError(f"The request was aborted after {limit:g} s (request_timeout).")
        return None

    def stall_error(self) -> ListenerStalledError:
        limit = self._deployment.stall_timeout
        return ListenerStalledError(
            f"The request was aborted: its output lay unread for {limit:g} s (stall_timeout)."
        )

    def _is_unread(self, stream: StreamState) -> bool:
        """Whether a stage has run out of credit towards the caller."""
        unread = () if stream.is_ahead else stream.unread.items()
        return any(count + min(stream.owed[stage], 0) >= self._windows[stage] for stage, count in unread)

    def _return_credits(self, stream: StreamState, stage: str) -> None:
        """Credits wait until half of the window is used, which spares the worker a message for each chunk."""
        owed = stream.owed[stage]
        is_due = owed > 0 and 2 * (owed + stream.unread[stage]) >= self._windows[stage]
        if is_due and stage in stream.unfinished:
            self._mailbox.send(stream.route[stage], Read(stream.id, stage, stream.owed.pop(stage)))
