"""The engine's lifecycle: what is paused, what is asleep, and whether the weights are complete."""

import contextlib
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import Literal

import msgspec

from omni_core.errors import InvalidRequestError
from omni_core.ipc.commands import BeginUpdate, Command, Commit, ResetCaches, Sleep, Wake
from omni_core.ipc.connectors import Connectors
from omni_core.ipc.messages import Outcome
from omni_core.orchestrator.requests.gate import Gate
from omni_core.orchestrator.requests.remote import EngineStatus
from omni_core.orchestrator.requests.state import Version
from omni_core.orchestrator.updates import Run, Source, WeightUpdate, failed, send_weights
from omni_core.orchestrator.workers.handle import Phase, Worker
from omni_core.orchestrator.workers.supervisor import Supervisor
from omni_core.weight_manager import Tag

Mode = Literal["abort", "wait", "keep"]
WakeTag = Literal["weights", "kv_cache", "scheduling"]
State = Literal["ready", "paused", "asleep", "updating", "needs_weights", "restarting", "dead"]
Stages = frozenset[str] | None
"""A set of stage names, or None for all stages."""
MEMORY: tuple[Tag, ...] = ("weights", "kv_cache")


class StageHealth(msgspec.Struct):
    stage: str
    replica: int
    state: State
    restarts: int
    cause: str
    """The cause of its worker's last death."""


class Health(msgspec.Struct):
    serving: bool
    """Whether every stage has a replica that is alive and has its weights."""
    stages: list[StageHealth]


class Lifecycle:
    """Pause, sleep, wake and weight updates. Calls block, and run one at a time. One that raises has changed
    nothing; one that returns a failed outcome leaves the engine refusing requests, and can be repeated."""

    def __init__(
        self,
        supervisor: Supervisor,
        weights: WeightUpdate,
        links: Connectors,
        stages: frozenset[str],
        fixed: frozenset[str] = frozenset(),
    ) -> None:
        """No update writes the weights of the `fixed` stages, even if their tensors have the same names."""
        self._supervisor, self._requests = supervisor, supervisor.requests
        self.links, self._all, self._fixed = links, stages, fixed
        self._timeout = links.deployment.stage_init_timeout
        self._paused: frozenset[str] = frozenset()
        self._asleep: dict[str, frozenset[WakeTag]] = dict.fromkeys(stages, frozenset())
        self.weights = weights
        self.watchers: list[Callable[[], None]] = []
        """Callbacks for when `status` may have changed."""
        self._reject_reason = ""
        self._lock = threading.Lock()  # Whoever holds it waits only for what has a deadline.

    @property
    def version(self) -> Version:
        return self._requests.version

    @property
    def is_paused(self) -> bool:
        return bool(self._paused)

    @property
    def is_sleeping(self) -> bool:
        return any(self._asleep.values())

    def status(self) -> EngineStatus:
        may_change = self.is_paused or self.is_sleeping or self._lock.locked()
        reason = str(self._supervisor.error or self._reject_reason)
        loras = self._requests.adapters.infos
        return EngineStatus(self.version, self.weights.count, may_change, reason, loras)

    def pause(self, mode: Mode, clear_cache: bool, stages: Stages = None) -> None:
        with self._transition():
            self._apply(hold=stages or self._all)
            self._end_requests(mode, stages or self._all)
            self._paused |= stages or self._all
            if clear_cache:
                self._apply()
                self._supervisor.command(ResetCaches())

    def resume(self, stages: Stages = None) -> None:
        with self._transition():
            self._paused -= stages or self._all

    def sleep(self, level: Literal[0, 1, 2], mode: Mode, stages: Stages = None) -> list[Outcome]:
        stages = stages or self._all
        with self._transition():
            if level:
                self._require_sleep_mode(stages)
                self._apply(reject_reason="The engine is falling asleep. Call wake_up first.")
            else:
                self._apply(hold=stages)
            self._end_requests(mode, stages, frees_memory=level > 0)
            awake = {stage: self._asleep[stage] for stage in stages if self._asleep[stage].isdisjoint(MEMORY)}
            if level == 0:
                self._asleep |= dict.fromkeys(awake, frozenset(["scheduling"]))
                return []
            with self._supervisor.no_restarts():
                self._asleep |= dict.fromkeys(stages, frozenset(MEMORY))
                self._apply()
                outcomes = self._command(Sleep([*stages], level=level))
                if self.weights.status == "open" and level == 2:
                    self.weights.status = "broken"
                if refusal := next((outcome.error for outcome in outcomes if outcome.refused), ""):
                    self._wake(frozenset(awake), MEMORY)
                    self._asleep |= {stage: tags for stage, tags in awake.items() if not self._asleep[stage]}
                    raise InvalidRequestError(refusal)
                return outcomes

    def wake(self, tags: Collection[WakeTag] | None = None, stages: Stages = None) -> list[Outcome] | None:
        """Wake the stages' `tags`. Returns None if they are awake already."""
        tags = tags or (*MEMORY, "scheduling")
        with self._transition():
            due = frozenset(stage for stage in stages or self._all if self._asleep[stage].intersection(tags))
            if not due:
                return None
            with self._supervisor.no_restarts(revive=due):
                return self._wake(due, tags)

    def start_update(self) -> None:
        with self._transition(), self._updating():
            self._begin()
            self._require_open()

    def update(self, source: Source, owners: Stages = None) -> list[Outcome]:
        """Send weights. Outside `start_update` and `finish_update`, this is a whole update."""
        owners = (owners or self._all) - self._fixed
        with self._transition():
            if self.weights.status in ("open", "broken"):
                self._require_open()
                return self._send(source, owners, lambda: None)
            self.weights.require_redo(source, owners)
            with self._updating():
                outcomes = self._send(source, owners, self._begin)
                if not failed(outcomes):
                    outcomes = self._finish(None)
                self.weights.status = "failed" if self.weights.status else ""
                return outcomes

    def interrupt_update(self) -> None:
        """The open update's sender has failed. If it wrote anything, it can only be redone."""
        with self._transition():
            self.weights.interrupt()

    def finish_update(self, version: Version | None) -> list[Outcome]:
        with self._transition():
            self._require_open()
            self.weights.require_redo()
            return self._finish(version)

    @contextlib.contextmanager
    def all_workers(self, revive: bool = True) -> Iterator[Run]:
        """A context for a change that every worker must see, while requests go on. With `revive`, dead
        workers are restarted first, unless they are asleep."""
        with self._transition():
            due = self._all - self._supervisor.dormant if revive else frozenset()
            with self._supervisor.no_restarts(due):
                yield self._command

    def health(self) -> Health:
        stages = [
            StageHealth(name, replica, self._state(name, worker), worker.incarnation, worker.cause)
            for worker in self._supervisor.workers
            for name, replica in worker.placement.stages.items()
        ]
        fit = {one.stage for one in stages if one.state not in ("needs_weights", "restarting", "dead")}
        return Health(fit == self._all, stages)

    def _state(self, stage: str, worker: Worker) -> State:
        if self._supervisor.is_over or worker.phase is Phase.GIVEN_UP:
            return "dead"
        if worker.phase is not Phase.UP:
            return "restarting"
        if self.weights.status == "open":
            return "updating"
        if self._asleep[stage]:
            return "asleep"
        if self.weights.status or worker.lost:
            return "needs_weights"
        return "paused" if stage in self._paused else "ready"

    @contextlib.contextmanager
    def _transition(self) -> Iterator[None]:
        try:
            with self._lock:
                self._supervisor.require_running()
                try:
                    yield
                finally:
                    if not self._supervisor.is_over:
                        self._apply()
        finally:
            self._announce()

    def _announce(self) -> None:
        for watcher in list(self.watchers):
            watcher()

    def _apply(self, hold: frozenset[str] = frozenset(), reject_reason: str = "") -> None:
        """Apply the state to the request table and the workers. The arguments are for a change under way."""
        sleepers = frozenset(stage for stage, tags in self._asleep.items() if tags)
        freed = frozenset(stage for stage in sleepers if self._asleep[stage].intersection(MEMORY))
        paused, fail_reason = self._paused | sleepers, self.weights.fail_reason
        if paused and (fail_reason or any(worker.lost for worker in self._supervisor.workers)):
            paused = self._all  # No part of a request that is kept may run on weights that are incomplete.
        reject_reason = reject_reason or ("" if paused else fail_reason)
        if freed:
            tags = sorted({tag for stage in freed for tag in self._asleep[stage]})
            hold, reject_reason = self._all, f"The engine is asleep ({', '.join(tags)}). Call wake_up first."
        self._supervisor.dormant = self._all if self.weights.status == "open" else freed
        self._reject_reason = reject_reason
        self._announce()
        self._requests.set_gate(Gate(paused | hold, paused, reject_reason, fail_reason))
        self._supervisor.halt(paused)

    def _end_requests(self, mode: Mode, stages: frozenset[str], frees_memory: bool = False) -> None:
        if mode == "abort":
            # While any stage's memory is freed, no queued request is dispatched.
            self._requests.abort_all(stages, frees_memory or stages == self._all)
        while mode == "wait" and self._requests.busy(stages):  # Each request has its own deadline.
            time.sleep(0.01)

    def _command(self, command: Command) -> list[Outcome]:
        return self._supervisor.command(command, self._timeout)

    def _wake(self, stages: frozenset[str], tags: Collection[WakeTag]) -> list[Outcome]:
        outcomes = self._command(Wake([*stages], tags=[tag for tag in MEMORY if tag in tags]))
        after = self._asleep | {
            stage: self._asleep[stage].difference(tags) for stage in stages - failed(outcomes)
        }
        # Weights are read only when nothing else is asleep, so that an update before then saves the reading.
        if not self.weights.status:
            awake = [stage for stage, left in after.items() if not left.intersection(MEMORY)]
            committed = self._commit(awake)
            after |= {stage: self._asleep[stage] for stage in failed(committed)}
            outcomes += [outcome for outcome in committed if outcome.stage in stages]
        self._asleep = after
        return outcomes

    def _commit(self, stages: list[str]) -> list[Outcome]:
        outcomes = self._command(Commit(stages))
        for worker in self._supervisor.workers:
            own = [one for one in outcomes if worker.placement.stages.get(one.stage) == one.replica]
            if own:
                self._supervisor.note_lost(worker, [name for one in own for name in one.lost])
        if self.weights.status:
            self.weights.provenance |= {one.stage: one.provenance for one in outcomes if one.provenance}
        return outcomes

    @contextlib.contextmanager
    def _updating(self) -> Iterator[None]:
        """A context in which every worker is up and no request runs."""
        self._require_weights()
        self._apply(hold=self._all)
        self._end_requests("wait", self._all)
        with self._supervisor.no_restarts(revive=self._all):
            yield

    def _begin(self) -> None:
        self.weights.begin(incarnations := self._supervisor.incarnations())
        self._supervisor.halt(self._all)
        # A worker that has only just died would come back with the old weights.
        if failed(self._command(BeginUpdate())) or any(phase is Phase.DOWN for _, phase in incarnations):
            self.weights.status = "broken"

    def _send(
        self, source: Source, owners: frozenset[str], before_writing: Callable[[], None]
    ) -> list[Outcome]:
        outcomes = send_weights(self._command, self.links, source, owners, before_writing)
        self.weights.wrote(source, owners, outcomes)
        return outcomes

    def _finish(self, version: Version | None) -> list[Outcome]:
        incarnations = self._supervisor.incarnations
        outcomes = self.weights.finish(lambda: self._commit([*self._all]), incarnations, self._all)
        if not failed(outcomes):
            self._requests.version = self.weights.next_version(self.version) if version is None else version
        return outcomes

    def _require_sleep_mode(self, stages: frozenset[str]) -> None:
        """Check for sleep mode here: the workers would refuse only after running requests had been ended."""
        reports = [worker.loaded.stages for worker in self._supervisor.workers if worker.loaded]
        on_gpu = any(one[name].device != "cpu" for one in reports for name in stages.intersection(one))
        if on_gpu and not self.links.deployment.enable_sleep_mode:
            message = "To give back GPU memory, start with enable_sleep_mode=True, or --enable-sleep-mode."
            raise InvalidRequestError(message, "enable_sleep_mode")

    def _require_weights(self) -> None:
        if any("weights" in tags for tags in self._asleep.values()):
            raise InvalidRequestError("The weights are asleep. Call wake_up(['weights']) first.")

    def _require_open(self) -> None:
        self.weights.require_open(self._supervisor.incarnations())
        self._require_weights()
