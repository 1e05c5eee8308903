"""What a trainer needs of the Python fronts: samples, logprobs, versions, aborts and long batches."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
from msgspec.structs import replace
from transformers import LlamaConfig, LlamaForCausalLM

from omni_core import InvalidRequestError, SamplingParams, UnavailableError
from omni_core.orchestrator import OpenRequest
from omni_core.request import Request, Speech
from omni_entrypoints import Omni
from omni_entrypoints.api import generate as generation
from testing.checkpoints import tiny_qwen2_5_omni, tiny_tts
from testing.harness.inspection import as_async, open_requests, submitted_count
from testing.harness.serving import FRAME, SMALL, until

ROOM = 32


def speech(frames, **sampling):
    return {"prompt": "Hello.", "max_tokens": frames, "min_tokens": frames, "logprobs": 0, **sampling}


def sounds(output, key):
    return [completion.multimodal_output[key] for completion in output.outputs]


def distinct(values):
    return len({str(torch.as_tensor(value).tolist()) for value in values}) == len(values)


def usage(omni, stage):
    return omni._engine.orchestrator.usage()[stage]


async def read(outputs):
    return [output async for output in outputs]


@pytest.fixture(scope="module")
def tts(tmp_path_factory):
    folder = tiny_tts.write(tmp_path_factory.mktemp("tts"))
    with Omni(folder, **SMALL, max_num_requests=4, enable_sleep_mode=True) as omni:
        yield omni


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    with Omni(tiny_qwen2_5_omni.write(tmp_path_factory.mktemp("omni")), device="cpu") as omni:
        yield omni


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("text")
    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1)
    LlamaForCausalLM(LlamaConfig(vocab_size=26, **sizes)).save_pretrained(folder)
    letters = Tokenizer(models.BPE({chr(97 + n): n for n in range(26)}, []))
    PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder)
    with Omni(folder, device="cpu", max_num_requests=ROOM, max_num_seqs=ROOM) as omni:
        yield omni


def test_samples_are_distinct_repeatable_and_begin_with_the_single_one(tts, monkeypatch):
    [single] = tts.generate(speech(5, seed=7))
    orchestrator, plans = tts._engine.orchestrator, []
    plan = orchestrator.plan
    monkeypatch.setattr(orchestrator, "plan", lambda request: plans.append(request) or plan(request))
    first, again, near, unseeded = tts.generate([speech(5, n=6, seed=seed) for seed in (7, 7, 8, None)])
    assert len(plans) == 4
    assert [(one.index, one.finish_reason) for one in first.outputs] == [(n, "length") for n in range(6)]
    assert distinct([codes for output in (first, near, unseeded) for codes in sounds(output, "codes")])
    for key in ("codes", "logprobs", "audio"):
        torch.testing.assert_close(sounds(first, key), sounds(again, key), atol=1e-4, rtol=0)
        torch.testing.assert_close(sounds(first, key)[:1], sounds(single, key), atol=1e-4, rtol=0)
    for one in first.outputs:
        codes, logprobs = one.multimodal_output["codes"], one.multimodal_output["logprobs"]
        assert (logprobs.shape, logprobs.dtype, one.token_ids) == (
            (5, 16),
            torch.float32,
            codes[:, 0].tolist(),
        )
        assert one.cumulative_logprob == pytest.approx(logprobs.sum().item()) and (logprobs < 0).all()
    assert first.metrics["stages"][0]["num_tokens_out"] == 30


def test_streamed_pieces_hold_every_sample_and_join_into_the_whole(tts):
    prompt = speech(9, n=3, seed=1)
    [whole], pieces = tts.generate(prompt), asyncio.run(read(as_async(tts).generate(prompt)))
    assert len(pieces) > 1 and [piece.finished for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    assert all([one.index for one in piece.outputs] == [0, 1, 2] for piece in pieces)
    for key in ("codes", "logprobs", "audio"):
        by_sample = zip(*(sounds(piece, key) for piece in pieces), strict=True)
        joined = [torch.cat([part for part in parts if part is not None]) for parts in by_sample]
        torch.testing.assert_close(joined, sounds(whole, key), atol=1e-4, rtol=0)


def test_the_end_tokens_logprob_stands_beside_the_frames(tts):
    [long] = tts.generate(speech(4, seed=3, min_tokens=2))
    end = long.outputs[0].token_ids[3]
    [short] = tts.generate(speech(9, seed=3, min_tokens=2, stop_token_ids=[end]))
    ours, theirs = short.multimodal_output, long.multimodal_output
    assert (len(ours["logprobs"]), ours["stop_token_id"], theirs["stop_logprob"]) == (3, end, None)
    assert ours["stop_logprob"] == pytest.approx(theirs["logprobs"][3, 0].item(), abs=1e-5)
    total = ours["logprobs"].sum().item() + ours["stop_logprob"]
    assert short.outputs[0].cumulative_logprob == pytest.approx(total)


def test_samples_differ_in_every_stage_though_the_defaults_set_seeds(chat):
    def generate(thinker, talker):
        stages = [{"max_tokens": 4, "n": 3, **thinker}, {"max_tokens": 4, "ignore_eos": True, **talker}, {}]
        return chat.generate({"messages": [{"role": "user", "content": "Hi."}]}, stages)

    words, _ = generate({"temperature": 5.0, "logprobs": 0}, {})
    assert distinct([one.token_ids for one in words.outputs])
    assert all([[*step] for step in one.logprobs] == [[id] for id in one.token_ids] for one in words.outputs)
    words, sound = generate({}, {"n": 3, "logprobs": 0})
    assert len({one.text for one in words.outputs}) == 1 and distinct(sounds(sound, "codes"))
    assert [logprobs.shape for logprobs in sounds(sound, "logprobs")] == [(4, 1)] * 3
    _, sound = generate({}, {"temperature": 0.0})
    assert not distinct(sounds(sound, "codes")) and distinct(sounds(sound, "audio"))
    [refused] = generate({}, {"n": 2})
    assert "is set on stage 0" in refused.error


@pytest.mark.parametrize("asked", [{"n": 2}, {"logprobs": 0}])
def test_the_other_fronts_refuse_what_they_cannot_give(tts, asked):
    async def start():
        with tts._engine.call() as call:
            await call.start(
                Request(sampling=[SamplingParams(**asked), SamplingParams()], speech=Speech(text="A"))
            )

    with pytest.raises(InvalidRequestError, match=f"{next(iter(asked))} (must|of)"):
        asyncio.run(start())


@pytest.mark.parametrize("how", ["abort", "abort whole", "pause", "sleep"])
def test_an_aborted_batch_returns_what_it_has(tts, how, monkeypatch):
    monkeypatch.setattr(
        tts._engine, "options", replace(tts._engine.options, async_chunk=how != "abort whole")
    )
    with ThreadPoolExecutor() as pool, ExitStack() as afterwards:
        afterwards.callback(tts.wake_up)
        afterwards.callback(tts.resume_generation)
        steps = usage(tts, "code2wav").steps
        # Two prompts run, and up to four more wait with a plan. The seventh has none yet.
        batch = pool.submit(tts.generate, [speech(3000, n=2)] * 7)
        until(lambda: usage(tts, "code2wav").steps > steps + 6, 120)
        if how == "sleep":
            tts.sleep()
            with pytest.raises(UnavailableError, match="asleep"):
                tts.generate("Hello.")
        elif how == "pause":
            tts.pause_generation()
        else:
            tts.abort(list(open_requests(tts))[::-1])
        outputs = batch.result(60)
    assert [[one.finish_reason for one in output.outputs] for output in outputs] == [["abort"] * 2] * len(
        outputs
    )
    started = [one for output in outputs for one in output.outputs if one.token_ids]
    assert started and not outputs[-1].outputs[0].token_ids
    for one in started:
        sound = one.multimodal_output
        assert (
            len(sound["audio"]) / FRAME == len(sound["codes"]) == len(sound["logprobs"]) == len(one.token_ids)
        )
    until(lambda: not usage(tts, "talker").requests)


def test_a_sleep_that_keeps_requests_keeps_those_that_wait_for_room(tts):
    outputs = tts.generate([speech(2)] * 24, py_generator=True)
    first = next(outputs)
    tts.sleep(mode="keep")
    assert submitted_count(tts) < len(open_requests(tts))
    tts.wake_up()
    assert [output.outputs[0].finish_reason for output in (first, *outputs)] == ["length"] * 24


def test_a_failure_ends_every_sample(tts, monkeypatch):
    submit, submitted = OpenRequest.submit, []

    def spoil(request, plans, *rest, **options):
        plans[2].legs[0].sampling.stop_token_ids = [10**6]
        submitted.extend(submit(request, plans, *rest, **options))
        return submitted

    monkeypatch.setattr(OpenRequest, "submit", spoil)
    [output] = tts.generate(speech(3000, n=3))
    assert "stop_token_ids" in output.error and all(stream.ended for stream in submitted)


def test_outputs_name_the_weights_that_made_them(text):
    engine = as_async(text)

    async def across_an_update():
        outputs = engine.generate({"prompt": "abc", "max_tokens": 600, "ignore_eos": True, "n": 2})
        pieces = [await anext(outputs)]
        await engine.pause_generation(mode="keep")
        await engine.start_weight_update()
        await engine.update_weights({"model.norm.weight": torch.full((16,), 2.0)})
        await engine.finish_weight_update("step-1")
        await engine.resume_generation()
        return pieces + await read(outputs)

    first, *_, last = asyncio.run(across_an_update())
    [after] = text.generate({"prompt": "abc", "max_tokens": 1})
    versions = [(output.first_weight_version, output.weight_version) for output in (first, last, after)]
    assert versions == [(0, 0), (0, "step-1"), ("step-1", "step-1")]
    assert [len(one.token_ids) for one in last.outputs] == [600, 600]


@pytest.mark.parametrize("front", ["Omni", "AsyncOmni"])
def test_ten_thousand_prompts_wait_for_room_before_they_are_tokenized(text, front, monkeypatch):
    engine, ahead, lock = as_async(text), [], threading.Lock()
    plan = engine._engine.orchestrator.plan
    prompts = [
        {"prompt_token_ids": [n % 26, n // 26 % 26], "max_tokens": 1, "temperature": 0} for n in range(10_000)
    ]

    def watched(request):
        with lock:  # Those that have been planned, less those that have ended.
            ahead.append(len(ahead) + 1 - ended[0])
        return plan(request)

    async def counted(*arguments, **options):
        async for output in generate(*arguments, **options):
            ended[0] += output.finished
            yield output

    async def gathered():
        return [pieces[-1] for pieces in await asyncio.gather(*(read(engine.generate(p)) for p in prompts))]

    ended, generate = [0], generation.generate
    monkeypatch.setattr(engine._engine.orchestrator, "plan", watched)
    monkeypatch.setattr(generation, "generate", counted)
    outputs = text.generate(prompts) if front == "Omni" else asyncio.run(gathered())
    assert [output.prompt_token_ids for output in outputs] == [p["prompt_token_ids"] for p in prompts]
    answers = [output.outputs[0].token_ids for output in outputs]
    assert all(len(ids) == 1 for ids in answers) and answers[676:] == answers[:-676]
    assert max(ahead) <= 2 * ROOM and not open_requests(engine)
