"""Whole Omni engines on a GPU's graphs against the CPU, which other tests compare with Transformers."""

import asyncio

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from omni_core import Deployment, StageOptions
from omni_core.orchestrator import Orchestrator
from omni_core.outputs import Audio, Text
from testing.checkpoints import tiny_qwen2_5_omni, tiny_qwen3_omni
from testing.reference import omni_cases

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def answers(folder, device):
    async def one(engine, case):
        thinker, talker, vocoder = (stage.sampling for stage in engine.pipeline.numbered)
        thinker = replace(thinker, max_tokens=7, ignore_eos=True, logprobs=0)
        talker = replace(talker, max_tokens=12, ignore_eos=True, temperature=0.0)
        plan = engine.plan(omni_cases.request(case, [thinker, talker, vocoder]))
        items = [item async for _, item in engine.submit(plan)]
        text, audio = ([item for item in items if isinstance(item, kind)] for kind in (Text, Audio))
        ids = [id_ for item in text for id_ in item.token_ids]
        codes = np.concatenate([item.codes for item in audio]).tolist()
        logprobs = np.array([one.chosen for item in text for one in item.logprobs])
        return ids, codes, logprobs, np.concatenate([item.samples for item in audio])

    async def main(engine):
        # Twice, so that the second round comes from the caches.
        rounds = [await asyncio.gather(*(one(engine, c) for c in omni_cases.CASES.values())) for _ in "12"]
        assert engine.usage()["thinker"].cache_hits
        return rounds[0] + rounds[1]

    options = StageOptions(
        device=device, dtype="float32", max_num_seqs=4, max_num_batched_tokens=64, max_model_len=1024
    )
    with Orchestrator(str(folder), Deployment(defaults=options)) as engine:
        return asyncio.run(asyncio.wait_for(main(engine), 300))


@pytest.mark.parametrize("tiny", [tiny_qwen3_omni, tiny_qwen2_5_omni], ids=["qwen3", "qwen2_5"])
def test_graphs_give_the_cpus_text_codes_and_sound(tmp_path, tiny):
    folder = tiny.write(tmp_path)
    for got, expected in zip(answers(folder, "cuda"), answers(folder, "cpu"), strict=True):
        assert got[:2] == expected[:2] and (len(got[0]), len(got[1])) == (7, 12)
        for ours, theirs in zip(got[2:], expected[2:], strict=True):
            assert np.abs(ours - theirs).max() <= 1e-4 * np.abs(theirs).max()
