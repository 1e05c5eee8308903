"""Builds the report that `omni plan` prints."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from omni_core import ConfigError, Deployment
from omni_core.device import accelerator
from omni_core.device.budget import BLOCK_SIZE, MemoryBudget, MemoryDemand, gib
from omni_core.errors import TooLittleMemoryError
from omni_core.ipc.messages import Loaded
from omni_core.orchestrator.plan.forecast import Forecast
from omni_core.orchestrator.plan.placement import CONTEXT_BYTES, DEFAULT_SHARE
from omni_core.orchestrator.plan.savings import advice, quantized_weights
from omni_core.orchestrator.plan.spec import EngineSpec
from omni_entrypoints.cli.settings import changed
from omni_entrypoints.config.options import translate
from omni_entrypoints.config.resolve import fit
from omni_entrypoints.engine import progress

SHOWN_APART = (
    "device",
    "replica_devices",
    "rank_devices",
    "dtype",
    "default_sampling_params",
    "input_connector",
)
NOTE = """
Memory is an estimate. Weights, state and KV cache per token are counted from the model's config.
For vLLM they are scaled from those, and shown on a thinker's first GPU only. Activations are measured
at the start, and scaled here from what an H100 showed, so a KV cache may come out different."""


def report(model: str, keywords: Mapping[str, Any], gpu_gib: float | None) -> Iterator[str]:
    """Yield the report. Raises the `ConfigError` that a start would; for lack of memory, only at the end."""
    if gpu_gib is not None and math.isnan(gpu_gib):
        raise ConfigError("--gpu-gib must be a number.")
    deployment, frontend = translate(keywords)
    with progress.downloads():
        engine_spec = EngineSpec.fetch(model, deployment, partial(fit, model, frontend), weights=False)
    deployment, pipeline = engine_spec.deployment, engine_spec.pipeline
    gpu_bytes = int((gpu_gib or 0) * 2**30)
    forecast = Forecast.of(engine_spec, gpu_bytes)
    workers, budgets = forecast.workers, forecast.budgets

    yield f"Model: {model}"
    wide = changed(deployment) + changed(frontend)
    yield f"Engine: {', '.join(wide) or 'defaults'}"
    for spec in pipeline.stages:
        number = pipeline.number(spec.name)
        aligns = pipeline.aligner and spec in pipeline.aligner.stages
        title = f"Stage {number}" if spec.numbered else "Aligner stage" if aligns else "Input stage"
        yield f"\n{title}: {spec.name}" + (f", gives {spec.output}" if spec.output else "")
        for index, (placement, worker) in enumerate(zip(engine_spec.placements, workers, strict=True)):
            if placed := worker.stages.get(spec.name):
                gpus = placement.gpus if "tensor_parallel_size" in spec.options else ()
                devices = ",".join(accelerator.spelled_out(f"gpu:{n}") for n in gpus)
                node = f" of node {placement.node}" if placement.node else ""
                yield f"  worker {index} on {devices or placed.device}{node}, in {placed.dtype}"
                yield from _memory(placed.need, budgets[index].get(spec.name))
                on_gpu = placed.device != "cpu"
        if sizes := quantized_weights(spec, deployment.stages[spec.name], on_gpu):
            yield f"  weights if quantized: {', '.join(f'{n} {gib(size)}' for n, size in sizes.items())}"
        if settings := changed(deployment.stages[spec.name], SHOWN_APART):
            yield f"  settings: {', '.join(settings)}"
        if spec.numbered and spec.output != "audio":
            yield f"  sampling: {', '.join(changed(spec.sampling)) or 'defaults'}"
    if pipeline.edges:
        yield "\nEdges"
    for source, target in pipeline.edges:
        yield f"  {source} -> {target}: {_connector(engine_spec, source, target)}"
    yield "\nMemory"
    yield from _budgets(workers, budgets, deployment)
    if forecast.shrunk_context:
        fix = advice(engine_spec, forecast, gpu_bytes)
        yield f"  The default context is cut to {forecast.shrunk_context} tokens to fit. {fix}".rstrip()
    yield NOTE
    if isinstance(forecast.failure, TooLittleMemoryError):
        raise TooLittleMemoryError(f"{forecast.failure} {advice(engine_spec, forecast, gpu_bytes)}".rstrip())
    if forecast.failure:
        raise forecast.failure


def _memory(need: MemoryDemand, budget: MemoryBudget | None) -> Iterator[str]:
    if not need.weights:
        yield "    memory not estimated"
        return
    batch = f", max_num_seqs {need.max_num_seqs}" if need.max_num_seqs else ""
    yield f"    weights {gib(need.weights)} ({need.weights} bytes), state {gib(need.slots)}{batch}"
    if need.block_bytes:
        line = f"    KV cache {need.block_bytes // BLOCK_SIZE} bytes a token"
        if budget:
            line += f", {gib(budget.blocks * need.block_bytes)} ({budget.blocks * BLOCK_SIZE} tokens)"
        yield f"{line}, max_model_len {(budget or need).max_model_len}"


def _budgets(
    workers: list[Loaded], budgets: list[dict[str, MemoryBudget]], deployment: Deployment
) -> Iterator[str]:
    placed = [item for worker in workers for item in worker.stages.items()]
    for memory in dict.fromkeys(stage.memory for _, stage in placed):
        totals = [worker.gpu_memory[memory][2] for worker in workers if memory in worker.gpu_memory]
        least = sum(s.need.holding(s.need.least_blocks) for _, s in placed if s.memory == memory)
        own = sum(
            deployment.stages[name].gpu_memory_utilization or 0 for name, s in placed if s.memory == memory
        )
        share = max(deployment.gpu_memory_utilization or DEFAULT_SHARE, own)
        if not totals:
            limit = gib(deployment.cpu_memory_bytes or workers[0].host_memory * 3 // 4)
        elif totals[0]:
            limit = f"{gib(share * totals[0])} ({share:g} of {gib(totals[0])})"
            planned = CONTEXT_BYTES * len(totals) + sum(
                worker.stages[name].need.holding(budget.blocks)
                for worker, given in zip(workers, budgets, strict=True)
                for name, budget in given.items()
                if worker.stages[name].memory == memory
            )
            limit += f", raised to {gib(planned)} for the KV caches" if planned > share * totals[0] else ""
        else:
            limit = f"{share:g} of a GPU that this machine lacks: give its size with --gpu-gib"
        yield f"  {memory}: needs at least {gib(least + CONTEXT_BYTES * len(totals))}; the budget is {limit}"


def _connector(engine_spec: EngineSpec, source: str, target: str) -> str:
    if any(source in placement.stages and target in placement.stages for placement in engine_spec.placements):
        return "by reference, within a worker"
    deployment = engine_spec.deployment
    name = deployment.stages[target].input_connector or deployment.connector
    on_ray = deployment.distributed_executor_backend == "ray"
    return name if name != "auto" else "shm, or zmq between machines" if on_ray else "shm"
