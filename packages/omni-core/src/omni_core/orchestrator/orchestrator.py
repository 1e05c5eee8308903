"""`Orchestrator`: the core as a frontend sees it."""

import atexit
import contextlib
import hashlib
import logging
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Self

import msgspec

from omni_core.adapters import LoraInfo
from omni_core.deployment import Deployment, StageOptions
from omni_core.device.budget import BLOCK_SIZE, gib
from omni_core.errors import (
    ConfigError,
    InvalidRequestError,
    OmniError,
    StartupError,
    TooLittleMemoryError,
    WorkerDiedError,
)
from omni_core.ipc.commands import Command, GetUsage, ResetCaches, StartProfile, StopProfile
from omni_core.ipc.connectors import LOCAL, Connectors
from omni_core.ipc.messages import Launch, Outcome
from omni_core.ipc.rpc import RpcPeer
from omni_core.ipc.shared_arrays import can_share
from omni_core.ipc.stats import Step
from omni_core.orchestrator.adapters import Adapters
from omni_core.orchestrator.lifecycle import Health, Lifecycle
from omni_core.orchestrator.plan.placement import WorkerPlacement
from omni_core.orchestrator.plan.spec import EngineSpec, Fit
from omni_core.orchestrator.requests.adapters import with_adapter
from omni_core.orchestrator.requests.remote import EngineStatus, RemoteTable, RequestHost
from omni_core.orchestrator.requests.state import DEFAULT_POLICY, AdmissionPolicy
from omni_core.orchestrator.requests.stream import OpenRequest, Stream, Table
from omni_core.orchestrator.updates import WeightUpdate
from omni_core.orchestrator.workers.handle import Worker
from omni_core.orchestrator.workers.launcher import Launcher, LocalLauncher
from omni_core.orchestrator.workers.supervisor import Supervisor
from omni_core.request import Plan, Request
from omni_core.stage import OUTPUT_WINDOW, Usage

logger = logging.getLogger("omni")


class Orchestrator:
    """Starts a model's workers and blocks until they are ready, or raises and leaves none behind."""

    def __init__(
        self,
        model: str,
        deployment: Deployment | None = None,
        progress: Callable[[str], None] | None = None,
        fit: Fit | None = None,
    ) -> None:
        self.model = model
        self._engine_spec = spec = EngineSpec.fetch(model, deployment or Deployment(), fit)
        self.deployment = deployment = spec.deployment
        self.files, self.pipeline, placements = spec.files, spec.pipeline, spec.placements
        spec.require_devices()
        windows = {stage.name: OUTPUT_WINDOW[stage.output] for stage in self.pipeline.stages if stage.output}
        launcher = _launcher(model, deployment, placements)
        template = Launch(
            family=spec.family, files=self.files, deployment=deployment, neighbours=len(placements)
        )
        weights = WeightUpdate()
        supervisor = Supervisor(launcher, template, placements, windows, weights.provenance)
        self._supervisor = supervisor
        self.worker_stats = supervisor.worker_stats
        self._requests: Table = supervisor.requests
        self._finalizer = weakref.finalize(self, supervisor.close, 1.0)
        atexit.register(self._finalizer)  # Again, so that it runs before Ray's own exit.
        try:
            supervisor.start()
            self.processor = self.pipeline.processor()  # While the workers load.
            aligner = self.pipeline.aligner
            self.align_planner = aligner.planner() if aligner else None
            supervisor.wait_until_ready(progress or (lambda line: None))
            self._check_edges()
            adaptable = self._adaptable_stages()
        except BaseException as error:
            self.close()
            _add_advice(error, spec)
            raise
        names = [stage.name for stage in self.pipeline.stages]
        links, self._is_local = Connectors(deployment, launcher.node), not launcher.node.host
        fixed = frozenset(stage.name for stage in (aligner.stages if aligner else ()))
        self.lifecycle = Lifecycle(supervisor, weights, links, frozenset(names), fixed)
        self.status: Callable[[], EngineStatus] = self.lifecycle.status
        self.adapters = Adapters(supervisor, self.lifecycle, adaptable)
        # A request must fit whichever replica it goes to.
        tightest = {
            name: min(self._replicas(name), key=lambda worker: worker.budgets[name].max_model_len)
            for name in names
        }
        self.max_model_len = {name: worker.budgets[name].max_model_len for name, worker in tightest.items()}
        self.options = {name: self._effective_options(name, worker) for name, worker in tightest.items()}
        batches = {worker.index: batch for worker in supervisor.workers if (batch := _largest_batch(worker))}
        supervisor.requests.calibrate(self.pipeline.sample_rate, batches)

    @property
    def is_running(self) -> bool:
        return not self._supervisor.is_over

    @property
    def error(self) -> OmniError | None:
        """What killed the engine, if anything but `close` did."""
        return self._supervisor.error

    @property
    def loras(self) -> dict[str, LoraInfo]:
        """The loaded adapters by name, also in a fork. `adapters` changes them."""
        return self.status().loras

    def plan(self, request: Request, loras: Mapping[str, LoraInfo] | None = None) -> Plan:
        """Check and tokenize a request. An event loop calls it on a thread, unless it `is_quick`. A long
        text's later segments give the `loras` of its first, whose adapter they keep."""
        request = with_adapter(
            self._engine_spec.with_defaults(request), self.loras if loras is None else loras
        )
        plan = self.processor.plan(request, self.max_model_len)
        plan.lora = request.lora
        if request.cache_salt:
            plan.cache_salt = hashlib.sha256(request.cache_salt.encode(errors="surrogatepass")).digest()
        return plan

    def is_quick(self, request: Request) -> bool:
        return self.processor.is_quick(request)

    def open(self, request_id: str | None = None, priority: int = 0) -> OpenRequest:
        """Register a request on its arrival, before it is planned. A lower `priority` goes first.

        It raises if the engine is asleep or dead, or if a request with this id is open.
        """
        if not isinstance(priority, int) or not -(2**63) <= priority < 2**63:
            raise InvalidRequestError("priority must be a signed 64-bit integer.", "priority")
        return OpenRequest(self._requests.open(request_id, int(priority)), self._requests, self)

    def submit(self, plan: Plan, priority: int = 0, policy: AdmissionPolicy = DEFAULT_POLICY) -> Stream:
        """Open and queue a request that has its plan already, from within a running event loop.

        It waits its turn while the engine is paused, full, busy with live streams or restarting a worker.
        """
        with contextlib.ExitStack() as on_error:
            [stream] = on_error.enter_context(self.open(priority=priority)).submit([plan], policy)
            on_error.pop_all()
        return stream

    def abort(self, request_id: str) -> None:
        """Abort the open request with this id, if there is one."""
        if request := self._supervisor.requests.find(request_id):
            self._requests.abort(request)

    def request_counts(self) -> tuple[int, int]:
        """How many open requests with an id have reached the workers, and how many have not."""
        return self._supervisor.requests.counts()

    def require_awake(self) -> None:
        """Raises what `open` would, for a caller that has work to do before it opens its requests."""
        self._requests.require_open()

    @contextlib.contextmanager
    def host_frontend(self, peer: RpcPeer) -> Iterator[None]:
        """Take the requests of the fork at the other end. Those that are open at the end are aborted."""
        host = RequestHost(self._supervisor.requests, self.status, peer)
        self.lifecycle.watchers.append(host.send_status)
        try:
            host.send_status()
            yield
        finally:
            self.lifecycle.watchers.remove(host.send_status)
            host.close()

    def become_frontend(self, peer: RpcPeer) -> None:
        """In a fork: go on planning requests here, and leave all else to the process at the other end."""
        self._requests = table = RemoteTable(peer, self._is_local and can_share())
        self.status = lambda: table.status
        # Their copies would never change.
        del self._supervisor, self.lifecycle, self.adapters, self.worker_stats

    def health(self) -> Health:
        return self.lifecycle.health()

    def usage(self) -> dict[str, Usage]:
        """Each stage's usage, summed over its replicas."""
        counts: defaultdict[str, list[tuple[int, ...]]] = defaultdict(list)
        for outcome in self._command(GetUsage()):
            counts[outcome.stage].append(msgspec.structs.astuple(outcome.usage or Usage()))
        return {name: Usage(*map(sum, zip(*rows, strict=True))) for name, rows in counts.items()}

    def trace(self, on_steps: Callable[[int, list[Step]], None]) -> None:
        """From the next request on, have workers report each step and each transfer."""
        self.worker_stats.on_steps, self._supervisor.requests.traced = on_steps, True

    def reset_caches(self) -> None:
        self._command(ResetCaches())

    def start_profile(self, prefix: str, stages: Collection[str] = ()) -> None:
        """Start the profiler in the workers of `stages`, or in all."""
        self._command(StartProfile([*stages], os.path.abspath(prefix)))

    def stop_profile(self, stages: Collection[str] = ()) -> list[str]:
        """Stop the profiler, and return the paths of the traces, one for each worker."""
        outcomes = self._command(StopProfile([*stages]))
        if not (paths := sorted(outcome.path for outcome in outcomes if outcome.path)):
            raise ConfigError("No profile is being taken. Start one first.")
        return paths

    def close(self, timeout: float = 5.0) -> None:
        """Fail the requests in flight and end the workers, by force after `timeout` seconds."""
        if self._finalizer.detach():
            atexit.unregister(self._finalizer)
            self._supervisor.close(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _replicas(self, stage: str) -> list[Worker]:
        return [worker for worker in self._supervisor.workers if stage in worker.placement.stages]

    def _check_edges(self) -> None:
        for source, target in self.pipeline.edges:
            chosen = self.deployment.stages[target].input_connector
            ends = [*self._replicas(source), *self._replicas(target)]
            machines = {worker.loaded.peer.machine for worker in ends if worker.loaded}
            if (chosen or self.deployment.connector) in LOCAL and len(machines) > 1:
                raise ConfigError(
                    f"Stages '{source}' and '{target}' run on different machines, which shared memory "
                    "cannot join. Choose another connector, or 'auto'.",
                    "connector",
                )

    def _adaptable_stages(self) -> list[str]:
        """The stages that take LoRA adapters."""
        reports = [worker.loaded.stages for worker in self._supervisor.workers if worker.loaded]
        able = {name for report in reports for name, placed in report.items() if placed.takes_adapters}
        if not able and any(options.enable_lora for options in self.deployment.stages.values()):
            raise ConfigError(
                "No stage with enable_lora can apply adapters: encoders, vocoders and stages on vLLM cannot. "
                "Leave it out, and merge the adapter into the model.",
                "enable_lora",
            )
        return [stage.name for stage in self.pipeline.stages if stage.name in able]

    def _command(self, command: Command) -> list[Outcome]:
        outcomes = self._supervisor.command(command)
        for outcome in outcomes:
            if outcome.error:
                raise (ConfigError if outcome.refused else WorkerDiedError)(outcome.error)
        return outcomes

    def _effective_options(self, name: str, worker: Worker) -> StageOptions:
        assert worker.loaded
        placed, budget = worker.loaded.stages[name], worker.budgets[name]
        need = placed.need
        if budget.max_model_len < need.max_model_len:
            shrunk = "Stage '%s': max_model_len lowered from %d to %d, to fit in memory."
            logger.warning(shrunk, name, need.max_model_len, budget.max_model_len)
        line = f"Stage '{name}' on {placed.device} in {placed.dtype}: weights {gib(need.weights)}"
        line += f", state {gib(need.slots)}" + (f", activations {gib(need.working)}" if need.working else "")
        if budget.blocks:
            line += (
                f", KV cache {gib(budget.blocks * need.block_bytes)} ({budget.blocks * BLOCK_SIZE} tokens), "
                f"max_model_len {budget.max_model_len}, max_num_seqs {need.max_num_seqs}"
            )
        options = self.deployment.stages[name]
        if share := options.gpu_memory_utilization or self.deployment.gpu_memory_utilization:
            line += f", gpu_memory_utilization {share:g}"
            line += "" if options.gpu_memory_utilization else " for all stages together"
        logger.info("%s", line)
        return msgspec.structs.replace(
            options,
            gpu_memory_utilization=share,
            device=placed.device,
            dtype=placed.dtype,
            max_model_len=budget.max_model_len or None,
            max_num_seqs=need.max_num_seqs or None,
        )


def _largest_batch(worker: Worker) -> int:
    assert worker.loaded
    return max(placed.need.max_num_seqs for placed in worker.loaded.stages.values())


def _add_advice(error: BaseException, spec: EngineSpec) -> None:
    """If a start failed for lack of memory, add the settings that would fit to the error's message."""
    cause, mark, trace = str(error).partition("\n\nTraceback")
    ran_out = isinstance(error, StartupError) and "out of memory" in cause.lower()
    is_local = spec.deployment.distributed_executor_backend == "mp"
    if is_local and (ran_out or isinstance(error, TooLittleMemoryError)):
        # These import PyTorch, which a frontend otherwise does without.
        from omni_core.orchestrator.plan.forecast import Forecast
        from omni_core.orchestrator.plan.savings import advice

        with contextlib.suppress(Exception):  # Not every family's stages can be built without a device.
            error.args = (f"{cause} {advice(spec, Forecast.of(spec))}".rstrip() + mark + trace,)


def _launcher(model: str, deployment: Deployment, placements: list[WorkerPlacement]) -> Launcher:
    if deployment.distributed_executor_backend == "ray":
        from omni_core.orchestrator.workers.ray_launcher import RayLauncher

        return RayLauncher(model, deployment, placements)
    return LocalLauncher()
