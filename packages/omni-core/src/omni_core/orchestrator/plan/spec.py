"""All that is known of an engine before a worker starts."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec

import msgspec

from omni_core.deployment import Deployment
from omni_core.device import accelerator
from omni_core.errors import ConfigError, InvalidRequestError, NotNativeError
from omni_core.families import build_pipeline, fetch_files
from omni_core.hub import find_family
from omni_core.ipc.connectors import check_connectors
from omni_core.orchestrator.plan.placement import WorkerPlacement, assign_workers
from omni_core.pipeline import Files, Pipeline, StageSpec
from omni_core.request import Request

Fit = Callable[[str, Pipeline, Deployment], Deployment]
"""A frontend's hook that adjusts the deployment, given the family's path and the pipeline."""
logger = logging.getLogger("omni")


def _on_vllm(deployment: Deployment, stage: str) -> Deployment:
    """With `engine="vllm"` in stage 0, which has this name."""
    key = stage if stage in deployment.stages else "0"
    options = msgspec.structs.replace(deployment.options(key), engine="vllm")
    return msgspec.structs.replace(deployment, stages=deployment.stages | {key: options})


def _check_backends(deployment: Deployment) -> None:
    """Refuse an unavailable backend or connector before anything is downloaded."""
    if deployment.distributed_executor_backend == "ray":
        if find_spec("ray") is None:
            raise ConfigError("The ray backend needs Ray. On every machine, run: pip install ray")
    elif deployment.ray_address is not None:
        raise ConfigError("ray_address needs distributed_executor_backend='ray'. Add that.", "ray_address")
    check_connectors(deployment)


@dataclass(frozen=True)
class EngineSpec:
    family: str
    files: Files
    published: Pipeline
    """The pipeline with the model's own sampling settings."""
    deployment: Deployment
    """The deployment, with every stage's settings under its name."""
    placements: list[WorkerPlacement]

    @classmethod
    def fetch(
        cls, model: str, deployment: Deployment, fit: Fit | None = None, weights: bool = True
    ) -> "EngineSpec":
        """Download a model and place its stages. Without `weights`, they can only be estimated."""
        _check_backends(deployment)
        try:
            return cls._fetch(model, deployment, fit, weights)
        except NotNativeError as obstacle:
            stage = obstacle.stage
            if deployment.options(stage, 0).engine != "auto":
                raise ConfigError(f"{obstacle} To run it on vLLM, set engine='vllm'.", "engine") from None
            fit_on_vllm = fit and (lambda *given: _on_vllm(fit(*given), stage))
            try:
                spec = cls._fetch(model, _on_vllm(deployment, stage), fit_on_vllm, weights)
            except ConfigError as error:
                raise ConfigError(f"{obstacle} That leaves vLLM. {error}", error.param) from None
            logger.info("%s It runs on vLLM.", obstacle)
            return spec

    @classmethod
    def _fetch(cls, model: str, deployment: Deployment, fit: Fit | None, weights: bool) -> "EngineSpec":
        stages = deployment.defaults, *deployment.stages.values()
        may_use_vllm = any(options.uses_vllm or options.lowers_precision for options in stages)
        path = find_family(model, deployment.revision, may_use_vllm)
        asked = deployment if weights else deployment.with_options(load_format="dummy")
        files = fetch_files(path, model, asked, weights)
        pipeline = build_pipeline(path, files, asked)
        if deployment.remote_model and not any("remote_model" in s.options for s in pipeline.stages):
            raise ConfigError("remote_model needs a thinker at a URL. Add --thinker URL.", "remote_model")
        if fit:
            deployment = fit(path, pipeline, deployment)
        placements = assign_workers(pipeline, deployment)
        named = {s.name: deployment.options(s.name, pipeline.number(s.name)) for s in pipeline.stages}
        return cls(path, files, pipeline, msgspec.structs.replace(deployment, stages=named), placements)

    def with_deployment(self, deployment: Deployment) -> "EngineSpec":
        """The same files under other settings, which may leave stages out."""
        pipeline = build_pipeline(self.family, self.files, deployment)
        named = {stage.name: deployment.stages[stage.name] for stage in pipeline.stages}
        deployment = msgspec.structs.replace(deployment, stages=named)
        return EngineSpec(self.family, self.files, pipeline, deployment, assign_workers(pipeline, deployment))

    @cached_property
    def pipeline(self) -> Pipeline:
        """The pipeline with the deployment's sampling settings."""
        return replace(self.published, stages=tuple(map(self._with_defaults, self.published.stages)))

    def require_devices(self) -> None:
        """Check that the GPUs exist before any worker loads. On Ray, their numbers are only labels."""
        for placement in self.placements if self.deployment.distributed_executor_backend == "mp" else ():
            options = [self.deployment.stages[name] for name in placement.stages]
            own_view = any("CUDA_VISIBLE_DEVICES" in one.env for one in options)
            if ":" in placement.device and not own_view:
                last = max(placement.gpus or [accelerator.number(placement.device) + placement.width - 1])
                accelerator.resolve(f"{placement.device.partition(':')[0]}:{last}", f" for stage {placement}")

    def with_defaults(self, request: Request) -> Request:
        """The request as the processor must see it, given the deployment's sampling settings. Raises
        `InvalidRequestError` for a field that the pipeline does not accept."""
        self.pipeline.check(request)
        if request.speech and request.speech.times:
            request = msgspec.structs.replace(
                request, speech=msgspec.structs.replace(request.speech, times=None)
            )
        stages = self.pipeline.numbered
        changed = [self.deployment.stages[stage.name].default_sampling_params for stage in stages]
        if not any(changed):
            return request
        sampling = [one.clone() for one in request.sampling]
        for one, defaults in zip(sampling, changed, strict=True):
            # A caller's whole `SamplingParams` keeps the code predictor's defaults unless it sets them.
            one.extra_args = (defaults.get("extra_args") or {}) | (one.extra_args or {}) or None
        transcribes = request.transcription and self.pipeline.has_recogniser
        if stages[0].answers_only and (request.speech or transcribes):
            # Stage 0 does not run, and a processor would refuse the deployment's defaults as the caller's.
            for key, value in changed[0].items():
                is_callers = transcribes and key == "temperature"
                if getattr(sampling[0], key) == value and not is_callers:
                    setattr(sampling[0], key, getattr(self.published.numbered[0].sampling, key))
        return msgspec.structs.replace(request, sampling=sampling)

    def _with_defaults(self, stage: StageSpec) -> StageSpec:
        if not (changes := self.deployment.stages[stage.name].default_sampling_params):
            return stage
        if not (stage.numbered or "default_sampling_params" in stage.options):
            raise ConfigError(f"Stage '{stage.name}' draws no tokens. Remove its default_sampling_params.")
        fewest = {"min_tokens": min(stage.sampling.min_tokens, changes.get("max_tokens") or 2**31)}
        try:
            sampling = msgspec.structs.replace(stage.sampling, **fewest | changes).checked()
        except (InvalidRequestError, TypeError) as error:
            raise ConfigError(f"In default_sampling_params of stage '{stage.name}': {error}") from None
        return replace(stage, sampling=sampling)
