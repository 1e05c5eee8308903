"""Qwen3-TTS when listeners stall and when a talker goes wrong."""

import asyncio
import time
from collections import defaultdict

import numpy as np
import pytest
import torch

from omni_core import Deployment, SamplingParams, StageOptions
from omni_core.ipc.connectors import Connectors, Node
from omni_core.ipc.messages import ORCHESTRATOR, Add, Failure, WireLeg, encode
from omni_core.orchestrator import Orchestrator
from omni_core.outputs import Audio
from omni_core.request import Request, Speech
from omni_core.stage import OUTPUT_WINDOW, Job, Sent
from omni_core.worker.router import Router
from omni_models.qwen3_tts import config, family
from testing.checkpoints import tiny_tts
from testing.harness import stages


def request(text, frames):
    sampling = SamplingParams(seed=1, max_tokens=frames, min_tokens=frames)
    return Request(sampling=[sampling, SamplingParams()], speech=Speech(text=text))


async def listen(stream):
    chunks = [item async for _, item in stream if isinstance(item, Audio)]
    return np.concatenate([chunk.codes for chunk in chunks]), np.concatenate(
        [chunk.samples for chunk in chunks]
    )


@pytest.mark.parametrize("process", [False, True], ids=["one worker", "a worker per stage"])
def test_a_new_request_finishes_among_more_stalled_listeners_than_slots(tmp_path, process):
    talker = config.read(tiny_tts.write(tmp_path)).model.talker_config
    token_bytes = 8 * talker.num_hidden_layers * talker.num_key_value_heads * talker.head_size
    options = StageOptions(
        load_format="dummy",
        process=process,
        max_num_seqs=2,
        max_model_len=320,
        kv_cache_memory_bytes=2 * 320 * token_bytes,
        codec_chunk_frames=1,
    )

    async def main(engine):
        def submit(text, frames):
            return engine.submit(engine.plan(request(text, frames)))

        alone = await listen(submit("New", 12))
        # Long enough to use up the credits of both edges, so that each stays stuck in both stages.
        stalled = [submit(f"Old {n}", 280) for n in range(3)]
        deadline = time.monotonic() + 240
        while any(len(stream.items) < OUTPUT_WINDOW["audio"] for stream in stalled):
            assert time.monotonic() < deadline
            await asyncio.sleep(0.1)
        codes, samples = await listen(submit("New", 12))
        assert np.array_equal(codes, alone[0]) and np.allclose(samples, alone[1], atol=1e-5)
        usage = engine.usage().values()
        assert all(stage.requests == 3 and stage.preemptions for stage in usage)

        # The first has lost its place in both stages, and goes on as if it never had.
        for stream in stalled[1:]:
            stream.abort()
        codes, samples = await listen(stalled[0])
        alone = await listen(submit("Old 0", 280))
        assert np.array_equal(codes, alone[0]) and np.allclose(samples, alone[1], atol=1e-5)
        assert not any(stage.requests or stage.slots or stage.blocks for stage in engine.usage().values())

    with Orchestrator(str(tmp_path), Deployment(defaults=options, stall_timeout=600)) as engine:
        asyncio.run(asyncio.wait_for(main(engine), 500))


@pytest.mark.parametrize(("book", "code"), [(0, 2149), (0, 3071), (15, -1)])
def test_a_special_id_from_the_talker_never_reaches_the_vocoder(tmp_path, book, code):
    files, deployment = family.fetch(str(tiny_tts.write(tmp_path)), Deployment()), Deployment()
    pipeline = family.pipeline(files, deployment)
    running = {spec.name: stages.start(spec, load_format="dummy") for spec in pipeline.stages}
    heard, seen = defaultdict(list), []

    class Front:
        def send(self, address, report):
            assert address == ORCHESTRATOR
            for id_, _, item in report.items:
                heard[id_].append(item)

    sample, steps = running["talker"].model.sample, iter(range(100))

    def faulty(hidden, draw):
        ids = sample(hidden, draw)
        if next(steps) == 3:
            ids[1, book] = code
        return ids

    running["talker"].model.sample = faulty
    running["code2wav"].model.register_forward_pre_hook(
        lambda _, inputs: seen.append(inputs[0].flatten().clone())
    )
    router = Router(0, pipeline, running, Front(), Connectors(deployment, Node()))
    processor = pipeline.processor()
    for id_ in range(3):
        plan = processor.plan(request(f"Text {id_}", 8), {"talker": 100})
        router.receive(
            Add(id_, 0, [WireLeg(x.stage, encode(x.input), x.sampling, x.output, 0) for x in plan.legs]),
            (ORCHESTRATOR, 0),
        )
    for stage in running.values():
        stages.drive(stage)
        router.flush()
    assert [sum(len(x.codes) for x in heard[id_] if isinstance(x, Audio)) for id_ in (0, 2)] == [8, 8]
    assert isinstance(heard[1][-1], Failure) and "'code2wav'" in heard[1][-1].message
    assert torch.cat(seen).min() >= 0 and torch.cat(seen).max() < 2048
    assert not any(stage.usage().requests or stage.usage().slots for stage in running.values())


def test_the_talker_cannot_sample_a_special_id(tmp_path):
    files = family.fetch(str(tiny_tts.write(tmp_path)), Deployment())
    pipeline = family.pipeline(files, Deployment())
    stage = stages.start(pipeline.stages[0], load_format="dummy")
    special = torch.arange(3072) >= 2048
    stage.model.codec_head.register_forward_hook(lambda _, __, logits: logits + 1000 * special)
    leg = pipeline.processor().plan(request("Text", 8), {"talker": 100}).legs[0]
    leg.sampling.min_tokens = 3
    job = Job(0, leg.input, leg.sampling, has_downstream=True)
    stages.drive(stage, [job])
    # The end token alone gets through, as soon as it may.
    assert [sent.payload.codes.max() < 2048 for sent in stages.notices(job, Sent)] == [True] * 3
