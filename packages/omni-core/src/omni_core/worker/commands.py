"""What a worker does on the orchestrator's commands: halt, sleep, wake, take weights, profile."""

import contextlib
import time
import traceback
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from omni_connectors import ConnectorError
from omni_core.adapters import AdapterManager
from omni_core.errors import InvalidRequestError
from omni_core.ipc.commands import (
    BeginUpdate,
    CheckBucket,
    CheckFolder,
    CheckShapes,
    Command,
    Commit,
    DropAdapters,
    DropBucket,
    GetUsage,
    Halt,
    LoadAdapter,
    ResetCaches,
    Sleep,
    StartProfile,
    StopProfile,
    Wake,
    WeightBucket,
    WriteBucket,
    WriteFolder,
)
from omni_core.ipc.connectors import Connectors
from omni_core.ipc.messages import Launch, Outcome
from omni_core.stage import SelfStepping, Stage, StageContext
from omni_core.weight_manager import Provenance, WeightManager
from omni_core.weights.manager import NativeWeightManager


class Commands:
    def __init__(self, launch: Launch, links: Connectors) -> None:
        self.halted: set[str] = set()
        """Stages that must launch no step."""
        self._launch, self._links = launch, links
        self._stages: dict[str, tuple[Stage, WeightManager, StageContext]] = {}
        self.adapters: dict[str, AdapterManager] = {}
        """The stages that take adapters."""
        self._profile: tuple[torch.profiler.profile, str] | None = None
        self._borrowed = contextlib.ExitStack()
        self._tensors: Mapping[str, torch.Tensor] = {}

    def adopt(self, stage: Stage, context: StageContext) -> None:
        manager = getattr(stage, "weight_manager", None) or NativeWeightManager(context)
        self._stages[context.name] = stage, manager, context
        if adapters := getattr(stage, "adapter_manager", None):
            self.adapters[context.name] = adapters

    def restore_adapters(self, commands: Iterable[LoadAdapter]) -> None:
        for command in commands:
            for name in self._stages.keys() & command.stages:
                self.adapters[name].load(command.adapter)

    def load_adapter(self, command: LoadAdapter) -> list[Outcome]:
        """Unlike `execute`, this may run on a thread."""
        outcomes = [Outcome(name, n) for name, n in self._launch.stages.items() if name in command.stages]
        for outcome in outcomes:
            with _reported([outcome]):
                outcome.fit = self.adapters[outcome.stage].load(command.adapter)
        return outcomes

    def restore(self, provenance: Mapping[str, Provenance]) -> list[str]:
        """After a restart: return to the weights of the last update, and give the tensors that are lost."""
        lost = []
        for name, (_, manager, context) in self._stages.items():
            if name in provenance:
                with context.device.stream():
                    manager.restore(provenance[name])
                    lost += manager.commit()
        return lost

    def provenance(self) -> dict[str, Provenance]:
        return {name: manager.provenance() for name, (_, manager, _) in self._stages.items()}

    def execute(self, command: Command) -> list[Outcome]:
        chosen = command.stages if isinstance(command, Sleep | Wake | Commit) else self._stages
        outcomes = [Outcome(name, n) for name, n in self._launch.stages.items() if name in chosen]
        # Not reported like the rest: a worker whose steps or caches fail must end.
        if isinstance(command, Halt):
            self._halt(set(command.stages))
        elif isinstance(command, ResetCaches | Sleep | BeginUpdate):
            halted = self.halted
            self._halt(halted | set(chosen))
            for outcome in outcomes:
                self._stages[outcome.stage][0].reset_cache()
            self._halt(halted)
        with _reported(outcomes):
            self._in_worker(command, outcomes)
            for outcome in outcomes:
                stage, manager, context = self._stages[outcome.stage]
                with _reported([outcome]), context.device.stream():
                    self._in_stage(command, stage, manager, outcome)
            if isinstance(command, WriteBucket | DropBucket | CheckShapes):
                self._release_bucket()
        return outcomes

    def _halt(self, stages: set[str]) -> None:
        """Halt these stages and resume the others. Returns once the halted have no step in flight."""
        for name, (stage, _, _) in self._stages.items():
            if name in stages - self.halted:
                if isinstance(stage, SelfStepping):
                    stage.pause()
                while stage.collect():  # The orchestrator kills a worker that takes too long to answer.
                    time.sleep(0.0005)
            elif name in self.halted - stages and isinstance(stage, SelfStepping):
                stage.resume()
        self.halted = stages

    def _in_worker(self, command: Command, outcomes: list[Outcome]) -> None:
        match command:
            case CheckBucket(_, bucket):
                self._borrow(bucket)
            case CheckShapes(_, shapes):
                self._tensors = {
                    name: torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
                    for name, (dtype, shape) in shapes.items()
                }
            case StartProfile(stages, prefix) if self._hosts_any(stages):
                if self._profile:
                    raise InvalidRequestError("A profile is already being taken. Stop it first.")
                self._profile = torch.profiler.profile(), f"{prefix}-worker{self._launch.index}.json"
                self._profile[0].start()
            case StopProfile(stages) if self._hosts_any(stages) and self._profile:
                (profiler, path), self._profile = self._profile, None
                profiler.stop()
                try:
                    profiler.export_chrome_trace(path)
                except (OSError, RuntimeError) as error:
                    raise InvalidRequestError(f"Cannot write the profile to {path}: {error}") from error
                outcomes[0].path = path

    def _in_stage(self, command: Command, stage: Stage, manager: WeightManager, outcome: Outcome) -> None:
        match command:
            case GetUsage():
                outcome.usage = stage.usage()
            case Sleep(_, level):
                outcome.freed_bytes = manager.sleep(level)
            case Wake(_, tags):
                manager.wake(tags)
            case BeginUpdate():
                manager.begin()
            case CheckShapes(owners) | CheckBucket(owners):
                outcome.unknown = sorted(self._tensors.keys() - manager.check(self._tensors, owners))
            case WriteBucket(owners):
                manager.write(self._tensors, owners)
            case CheckFolder(owners, path):
                outcome.unknown = [] if manager.check_folder(path, owners) else [path]
            case WriteFolder(owners, path):
                manager.write_folder(path, owners)
            case Commit():
                outcome.lost, outcome.provenance = manager.commit(), manager.provenance()
            case DropAdapters(stages, keys) if outcome.stage in (stages or self.adapters):
                for key in keys:
                    self.adapters[outcome.stage].drop(key)

    def _hosts_any(self, stages: list[str]) -> bool:
        return not stages or any(name in self._stages for name in stages)

    def _borrow(self, bucket: WeightBucket) -> None:
        """Hold a bucket from its check to its write. Other workers read it too, so the frontend frees it."""
        self._release_bucket()
        try:
            connector = self._links[bucket.connector]
            lease = connector.borrow(
                bucket.from_stage, bucket.to_stage, bucket.key, bucket.metadata, keep=True
            )
            got: Any = self._borrowed.enter_context(lease)
        except ConnectorError as error:
            raise InvalidRequestError(f"The bucket cannot be read: {error}") from error
        if got is None:
            raise InvalidRequestError("The bucket has expired, or was read before. Put it again.")
        if not isinstance(got[0], dict) or not all(
            isinstance(name, str) and isinstance(tensor, torch.Tensor) for name, tensor in got[0].items()
        ):
            raise InvalidRequestError("A bucket must be a dict of torch tensors by name.")
        self._tensors = got[0]

    def _release_bucket(self) -> None:
        self._tensors = {}
        self._borrowed.close()


@contextlib.contextmanager
def _reported(outcomes: list[Outcome]) -> Iterator[None]:
    try:
        yield
    except torch.AcceleratorError:
        raise  # The device context is lost, so the worker must end.
    except Exception as error:
        refused = isinstance(error, InvalidRequestError)
        if not refused:
            traceback.print_exception(error)
        for outcome in outcomes:
            outcome.error = str(error) if refused else f"{type(error).__name__}: {error}"
            outcome.refused = refused
