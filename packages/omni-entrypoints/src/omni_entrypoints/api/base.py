"""The base of `Omni` and `AsyncOmni`: the methods that are synchronous in both."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, Self

from omni_core import SamplingParams, StageOptions
from omni_entrypoints.api.diffusion_names import OmniDiffusionSamplingParams
from omni_entrypoints.config.cli_args import engine_arguments
from omni_entrypoints.config.options import translate
from omni_entrypoints.engine.engine import Engine


@dataclass(frozen=True)
class StageConfig:
    stage_id: int
    model_stage: str
    final_output: bool
    final_output_type: str | None
    engine_args: StageOptions
    """The stage's effective settings."""


def start_engine(model: str | os.PathLike[str], keywords: Mapping[str, Any]) -> Engine:
    # Outputs hold tensors, and the first of them should not wait seconds for the import.
    return Engine(model, *translate(keywords), meanwhile=partial(import_module, "torch"))


class OmniBase:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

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
        start: Callable[..., Self] = cls
        return start(**engine_arguments(args, parser) | ({"model": model} if model else {}) | keywords)

    def shutdown(self, timeout: float | None = None) -> None:
        """End the workers, by force after `timeout` seconds. Requests in flight fail."""
        self._engine.close(5.0 if timeout is None else timeout)

    def close(self) -> None:
        self.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def num_stages(self) -> int:
        return len(self._engine.pipeline.numbered)

    @property
    def stage_configs(self) -> list[StageConfig]:
        options = self._engine.orchestrator.options
        return [
            StageConfig(number, spec.name, spec.output is not None, spec.output, options[spec.name])
            for number, spec in enumerate(self._engine.pipeline.numbered)
        ]

    @property
    def default_sampling_params_list(self) -> list[SamplingParams]:
        """Copies of each stage's default sampling parameters, safe to change and pass to `generate`."""
        defaults = self._engine.default_sampling_params_list
        return [*map(OmniDiffusionSamplingParams.of, defaults)] if self._engine.pipeline.imaging else defaults

    @property
    def is_running(self) -> bool:
        return self._engine.is_running

    @property
    def errored(self) -> bool:
        """Whether a stage has died and could not be restarted."""
        return self._engine.orchestrator.error is not None

    @property
    def weight_version(self) -> int | str:
        return self._engine.weight_version

    def _abort(self, request_id: str | Iterable[str]) -> None:
        for one in [request_id] if isinstance(request_id, str) else request_id:
            self._engine.orchestrator.abort(one)
