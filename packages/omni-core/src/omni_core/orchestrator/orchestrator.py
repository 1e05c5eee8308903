"""The engine as its fronts see it."""

import logging
import os
import pkgutil
import weakref
from collections.abc import Callable
from typing import Self

import msgspec

from omni_connectors import OmniConnectorFactory
from omni_core.deployment import Deployment, StageOptions
from omni_core.errors import ConfigError, InvalidRequestError, OmniError
from omni_core.hub import find_family
from omni_core.messages import Placed
from omni_core.orchestrator.placement import assign_workers
from omni_core.orchestrator.streams import Stream
from omni_core.orchestrator.supervisor import State, Supervisor
from omni_core.pipeline import Family
from omni_core.planner import BLOCK_SIZE, Grant, gib
from omni_core.request import Plan, Request
from omni_core.stage import OUTPUT_WINDOW, Usage

logger = logging.getLogger("omni")


class Orchestrator:
    """Starts a model's workers and blocks until they are ready, or raises and leaves none behind."""

    def __init__(
        self, model: str, deployment: Deployment | None = None, progress: Callable[[str], None] | None = None
    ) -> None:
        self.model = model
        self.deployment = deployment = deployment or Deployment()
        connectors = OmniConnectorFactory.list_registered_connectors()
        if deployment.connector not in connectors:
            raise ConfigError(f"There is no connector {deployment.connector!r}. Choose from {connectors}.")
        path = find_family(model, deployment.revision, deployment.options("thinker", 0).uses_vllm)
        family: Family = pkgutil.resolve_name(path)
        files = family.fetch(model, deployment)
        self.pipeline = family.pipeline(files, deployment)
        hosts = assign_workers(self.pipeline, deployment)
        windows = {stage.name: OUTPUT_WINDOW[stage.output] for stage in self.pipeline.stages if stage.output}
        self._supervisor = Supervisor(deployment, hosts, windows)
        self._finalizer = weakref.finalize(self, self._supervisor.close, 1.0)
        try:
            self._supervisor.start(path, files)
            self.processor = self.pipeline.processor()  # While the workers load.
            loaded, grants = self._supervisor.wait_until_ready(progress or (lambda line: None))
        except BaseException:
            self.close()
            raise
        placed = {name: stage for report in loaded for name, stage in report.stages.items()}
        self.pids = {name: self._supervisor.workers[index].process.pid for name, index in hosts.items()}
        self.max_model_len = {name: grants[name].max_model_len for name in hosts}
        self.options = {name: self._in_force(name, placed[name], grants[name]) for name in hosts}

    @property
    def is_running(self) -> bool:
        return self._supervisor.state is not State.DEAD

    @property
    def error(self) -> OmniError | None:
        """What killed the engine, if anything but `close` did."""
        return self._supervisor.error

    def plan(self, request: Request) -> Plan:
        """Check and tokenize a request. It blocks, so an event loop calls it on a thread."""
        return self.processor.plan(request, self.max_model_len)

    def submit(self, plan: Plan, priority: int = 0) -> Stream:
        """Start a request, from within a running event loop. A lower `priority` goes first."""
        if not isinstance(priority, int) or not -(2**63) <= priority < 2**63:
            raise InvalidRequestError("priority must be a signed 64-bit integer.", "priority")
        return self._supervisor.streams.submit(plan, int(priority), self)

    def pause(self) -> None:
        """Launch no more steps. Requests keep their place, and their deadlines stand still."""
        self._supervisor.become(State.PAUSED)
        self._supervisor.command("pause")

    def resume(self) -> None:
        self._supervisor.command("resume")
        self._supervisor.become(State.READY)

    def usage(self) -> dict[str, Usage]:
        return {name: usage for ack in self._supervisor.command("usage") for name, usage in ack.usage.items()}

    def reset_caches(self) -> None:
        self._supervisor.command("reset_caches")

    def start_profile(self, prefix: str) -> None:
        self._supervisor.command("start_profile", os.path.abspath(prefix))

    def stop_profile(self) -> list[str]:
        """The paths of the traces, one for each worker."""
        return sorted(ack.path for ack in self._supervisor.command("stop_profile"))

    def close(self, timeout: float = 5.0) -> None:
        """Fail the requests in flight and end the workers, by force after `timeout` seconds."""
        if self._finalizer.detach():
            self._supervisor.close(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _in_force(self, name: str, placed: Placed, grant: Grant) -> StageOptions:
        need = placed.need
        if grant.max_model_len < need.max_model_len:
            shrunk = "Stage '%s': max_model_len lowered from %d to %d, to fit in memory."
            logger.warning(shrunk, name, need.max_model_len, grant.max_model_len)
        line = f"Stage '{name}' on {placed.device} in {placed.dtype}: weights {gib(need.weights)}"
        if grant.blocks:
            line += (
                f", KV cache {gib(grant.blocks * need.block_bytes)} ({grant.blocks * BLOCK_SIZE} tokens), "
                f"max_model_len {grant.max_model_len}, max_num_seqs {need.max_num_seqs}"
            )
        logger.info("%s", line)
        return msgspec.structs.replace(
            self.deployment.options(name, self.pipeline.number(name)),
            device=placed.device,
            dtype=placed.dtype,
            max_model_len=grant.max_model_len or None,
            max_num_seqs=need.max_num_seqs or None,
        )
