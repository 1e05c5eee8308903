"""Count how many experts a step of 64 requests reaches with random weights. Fewer would flatter throughput.

    python benchmarks/experts.py FOLDER

FOLDER holds Qwen3-Omni's configs and tokenizer. The last line printed is one JSON object.
"""

import argparse
import json
import statistics
from functools import partial
from unittest.mock import Mock

import torch

from omni_core import Deployment, StageOptions
from omni_core.device import Device
from omni_core.messages import Add, Launch, WireLeg, encode
from omni_core.planner import Grant
from omni_core.request import Message, Request
from omni_core.stage import StageContext
from omni_core.worker.router import Router
from omni_entrypoints.bench.texts import text
from omni_models.layers.moe import SparseMLP
from omni_models.qwen3_omni import family

BATCH, STEPS, CONTEXT = 64, 32, 256


def count(reached: list[int], top_k: int, gate: object, inputs: object, logits: torch.Tensor) -> None:
    if len(logits) == BATCH:
        reached.append(len(logits.topk(top_k).indices.unique()))


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    options = StageOptions(load_format="dummy", enforce_eager=True, max_num_seqs=BATCH, max_model_len=CONTEXT)
    deployment, device = Deployment(defaults=options), "cuda" if torch.cuda.is_available() else "cpu"
    files = family.fetch(parser.parse_args().folder, deployment)
    pipeline = family.pipeline(files, deployment)
    stages, reached, even = {}, {}, {}
    for spec in pipeline.numbered[:2]:
        stage = stages[spec.name] = spec.build(
            StageContext(spec.name, options, Device(spec.name, device, options))
        )
        stage.load()
        stage.start(Grant(BATCH * CONTEXT // 16, CONTEXT))
        reached[spec.name] = []
        for layer in stage.model.modules():
            if isinstance(layer, SparseMLP):
                layer.gate.register_forward_hook(partial(count, reached[spec.name], layer.top_k))
                even[spec.name] = len(layer.down) * (1 - (1 - layer.top_k / len(layer.down)) ** BATCH)
    router = Router(
        Launch(0, 0, 0, "", "", files, deployment, dict.fromkeys(stages, 0)), pipeline, stages, Mock()
    )
    processor, sampling = pipeline.processor(), [spec.sampling.clone() for spec in pipeline.numbered]
    for one in sampling[:2]:
        one.max_tokens, one.ignore_eos = STEPS, True
    for n in range(BATCH):
        request = Request(sampling=sampling, messages=[Message("user", text(0, n)[:60])])
        legs = processor.plan(request, dict.fromkeys(stages, CONTEXT)).legs[:2]
        router.receive(
            Add(n, 0, [WireLeg(leg.stage, encode(leg.input), leg.sampling, leg.output) for leg in legs])
        )
    for stage in stages.values():
        while stage.collect() or stage.deadline() is not None:
            if stage.deadline() is not None:
                stage.launch()
        router.flush()
    print(
        json.dumps(
            {name: {"mean": statistics.fmean(reached[name]), "if even": even[name]} for name in stages}
        )
    )


if __name__ == "__main__":
    main()
