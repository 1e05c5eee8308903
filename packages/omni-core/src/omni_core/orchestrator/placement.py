"""Assigns stages to workers, and each device's memory to its stages."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from omni_core.deployment import THINKER_KEYS, Deployment, StageOptions
from omni_core.errors import ConfigError
from omni_core.messages import Loaded
from omni_core.pipeline import Pipeline
from omni_core.planner import Grant, Need, plan_memory

CONTEXT_BYTES = 768 << 20
"""Allowed for a worker's CUDA context, kernels and captured graphs."""
DEFAULT_SHARE = 0.9
ROOM_FOR = 2
"""The default share grows until each KV cache holds this many longest requests."""


@dataclass
class Seat:
    """What one worker hosts, and where."""

    stages: dict[str, int]
    """Each with the number of its replica."""
    device: str
    node: str | None
    width: int = 1
    """How many GPUs it takes, counting from `device`."""

    def __str__(self) -> str:
        return ", ".join(f"'{name}'" + (f" (replica {n})" if n else "") for name, n in self.stages.items())


def assign_workers(pipeline: Pipeline, deployment: Deployment) -> list[Seat]:
    """Stages on one device share a worker, unless they ask for their own or have replicas."""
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
    seats: dict[Hashable, Seat] = {}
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
        if options.node is not None and deployment.distributed_executor_backend != "ray":
            raise ConfigError(
                "node needs distributed_executor_backend='ray'. Remove it, or add that.", "node"
            )
        for place, seat in _seats(stage.name, options):
            shared = seats.setdefault(place, seat)
            shared.stages |= seat.stages
            shared.width = max(shared.width, options.tensor_parallel_size)
    return list(seats.values())


def _seats(name: str, options: StageOptions) -> Iterator[tuple[Hashable, Seat]]:
    """A seat for each replica, and a key that is equal for stages which share a worker."""
    devices = options.replica_devices or (options.device,) * options.num_replicas
    if len(devices) != options.num_replicas:
        raise ConfigError(
            f"Stage '{name}' is given {len(devices)} devices, but num_replicas is {options.num_replicas}. "
            "Give one device, or one for each replica.",
            "devices",
        )
    for replica, device in enumerate(devices):
        device = {"cuda": "cuda:0"}.get(device, device)
        alone = options.process or options.num_replicas > 1
        yield (
            (name, replica) if alone else (device, options.node),
            Seat({name: replica}, device, options.node),
        )


def grant_memory(reports: Sequence[Loaded], deployment: Deployment) -> list[dict[str, Grant]]:
    """For each worker, its stages' shares."""
    sharers: defaultdict[str, dict[str, tuple[int, str]]] = defaultdict(dict)
    hosts = Counter(name for report in reports for name in report.stages)
    for index, report in enumerate(reports):
        for name, stage in report.stages.items():
            sharers[stage.memory][name if hosts[name] == 1 else f"{name} in worker {index}"] = index, name
    grants: list[dict[str, Grant]] = [{} for _ in reports]
    for memory, stages in sharers.items():
        needs = {label: reports[index].stages[name].need for label, (index, name) in stages.items()}
        index, name = next(iter(stages.values()))
        if (device := reports[index].stages[name].device) == "cpu":
            budget = deployment.cpu_memory_bytes or reports[index].host_memory * 3 // 4
            plan = plan_memory(needs, budget, 0, "cpu_memory_bytes")
        else:
            readings = [report.gpu_memory[memory] for report in reports if memory in report.gpu_memory]
            plan = _plan_gpu(device, needs, readings, deployment.gpu_memory_utilization)
        for label, (index, name) in stages.items():
            grants[index][name] = plan[label]
    return grants


def _plan_gpu(
    device: str, needs: dict[str, Need], readings: list[tuple[int, int, int]], share: float | None
) -> dict[str, Grant]:
    free, held, total = zip(*readings, strict=True)
    contexts = CONTEXT_BYTES * len(readings)
    asked = int((share or DEFAULT_SHARE) * total[0])
    if share is None:
        claims = (need.holding(ROOM_FOR * need.blocks_for(need.max_model_len)) for need in needs.values())
        asked = max(asked, contexts + sum(claims))
    within_reach = min(free) + sum(held)
    setting = "gpu_memory_utilization" if asked < within_reach else f"the memory free on {device}"
    return plan_memory(needs, min(asked, within_reach), contexts, setting)
