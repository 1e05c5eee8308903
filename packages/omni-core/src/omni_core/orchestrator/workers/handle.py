"""What the supervisor knows of one worker, and the rules for when it is late and when it may restart."""

import enum
from dataclasses import dataclass, field

from omni_core.deployment import Deployment
from omni_core.device.budget import MemoryBudget
from omni_core.ipc.messages import Execute, Loaded, Outcome
from omni_core.orchestrator.plan.placement import WorkerPlacement
from omni_core.orchestrator.workers.launcher import Process
from omni_core.weight_manager import Provenance

BACKOFF_SECONDS = (0, 0.5, 1, 2, 4, 8, 16, 30)
STABLE_SECONDS = 600
"""A worker that has lived this long starts its count of restarts afresh, even if it was idle."""


class Phase(enum.Enum):
    DOWN = enum.auto()
    STARTING = enum.auto()
    UP = enum.auto()
    GIVEN_UP = enum.auto()


@dataclass(eq=False)
class Worker:
    index: int
    placement: WorkerPlacement
    phase: Phase = Phase.DOWN
    incarnation: int = -1
    process: Process | None = None
    """The worker's process, or None once that is gone."""
    pid: int = 0
    age: float = 0.0
    """Seconds in this phase. No clock here counts time in which the frontend itself was stopped."""
    silence: float = 0.0
    loading: str = ""
    loaded: Loaded | None = None
    budgets: dict[str, MemoryBudget] = field(default_factory=dict)
    originals: dict[str, dict[str, Provenance]] = field(default_factory=dict)
    """The weights it first loaded, by machine, since two copies of a model differ in their file times."""
    failures: int = 0
    cause: str = ""
    """The cause of its last death."""
    lost: list[str] = field(default_factory=list)
    awaited: tuple[Execute, float] | None = None
    """The command it has not acknowledged, and the seconds it has for that."""
    outcomes: list[Outcome] = field(default_factory=list)

    @property
    def is_alive(self) -> bool:
        return self.phase in (Phase.STARTING, Phase.UP)

    @property
    def culprit(self) -> str:
        """The stage to name in an error: the one that is loading, or else all."""
        return repr(self.loading) if self.loading else str(self.placement)

    @property
    def is_due(self) -> bool:
        """Whether to restart it now. Until the old process is gone, that holds the new one's memory."""
        backoff = BACKOFF_SECONDS[min(max(self.failures, 1), len(BACKOFF_SECONDS)) - 1]
        return self.phase is Phase.DOWN and not self.process and self.age >= backoff

    def missed_deadline(self, limits: Deployment) -> str:
        """The deadline that it has missed, if any, as the end of a sentence."""
        if self.phase is Phase.STARTING:
            if self.loading and self.silence > limits.stage_init_timeout:
                return f"was not ready within stage_init_timeout={limits.stage_init_timeout:g} s"
            # One that only waits for the others to load is not to blame.
            if self.age > limits.init_timeout and (self.budgets or not self.loaded):
                return f"was not ready within init_timeout={limits.init_timeout:g} s"
        elif self.awaited:
            message, seconds = self.awaited
            if self.silence > seconds:
                return f"did not acknowledge '{message.command.__struct_config__.tag}' within {seconds:g} s"
        elif self.phase is Phase.UP and self.silence > limits.step_timeout:
            return f"made no progress for step_timeout={limits.step_timeout:g} s"
        return ""

    def note_death(self, cause: str, has_served: bool, has_suspect: bool) -> None:
        """Record a death. It counts against `max_restarts` unless a request is suspected of causing it."""
        if has_served or (self.phase is Phase.UP and self.age > STABLE_SECONDS):
            self.failures = 0
        self.failures += not has_suspect
        if self.awaited:
            self.outcomes = [Outcome(name, replica, cause) for name, replica in self.placement.stages.items()]
        self.cause, self.awaited, self.lost = cause, None, []
