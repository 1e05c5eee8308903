"""How many of Qwen3-Omni's experts a full step reaches with random weights. Fewer flatter throughput."""

import statistics
from functools import partial

import torch

from benchmarks.direct import Stages, add, finish, notices
from benchmarks.harness import Rows
from benchmarks.setting import QWEN3_OMNI, Run
from omni_core.outputs import Finished
from omni_core.request import Message
from omni_core.stage import Job, Sent
from omni_entrypoints.bench.texts import text
from omni_models.layers.moe import SparseMLP

CONTEXT = 256


def _count(
    reached: list[int], batch: int, top_k: int, gate: object, inputs: object, logits: torch.Tensor
) -> None:
    if len(logits) == batch:
        reached.append(len(logits.topk(top_k).indices.unique()))


@torch.inference_mode()
def reached(run: Run) -> Rows:
    batch = run.sizes.busy
    stages = Stages(
        run.folder(QWEN3_OMNI), run.device, batch, CONTEXT, load_format="dummy", enforce_eager=True
    )
    sampling = {"max_tokens": run.sizes.tokens, "ignore_eos": True}
    plans = [stages.plan(sampling, messages=[Message("user", text(0, n)[:60])]) for n in range(batch)]
    before: list[Job] = []
    for number, name in enumerate(("thinker", "talker")):
        stage, _ = stages.start(name)
        counts: list[int] = []
        layers = [layer for layer in stage.model.modules() if isinstance(layer, SparseMLP)]
        for layer in layers:
            layer.gate.register_forward_hook(partial(_count, counts, batch, layer.top_k))
        jobs = add(stage, [legs[number] for legs in plans], has_upstream=bool(before), has_downstream=True)
        for job in before:
            for sent in notices(job, Sent):
                stage.feed(job.id, sent.payload)
            stage.end(job.id, notices(job, Finished)[0].reason)
        finish(stage)
        before, experts = jobs, len(layers[0].down)
        even = experts * (1 - (1 - layers[0].top_k / experts) ** batch)
        mean = statistics.fmean(counts)
        yield name, {"experts": experts, "mean_reached": mean, "if_even": even, "evenness": mean / even}
