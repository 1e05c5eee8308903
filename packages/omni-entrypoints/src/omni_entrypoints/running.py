"""What `Omni` and `AsyncOmni` have alike: the calls that neither awaits."""

from abc import ABC, abstractmethod
from argparse import ArgumentParser, Namespace
from dataclasses import dataclass
from typing import Any, Self

from omni_core import EngineDeadError, SamplingParams, StageOptions
from omni_core.orchestrator import Orchestrator
from omni_core.pipeline import Pipeline
from omni_entrypoints.api.cli_args import engine_arguments


@dataclass(frozen=True)
class StageConfig:
    stage_id: int
    model_stage: str
    final_output: bool
    final_output_type: str | None
    engine_args: StageOptions
    """The values in force."""


class Running(ABC):
    _orchestrator: Orchestrator

    @classmethod
    def from_cli_args(
        cls,
        args: Namespace,
        model: str | None = None,
        *,
        parser: ArgumentParser | None = None,
        **keywords: Any,
    ) -> Self:
        """Start an engine with those of a script's parsed arguments that are the engine's. `model` and
        `keywords` win over them. With `parser`, a deployment file wins over that parser's defaults."""
        return cls(**engine_arguments(args, parser) | ({"model": model} if model else {}) | keywords)

    @abstractmethod
    def shutdown(self, timeout: float | None = None) -> None:
        """End the workers, by force after `timeout` seconds. Requests in flight fail."""

    def close(self) -> None:
        self.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def num_stages(self) -> int:
        return len(self._pipeline.numbered)

    @property
    def stage_configs(self) -> list[StageConfig]:
        options = self._orchestrator.options
        return [
            StageConfig(number, spec.name, spec.output is not None, spec.output, options[spec.name])
            for number, spec in enumerate(self._pipeline.numbered)
        ]

    @property
    def default_sampling_params_list(self) -> list[SamplingParams]:
        """Copies, to change and pass to `generate`."""
        return [spec.sampling.clone() for spec in self._pipeline.numbered]

    @property
    def is_running(self) -> bool:
        return self._orchestrator.is_running

    @property
    def errored(self) -> bool:
        """Whether a stage has died and could not be restarted."""
        return self._orchestrator.error is not None

    @property
    def weight_version(self) -> int | str:
        return self._orchestrator.lifecycle.version

    @property
    def _pipeline(self) -> Pipeline:
        return self._orchestrator.pipeline

    def _require_running(self) -> None:
        if not self.is_running:
            raise EngineDeadError(str(self._orchestrator.error or "The engine was closed."))
