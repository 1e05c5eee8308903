"""What runs: a family's chain of stages, and the processor that plans requests for it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from omni_core.deployment import Deployment
from omni_core.request import Modality, Plan, Request
from omni_core.sampling import SamplingParams

if TYPE_CHECKING:
    from omni_core.stage import Stage, StageContext

__all__ = ["Family", "Files", "Pipeline", "Processor", "StageSpec"]

Files = dict[str, str]
"""Local paths of a model's parts, under names the family chooses."""


class Processor(Protocol):
    """Runs in the front, on any thread, and never touches a device."""

    def plan(self, request: Request, max_model_len: Mapping[str, int]) -> Plan:
        """Check the request against the model and each stage's context (by stage name), and
        tokenize it. Raises `InvalidRequestError` before any stage does work."""

    @property
    def tokenizer(self) -> object: ...


@dataclass(frozen=True, kw_only=True)
class StageSpec:
    name: str
    build: Callable[["StageContext"], "Stage"]
    """Called in the worker."""
    input: type
    """The struct that the processor writes for this stage."""
    sends: type | None = None
    """The struct that crosses the edge to the next stage."""
    output: Modality | None = None
    """What the stage can give the caller."""
    sampling: SamplingParams = field(default_factory=SamplingParams)
    numbered: bool = True
    """Users count stages from 0 and give each `SamplingParams`. Input encoders are left out."""
    cpu_only: bool = False
    swappable: bool = False
    """Whether `StageOptions.model` is honoured."""
    has_engines: bool = False
    """Whether `StageOptions.engine`, and the settings that select vLLM, are honoured."""


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    stages: tuple[StageSpec, ...]
    processor: Callable[[], Processor]
    """Called once in each front."""
    sample_rate: int = 24000
    voices: tuple[str, ...] = ()

    @property
    def numbered(self) -> list[StageSpec]:
        return [stage for stage in self.stages if stage.numbered]

    def number(self, name: str) -> int | None:
        names = [stage.name for stage in self.numbered]
        return names.index(name) if name in names else None

    def members(self, number: int) -> list[str]:
        """A numbered stage, with the encoders that stand before it."""
        ends = [-1, *(at for at, stage in enumerate(self.stages) if stage.numbered)]
        return [stage.name for stage in self.stages[ends[number] + 1 : ends[number + 1] + 1]]


class Family(Protocol):
    """What an `omni.pipelines` entry point names. The entry point's own name is the `model_type`
    of the checkpoints it serves, or a model name of its own."""

    def fetch(self, model: str, deployment: Deployment) -> Files:
        """Find or download the files. Runs once, in the front."""

    def pipeline(self, files: Files, deployment: Deployment) -> Pipeline:
        """Describe the stages without loading weights. Runs in the front and in every worker."""
