"""Assigns stages to workers, and each device's memory to its stages."""

import logging
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from omni_core.deployment import ENGINE_KEYS, IMAGE_KEYS, PRECISION_KEYS, Deployment, StageOptions
from omni_core.device import accelerator
from omni_core.device.accelerator import spelled_out
from omni_core.device.budget import MemoryBudget, MemoryDemand, gib, plan_memory
from omni_core.errors import ConfigError
from omni_core.ipc.messages import Loaded
from omni_core.pipeline import Pipeline, StageSpec

CONTEXT_BYTES = 768 << 20
"""Memory reserved for a worker's CUDA context, kernels and captured graphs."""
DEFAULT_SHARE = 0.9
FULL_REQUESTS = 2
"""The default share of a GPU grows until each KV cache holds this many requests of full length."""
logger = logging.getLogger("omni")


@dataclass
class WorkerPlacement:
    """What one worker hosts, and where."""

    stages: dict[str, int]
    """The replica number of each stage that it hosts."""
    device: str
    node: str | None
    width: int = 1
    """How many GPUs it takes, counting from `device`."""
    gpus: tuple[int, ...] = ()
    """Its GPUs' numbers in ascending order, if the user listed them."""

    def __str__(self) -> str:
        return ", ".join(f"'{name}'" + (f" (replica {n})" if n else "") for name, n in self.stages.items())


def assign_workers(pipeline: Pipeline, deployment: Deployment) -> list[WorkerPlacement]:
    """Place the stages. Those on one device share a worker, unless they ask not to or have replicas."""
    names = [stage.name for stage in pipeline.stages]
    numbers = {str(number): stage.name for number, stage in enumerate(pipeline.numbered)}
    for key in deployment.stages:
        if key not in names and key not in numbers:
            numbered = [f"{n} or {name}" for n, name in numbers.items()]
            known = ", ".join([*numbered, *set(names) - {*numbers.values()}])
            raise ConfigError(f"This model has no stage {key!r}. Its stages are {known}.")
        if numbers.get(key) in deployment.stages:
            raise ConfigError(f"Stages {key!r} and {numbers[key]!r} are the same stage. Keep one of the two.")
    placements: dict[Hashable, WorkerPlacement] = {}
    shares: defaultdict[tuple[str, str | None], dict[str, float]] = defaultdict(dict)
    for stage in pipeline.stages:
        options = deployment.options(stage.name, pipeline.number(stage.name))
        if options.model is not None and "model" not in stage.options:
            raise ConfigError(f"Stage '{stage.name}' cannot take another model. Remove its `model` setting.")
        _check_engine(stage, options)
        if options.node is not None and deployment.distributed_executor_backend != "ray":
            raise ConfigError(
                "node needs distributed_executor_backend='ray'. Remove it, or add that.", "node"
            )
        for place, placement in _replica_placements(stage.name, options):
            shared = placements.setdefault(place, placement)
            shared.stages |= placement.stages
            shared.width = max(shared.width, options.tensor_parallel_size)
            shared.gpus = shared.gpus or placement.gpus
            if options.gpu_memory_utilization and ":" in placement.device:
                shares[placement.device, placement.node][str(placement)] = options.gpu_memory_utilization
    for (device, _), own in shares.items():
        _check_shares(device, own)
    return list(placements.values())


def _check_engine(stage: StageSpec, options: StageOptions) -> None:
    """Refuse an engine or a precision that the stage does not have."""
    for key in (*ENGINE_KEYS, *IMAGE_KEYS):
        if key not in stage.options and getattr(options, key) != getattr(StageOptions(), key):
            takers = "a thinker or a talker" if key in PRECISION_KEYS else "a thinker"
            takers = "a diffusion model" if key in IMAGE_KEYS else takers
            raise ConfigError(f"{key} applies to {takers}, not to stage '{stage.name}'. Remove it.", key)
    for key in options.vllm_settings:
        setting = f"{key}={getattr(options, key)!r:.80}"
        fix = "Choose 'fp8' or 'int4'." if key == "quantization" else "Choose 'fp8'."
        if "engine" not in stage.options:
            raise ConfigError(f"{setting} needs vLLM, which cannot run stage '{stage.name}'. {fix}", key)
        if options.engine == "native":
            raise ConfigError(f"{setting} needs vLLM, but engine is 'native'. Remove one of the two.", key)


def _replica_placements(name: str, options: StageOptions) -> Iterator[tuple[Hashable, WorkerPlacement]]:
    """Yield each replica's placement, after a key that is equal for stages which share a worker."""
    devices = options.replica_devices or (options.device,) * options.num_replicas
    ranks, width = [spelled_out(rank) for rank in options.rank_devices], options.tensor_parallel_size
    groups = [set(ranks[start : start + width]) for start in range(0, len(ranks), width)]
    if ranks and not (
        [len(group) for group in groups] == [width] * options.num_replicas
        and all(":" in rank for rank in ranks)
    ):
        raise ConfigError(
            f"Stage '{name}' is given the devices {', '.join(ranks)}, but needs {width} different GPUs "
            f"(tensor_parallel_size) for each of {options.num_replicas} replicas.",
            "devices",
        )
    if len(devices) != options.num_replicas:
        raise ConfigError(
            f"Stage '{name}' is given {len(devices)} devices, but num_replicas is {options.num_replicas}. "
            "Give one device, or one for each replica.",
            "devices",
        )
    for replica, device in enumerate(map(spelled_out, devices)):
        alone = options.process or options.num_replicas > 1
        gpus = sorted(map(accelerator.number, groups[replica])) if groups else ()
        yield (
            (name, replica) if alone else (device, options.node, frozenset(options.env.items())),
            WorkerPlacement({name: replica}, device, options.node, gpus=tuple(gpus)),
        )


def _check_shares(device: str, shares: Mapping[str, float]) -> None:
    if round(total := sum(shares.values()), 6) > 1:
        parts = ", ".join(f"{name} {share:g}" for name, share in shares.items())
        raise ConfigError(
            f"The stages on {device} ask for {total:g} of its memory ({parts}). Lower their "
            "gpu_memory_utilization, or give one for all stages together as a keyword or flag.",
            "gpu_memory_utilization",
        )


def split_memory(reports: Sequence[Loaded], deployment: Deployment) -> list[dict[str, MemoryBudget]]:
    """The memory budgets of each worker's stages. `deployment.stages` must be keyed by name."""
    by_memory: defaultdict[str, dict[str, tuple[int, str]]] = defaultdict(dict)
    hosts = Counter(name for report in reports for name in report.stages)
    for index, report in enumerate(reports):
        for name, stage in report.stages.items():
            by_memory[stage.memory][name if hosts[name] == 1 else f"{name} in worker {index}"] = index, name
    budgets: list[dict[str, MemoryBudget]] = [{} for _ in reports]
    for memory, stages in by_memory.items():
        needs = {label: reports[index].stages[name].need for label, (index, name) in stages.items()}
        index, name = next(iter(stages.values()))
        if (device := reports[index].stages[name].device) == "cpu":
            budget = deployment.cpu_memory_bytes or reports[index].host_memory * 3 // 4
            plan = plan_memory(needs, budget, 0, "cpu_memory_bytes")
        else:
            readings = [report.gpu_memory[memory] for report in reports if memory in report.gpu_memory]
            own = {
                label: share
                for label, (_, name) in stages.items()
                if (share := deployment.options(name).gpu_memory_utilization)
            }
            plan = _plan_gpu(device, needs, readings, deployment.gpu_memory_utilization, own)
        for label, (index, name) in stages.items():
            budgets[index][name] = plan[label]
    return budgets


def _plan_gpu(
    device: str,
    needs: dict[str, MemoryDemand],
    readings: list[tuple[int, int, int]],
    share: float | None,
    own: dict[str, float],
) -> dict[str, MemoryBudget]:
    _check_shares(device, own)
    free, held, total = zip(*readings, strict=True)
    contexts = CONTEXT_BYTES * len(readings)
    asked = int(max(share or DEFAULT_SHARE, sum(own.values())) * total[0])
    caps = {name: int(part * total[0]) for name, part in own.items()}
    for name, cap in caps.items():
        if not needs[name].block_bytes and (claim := needs[name].holding(0)) > cap:
            line = "Stage '%s' takes %s, above its gpu_memory_utilization (%s): it has no KV cache to shrink."
            logger.warning(line, name, gib(claim), gib(cap))
    # Beside all graph pools, one step runs eagerly: before its capture, and later for logprobs. Its peak is
    # half of `working`. `free` already lacks the context itself, so half of its reservation serves for this.
    eager = max(need.working for need in needs.values()) // 2
    within_reach = min(free) + sum(held) - eager + contexts // 2
    if share is None:
        claims = (
            need.holding(FULL_REQUESTS * need.blocks_for(need.max_model_len)) for need in needs.values()
        )
        asked = max(asked, contexts + sum(claims))
    setting = "gpu_memory_utilization" if asked < within_reach else f"the memory free on {device}"
    return plan_memory(needs, min(asked, within_reach), contexts, setting, caps)
