"""Greedy answers of the small Qwen3-Omni, to compare between deployments."""

import asyncio

from msgspec.structs import replace

from omni_core.outputs import Audio, Text
from testing.reference import omni_cases
from testing.reference.parity import Spoken, assert_same

NAMES = ("text", "image", "audio", "video")


def submit(engine, name, frames=10):
    thinker, talker, vocoder = (stage.sampling for stage in engine.pipeline.numbered)
    talker = replace(talker, max_tokens=frames, temperature=0.0, ignore_eos=True)
    sampling = [replace(thinker, max_tokens=7), talker, vocoder]
    return engine.submit(engine.plan(omni_cases.request(omni_cases.CASES[name], sampling)))


async def read(stream):
    items = [item async for _, item in stream]
    tokens = [id for item in items if isinstance(item, Text) for id in item.token_ids]
    return tokens, Spoken.join([item for item in items if isinstance(item, Audio)])


def answers(engine):
    async def together():
        return await asyncio.gather(*(read(submit(engine, name)) for name in NAMES))

    return asyncio.run(together())


def assert_equal(ours, theirs):
    for (tokens, spoken), (their_tokens, their_speech) in zip(ours, theirs, strict=True):
        assert tokens == their_tokens and spoken.waveform.std() > 0.05
        assert_same(spoken, their_speech)
