"""Assigns stages to workers, and each device's memory to its stages."""

from collections.abc import Iterable

import psutil

from omni_core.deployment import THINKER_KEYS, Deployment, StageOptions
from omni_core.errors import ConfigError
from omni_core.messages import Loaded
from omni_core.pipeline import Pipeline
from omni_core.planner import Grant, plan_memory

CONTEXT_BYTES = 768 << 20
"""Allowed for a worker's CUDA context, kernels and captured graphs."""
DEFAULT_SHARE = 0.9
ROOM_FOR = 2
"""The default share grows until each KV cache holds this many longest requests."""


def assign_workers(pipeline: Pipeline, deployment: Deployment) -> dict[str, int]:
    """Stages on one device share a worker, unless they ask for their own."""
    names = [stage.name for stage in pipeline.stages]
    numbers = {str(number): stage.name for number, stage in enumerate(pipeline.numbered)}
    for key in deployment.stages:
        if key not in names and key not in numbers:
            known = ", ".join(
                [*(f"{n} or {name}" for n, name in numbers.items()), *set(names) - {*numbers.values()}]
            )
            raise ConfigError(f"This model has no stage {key!r}. Its stages are {known}.")
        if numbers.get(key) in deployment.stages:
            raise ConfigError(f"Stages {key!r} and {numbers[key]!r} are the same stage. Keep one of the two.")
    workers: dict[str, int] = {}
    hosts = {}
    for stage in pipeline.stages:
        options = deployment.options(stage.name, pipeline.number(stage.name))
        if options.model is not None and not stage.swappable:
            raise ConfigError(f"Stage '{stage.name}' cannot take another model. Remove its `model` setting.")
        for key in THINKER_KEYS:
            if not stage.has_engines and getattr(options, key) != getattr(StageOptions(), key):
                raise ConfigError(f"{key} applies to a thinker, not to stage '{stage.name}'. Remove it.", key)
        if options.engine == "native" and options.vllm_settings:
            key = options.vllm_settings[0]
            raise ConfigError(f"{key} needs vLLM, but engine is 'native'. Remove one of the two.", key)
        place = stage.name if options.process else {"cuda": "cuda:0"}.get(options.device, options.device)
        hosts[stage.name] = workers.setdefault(place, len(workers))
    return hosts


def grant_memory(reports: Iterable[Loaded], deployment: Deployment) -> dict[str, Grant]:
    reports = list(reports)
    placed = {name: stage for report in reports for name, stage in report.stages.items()}
    grants: dict[str, Grant] = {}
    for device in {stage.device for stage in placed.values()}:
        needs = {name: stage.need for name, stage in placed.items() if stage.device == device}
        if device == "cpu":
            budget = deployment.cpu_memory_bytes or psutil.virtual_memory().total * 3 // 4
            grants |= plan_memory(needs, budget, 0, "cpu_memory_bytes")
            continue
        free, held, total = zip(
            *(r.gpu_memory[device] for r in reports if device in r.gpu_memory), strict=True
        )
        contexts = CONTEXT_BYTES * len(free)
        asked = int((deployment.gpu_memory_utilization or DEFAULT_SHARE) * total[0])
        if deployment.gpu_memory_utilization is None:
            claims = (need.holding(ROOM_FOR * need.blocks_for(need.max_model_len)) for need in needs.values())
            asked = max(asked, contexts + sum(claims))
        within_reach = min(free) + sum(held)
        setting = "gpu_memory_utilization" if asked < within_reach else f"the memory free on {device}"
        grants |= plan_memory(needs, min(asked, within_reach), contexts, setting)
    return grants
