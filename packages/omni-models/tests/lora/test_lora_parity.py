"""Each family with adapters that PEFT wrote, against the model that PEFT merges them into, in float32.

The merged weights run in a plain engine, which the families' own tests hold to their references. With a GPU,
the engine with adapters runs its graphs.
"""

import asyncio
import copy
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from omni_core import Deployment, StageOptions
from omni_core.orchestrator import Orchestrator
from omni_core.request import Lora
from testing.checkpoints import adapters, tiny_asr, tiny_qwen2_5_omni, tiny_qwen3_omni, trained
from testing.checkpoints.adapters import ATTENTION, answer, linear_layers
from testing.checkpoints.trained import same

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WRITERS = {
    "text": lambda folder: trained.write_text(folder, tie_word_embeddings=False),
    "qwen3_tts": trained.write_tts,
    "qwen3_omni": tiny_qwen3_omni.write,
    "qwen2_5_omni": tiny_qwen2_5_omni.write,
    "qwen3_asr": tiny_asr.write,
}
USES = [None, Lora("whole"), Lora("part"), Lora("whole", 0.5), Lora("patterned")]
"""One more adapter than there are slots."""
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def recipes(family, model):
    """For each adapter: the attribute that was trained, if not the whole model, and its settings."""
    patterned = {
        "use_rslora": True,
        "rank_pattern": {"v_proj": 7},
        "alpha_pattern": {r"1\.self_attn\.o_proj": 20},
    }
    if family == "text":
        return {
            "whole": (None, {"target_modules": linear_layers(model, ""), "r": 16}),
            "part": (None, {"target_modules": ["q_proj", "up_proj"]}),
            "patterned": (None, {"target_modules": ATTENTION, **patterned}),
        }
    if family == "qwen3_asr":
        layers = linear_layers(model, "model.language_model")
        return {
            "whole": (None, {"target_modules": layers}),
            "part": ("model", {"target_modules": ["gate_proj"]}),
            "patterned": (None, {"target_modules": ATTENTION, "only": "model.language_model", **patterned}),
        }
    if family == "qwen3_tts":
        return {
            "whole": (None, {"target_modules": linear_layers(model, "talker"), "r": 16}),
            "part": ("talker", {"target_modules": ["down_proj", "small_to_mtp_projection"]}),
            "patterned": (None, {"target_modules": ATTENTION, **patterned}),
        }
    experts = {"target_parameters": [*STACKS, "mlp.gate.weight"]} if family == "qwen3_omni" else {}
    if experts:
        patterned["alpha_pattern"] |= {"down_proj": 3}
    return {
        "whole": (None, {"target_modules": linear_layers(model, "thinker", "talker"), **experts}),
        # Only the thinker's states reach the talker, and its pairs in the encoders are zero.
        "part": ("thinker", {"target_modules": ATTENTION, "only": "model"}),
        "patterned": (
            None,
            {"target_modules": ATTENTION, "only": "talker", **patterned}
            | ({"target_parameters": STACKS} if experts else {}),
        ),
    }


@pytest.fixture(scope="module", params=WRITERS)
def case(request, tmp_path_factory):
    family, root = request.param, tmp_path_factory.mktemp("model")
    WRITERS[family](folder := root / "base")
    model, plain = adapters.trainable(family, folder), trained.chain(folder)
    asked, written = trained.request(family, plain.pipeline), recipes(family, model)
    for seed, (name, (part, settings)) in enumerate(written.items()):
        adapters.write(getattr(model, part) if part else model, root / name, seed, **settings)
    expected = {None: plain.answer(asked)}
    for use in USES[1:]:
        own, (part, _) = copy.deepcopy(model), written[use.name]
        adapters.merge(getattr(own, part) if part else own, root / use.name, use.scale or 1)
        assert not plain.update(dict(own.state_dict()))
        expected[use] = plain.answer(asked)
        if family == "text":
            prompt = torch.tensor([plain.processor.plan(asked, {"thinker": 512}).prompt_token_ids])
            ids = own.generate(prompt, do_sample=False, max_new_tokens=6, eos_token_id=None)
            assert ids[0, prompt.shape[1] :].tolist() == expected[use][0]
    limits = trained.LIMITS | {"max_num_seqs": 8}
    options = StageOptions(device=DEVICE, enable_lora=True, max_loras=2, **limits)
    with Orchestrator(str(folder), Deployment(defaults=options, enable_sleep_mode=True)) as engine:
        for name in written:
            engine.adapters.add(name, root / name)
        yield SimpleNamespace(engine=engine, request=asked, expected=expected)


def check(case, uses):
    async def together():
        return await asyncio.gather(*(answer(case.engine, replace(case.request, lora=use)) for use in uses))

    for use, got in zip(uses, asyncio.run(asyncio.wait_for(together(), 300)), strict=True):
        assert same(got, case.expected[use]), use


def test_the_adapters_all_change_the_answer(case):
    assert len({repr(one[:2]) for one in case.expected.values()}) == len(USES)


def test_alone_and_after_a_cache_hit_under_another_adapter(case):
    def hits():
        usage = case.engine.usage()
        return sum(usage[stage].cache_hits for stage in case.engine.loras["whole"].stages)

    check(case, USES[:1])
    for use in USES[1:3]:
        check(case, [use])
        before = hits()
        check(case, [use])
        assert hits() > before
    for use in [*USES[3:], None]:
        check(case, [use])


def test_mixed_in_one_batch(case):
    case.engine.reset_caches()
    case.engine.lifecycle.pause("keep", clear_cache=False)

    async def together():
        answers = asyncio.gather(*(answer(case.engine, replace(case.request, lora=use)) for use in USES))
        await asyncio.sleep(0)
        await asyncio.to_thread(case.engine.lifecycle.resume)
        return await asyncio.wait_for(answers, 300)

    for use, got in zip(USES, asyncio.run(together()), strict=True):
        assert same(got, case.expected[use]), use


@pytest.mark.parametrize("level", [1, 2])
def test_after_a_sleep(case, level):
    check(case, USES[1:2])
    case.engine.lifecycle.sleep(level, "wait")
    case.engine.lifecycle.wake()
    check(case, USES[1:3])
