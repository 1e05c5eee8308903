"""The supervisor starts, watches, commands and restarts the workers."""

import contextlib
import copy
import itertools
import logging
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence

import msgspec

from omni_core.device.budget import gib
from omni_core.errors import EngineDeadError, OmniError, StartupError
from omni_core.ipc.commands import Command, DropAdapters, Halt
from omni_core.ipc.mailbox import Mailbox
from omni_core.ipc.messages import (
    ORCHESTRATOR,
    Ack,
    Envelope,
    Execute,
    Exit,
    Fatal,
    Launch,
    Loaded,
    Loading,
    Outcome,
    Ready,
    Report,
    Start,
)
from omni_core.orchestrator.plan.placement import WorkerPlacement, split_memory
from omni_core.orchestrator.requests.balancer import Balancer
from omni_core.orchestrator.requests.table import RequestTable
from omni_core.orchestrator.workers.handle import Phase, Worker
from omni_core.orchestrator.workers.launcher import Launcher, Process
from omni_core.orchestrator.workers.stats import WorkerStats
from omni_core.weight_manager import Provenance

logger = logging.getLogger("omni")
TICK_SECONDS = 0.1


class Supervisor:
    def __init__(
        self,
        launcher: Launcher,
        template: Launch,
        placements: Sequence[WorkerPlacement],
        windows: Mapping[str, int],
        provenance: Mapping[str, Provenance],
    ) -> None:
        self.error: OmniError | None = None
        self.is_ready = self.is_over = False
        self.workers = [Worker(index, placement) for index, placement in enumerate(placements)]
        self.worker_stats = WorkerStats(placements)
        self._provenance = provenance
        """Where each stage's weights came from in the last update."""
        self.dormant: frozenset[str] = frozenset()
        """Stages whose workers stay down: a restart would take memory that was given away."""
        self._launcher, self._deployment, self._pid = launcher, template.deployment, os.getpid()
        self._mailbox = Mailbox(launcher.node, ORCHESTRATOR)
        self._mailbox.connect(ORCHESTRATOR, self._mailbox.endpoint)
        self._template = msgspec.structs.replace(template, frontend=self._mailbox.endpoint)
        self.requests = RequestTable(self._mailbox, Balancer(placements), windows, self._deployment)
        self._halted: list[str] = []
        self._may_restart = True
        self._command_ids = itertools.count()
        self._commanding = threading.Lock()
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._listen, name="omni-supervisor", daemon=True)

    def start(self) -> None:
        """Start the workers, and return without waiting for them."""
        with self._changed:
            for worker in self.workers:
                self._launch(worker)
        self._thread.start()

    def wait_until_ready(self, progress: Callable[[str], None]) -> None:
        def show(verb: str, done: bool) -> bool:
            loading = ", ".join(worker.loading for worker in self.workers if worker.loading)
            progress(f"{verb} {loading}".strip())
            return done

        with self._changed:
            self._wait(lambda: show("Loading", all(worker.loaded for worker in self.workers)))
            reports = [worker.loaded for worker in self.workers if worker.loaded]
            for worker, budgets in zip(self.workers, split_memory(reports, self._deployment), strict=True):
                worker.budgets = budgets
                self._mailbox.send(worker.index, Start(budgets, {}))
            self._wait(lambda: show("Starting", all(worker.phase is Phase.UP for worker in self.workers)))
            self.is_ready = True

    def command(self, command: Command, timeout: float | None = None) -> list[Outcome]:
        """Run a command in the workers that are up. One that is late is killed, and its outcome says so."""
        with self._commanding, self._changed:  # Its holder leaves by the deadline.
            message = Execute(next(self._command_ids), command)
            asked = [worker for worker in self.workers if worker.phase is Phase.UP]
            for worker in asked:
                worker.awaited, worker.silence = (message, timeout or self._deployment.step_timeout), 0.0
                self._mailbox.send(worker.index, message)
            self._wait(lambda: not any(worker.awaited for worker in asked))
            return [outcome for worker in asked for outcome in worker.outcomes]

    def halt(self, stages: frozenset[str]) -> None:
        """Stop these stages from launching steps, and let all others go on."""
        with self._changed:
            before, self._halted = self._halted, sorted(stages)
        if before != self._halted:
            self.command(Halt(self._halted))

    def incarnations(self) -> list[tuple[int, Phase]]:
        """Each worker's incarnation and phase, which change whenever it dies."""
        return [(worker.incarnation, worker.phase) for worker in self.workers]

    def require_running(self) -> None:
        if self.is_over:
            raise copy.copy(self.error) or EngineDeadError("The engine has been closed.")

    @contextlib.contextmanager
    def no_restarts(self, revive: frozenset[str] = frozenset()) -> Iterator[None]:
        """A context in which no worker starts, so none misses a command. `revive`'s stages restart first."""

        def is_busy(worker: Worker) -> bool:
            wanted = worker.phase is Phase.DOWN and not revive.isdisjoint(worker.placement.stages)
            return wanted or worker.phase is Phase.STARTING

        try:
            with self._changed:
                self._may_restart = False
                while busy := list(filter(is_busy, self.workers)):
                    for worker in busy:
                        self._restart_if_due(worker)
                    self._changed.wait(TICK_SECONDS)
                    self.require_running()
            yield
        finally:
            self._may_restart = True

    def note_lost(self, worker: Worker, lost: list[str]) -> None:
        """Route requests to a worker that is up, unless it lacks some of its weights."""
        with self._changed:
            if worker.phase is not Phase.UP:
                return
            worker.lost = lost
            if not lost:
                return self.requests.open_worker(worker.index)
            self.requests.bar_worker(
                worker.index,
                f"Stage {worker.placement} lacks {len(lost)} tensors, first {lost[0]}. A level 2 sleep or a "
                "restart dropped them, and no unchanged folder holds them: send them again.",
            )

    def close(self, timeout: float) -> None:
        if os.getpid() != self._pid:
            return  # A fork of the frontend is exiting. The workers are not its own.
        with self._changed:
            serving, self.is_over = self.is_ready and not self.is_over, True
            self.requests.fail_all(EngineDeadError("The engine has been closed."))
            try:
                for worker in self.workers:
                    if serving and worker.phase is Phase.UP:
                        self._mailbox.send(worker.index, Exit())
                    elif worker.process:
                        worker.process.kill()
                self._changed.notify_all()
                self._changed.wait_for(self._all_gone, timeout)
            finally:
                self._kill_all()
                self._changed.wait_for(self._all_gone, 30)
        if not self._thread.ident:
            self._mailbox.close()
        elif self._thread is not threading.current_thread():
            self._thread.join(5)
        self._launcher.close()

    def _wait(self, done: Callable[[], bool]) -> None:
        """Wait for `done`. `_tick` enforces the deadlines."""
        self._changed.wait_for(lambda: self.is_over or done())
        self.require_running()

    def _all_gone(self) -> bool:
        return not any(worker.process for worker in self.workers)

    def _launch(self, worker: Worker) -> None:
        worker.incarnation += 1
        self._enter(worker, Phase.STARTING)
        launch = msgspec.structs.replace(
            self._template, index=worker.index, incarnation=worker.incarnation, stages=worker.placement.stages
        )
        if worker.loaded:
            launch.rooms = {name: placed.room for name, placed in worker.loaded.stages.items()}
        try:
            worker.process = process = self._launcher.start(launch, worker.placement)
        except OSError as error:
            cause = f"The worker of stage {worker.placement} could not be started: {error}."
            return self._lose(worker, cause)
        worker.pid = process.pid
        threading.Thread(target=self._watch, args=(worker, process), daemon=True).start()

    def _enter(self, worker: Worker, phase: Phase) -> None:
        worker.phase, worker.age, worker.silence, worker.loading = phase, 0.0, 0.0, ""
        self._changed.notify_all()

    def _listen(self) -> None:
        try:
            ticked = time.monotonic()
            while not (self.is_over and self._all_gone()):
                if envelope := self._mailbox.receive(int(1000 * TICK_SECONDS)):
                    with self._changed:
                        self._receive(envelope)
                if (now := time.monotonic()) - ticked >= TICK_SECONDS:
                    with self._changed:
                        # A longer gap means this process was stopped, which is nobody else's fault.
                        self._tick(min(now - ticked, 10 * TICK_SECONDS))
                    ticked = now
        except Exception:
            with self._changed:
                self._die("The orchestrator failed.", traceback.format_exc())
        finally:
            self._mailbox.close()

    def _receive(self, envelope: Envelope) -> None:
        worker = self.workers[envelope.sender]
        if envelope.incarnation != worker.incarnation or not worker.is_alive:
            return
        if not worker.awaited:
            worker.silence = 0.0
        match envelope.body:
            case Report() as report:
                if report.items:
                    self.requests.deliver(report)
                if report.heartbeat:
                    self.worker_stats.take(worker.index, report.heartbeat, worker.budgets)
                return
            case Fatal(stage, cause, trace):
                verb = "failed" if worker.phase is Phase.UP else "failed to start"
                culprit = repr(stage) if stage else worker.placement
                self._lose(worker, f"Stage {culprit} {verb}: {cause}", trace)
            case Loading(stage):
                worker.loading = stage
            case Loaded() as loaded:
                worker.loading, worker.loaded = "", loaded
                self._mailbox.connect(worker.index, loaded.peer.endpoint)
                if worker.budgets:
                    provenance = {**worker.originals.get(loaded.peer.machine, {}), **self._provenance}
                    adapters = self.requests.adapters.commands()
                    self._mailbox.send(worker.index, Start(worker.budgets, provenance, adapters))
            case Ready(lost, provenance, free) if worker.loaded:
                for device, size in free.items():
                    logger.info("Worker %d has started, and %s has %s free.", worker.index, device, gib(size))
                worker.originals.setdefault(worker.loaded.peer.machine, provenance)
                self._bring_up(worker, lost)
            case Ack(id, outcomes) if worker.awaited and worker.awaited[0].id == id:
                worker.awaited, worker.outcomes, worker.silence = None, outcomes, 0.0
        self._changed.notify_all()

    def _bring_up(self, worker: Worker, lost: list[str]) -> None:
        for other in self.workers:
            if other.phase is Phase.UP and other.loaded and worker.loaded:
                self._mailbox.send(other.index, worker.loaded.peer)
                self._mailbox.send(worker.index, other.loaded.peer)
        self._mailbox.send(worker.index, Execute(-1, Halt(self._halted)))
        self._enter(worker, Phase.UP)
        self.note_lost(worker, lost)
        if worker.incarnation:
            logger.warning("Stage %s has been restarted.", worker.placement)

    def _tick(self, seconds: float) -> None:
        for worker in self.workers:
            worker.age += seconds
            worker.silence += seconds
            if late := worker.missed_deadline(self._deployment):
                self._lose(worker, f"Stage {worker.culprit} {late}.")
            elif worker.phase is Phase.DOWN and worker.process and worker.age > self._deployment.init_timeout:
                self._give_up(worker, "Its process cannot be killed.")
            elif self._may_restart and self.dormant.isdisjoint(worker.placement.stages):
                self._restart_if_due(worker)
        self.requests.tick(seconds)
        # A worker that is starting may have been sent the adapters already, and cannot be told.
        if all(one.phase is not Phase.STARTING for one in self.workers):
            self._drop_adapters(self.requests.release_adapters())

    def _drop_adapters(self, keys: list[int]) -> None:
        for worker in self.workers:
            if keys and worker.phase is Phase.UP:
                self._mailbox.send(worker.index, Execute(-1, DropAdapters(None, keys)))

    def _restart_if_due(self, worker: Worker) -> None:
        if worker.is_due and not self.is_over:
            self._launch(worker)

    def _watch(self, worker: Worker, process: Process) -> None:
        how = process.wait()
        with self._changed:
            worker.process = None
            self._lose(worker, f"The worker of stage {worker.culprit} {how}.")
            self._changed.notify_all()

    def _lose(self, worker: Worker, cause: str, trace: str = "") -> None:
        if self.is_over or not worker.is_alive:
            return
        if not self.is_ready:
            return self._die(cause, trace)
        logger.error("%s", f"{cause}\n{trace}".strip())
        worker.note_death(cause, *self.requests.crash_history(worker.index))
        self._enter(worker, Phase.DOWN)
        self._mailbox.disconnect(worker.index)
        self.worker_stats.lose(worker.index)
        if worker.process:
            worker.process.kill()
        if worker.failures > (limit := self._deployment.max_restarts):
            self._give_up(worker, f"It has used up max_restarts={limit}.")
        else:
            self.requests.lose_worker(worker.index, cause)

    def _give_up(self, worker: Worker, why: str) -> None:
        self._enter(worker, Phase.GIVEN_UP)
        worker.cause = f"{worker.cause} {why}"
        others = [one for one in self.workers if one.phase is not Phase.GIVEN_UP]
        left = {name for one in others for name in one.placement.stages}
        if left.issuperset(worker.placement.stages):
            logger.error("A replica is given up. %s", worker.cause)
            self.requests.lose_worker(worker.index, worker.cause)
            self.requests.bar_worker(worker.index, worker.cause)
        else:
            self._die(worker.cause)

    def _die(self, message: str, trace: str = "") -> None:
        if self.is_over:
            return
        if self.is_ready:
            self.error = EngineDeadError(message)
            logger.error("%s", f"The engine is dead. {message}\n{trace}".strip())
        else:
            self.error = StartupError(f"{message}\n\n{trace}".strip())
        self.is_over = True
        self.requests.fail_all(self.error)
        self._kill_all()
        self._changed.notify_all()

    def _kill_all(self) -> None:
        for worker in self.workers:
            if worker.process:
                worker.process.kill()
