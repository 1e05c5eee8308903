"""Text models on a real vLLM, against the native runner in fp32."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import transformers

from omni_core import Deployment, InvalidRequestError, SamplingParams, StageOptions
from omni_core.outputs import Finished, Text
from omni_core.sampling import StructuredOutputsParams
from omni_core.stage import Job, StageContext
from omni_core.weights.manager import NativeWeightManager
from omni_models.processing.constraints import Constraints, Function, Grammar
from omni_models.text import family
from omni_models.text.messages import TextChunk, ThinkerInput
from testing.checkpoints import trained
from testing.harness import stages

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1200)]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "The capital of France is",
    "One, two, three, four,",
    "<|im_start|>user\nSay hello.<|im_end|>\n<|im_start|>assistant\n",
    "The keeper climbed the stairs every evening at six and trimmed the wick. " * 10 + "One night",
]


def start(engine):
    options = {"engine": engine, "max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 64}
    deployment = Deployment(defaults=StageOptions(**options))
    (spec,) = family.pipeline(family.fetch(SMOL, deployment), deployment).stages
    return stages.start(spec, **options)


@pytest.fixture(scope="module")
def native():
    return start("native")


@pytest.fixture(scope="module")
def shim():
    stage = start("vllm")
    yield stage
    stage.close()


@pytest.fixture(scope="module")
def prompts():
    return transformers.AutoTokenizer.from_pretrained(SMOL)(PROMPTS).input_ids


def job(number, prompt, **sampling):
    params = SamplingParams(**{"temperature": 0, "max_tokens": 12, **sampling})
    return Job(number, ThinkerInput(ids=prompt), params)


def run(stage, prompts, **sampling):
    jobs = [job(number, prompt, **sampling) for number, prompt in enumerate(prompts)]
    stages.drive(stage, jobs)
    assert stage.usage().requests == stage.usage().slots == 0
    return jobs


def result(job):
    assert stages.notices(job, Exception) == []
    (end,) = stages.notices(job, Finished)
    chunks = [(chunk.text, chunk.token_ids) for chunk in stages.notices(job, Text)]
    return chunks, end.reason, end.stop_reason, end.tokens_in, end.tokens_out


@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"max_tokens": 1},
        {"stop": ["six", "Paris"]},
        {"logit_bias": {28: -100.0, 30: 4.0}, "repetition_penalty": 1.4},
        {"allowed_token_ids": list(range(300, 900))},
        {"stop_token_ids": [28], "min_tokens": 3},
        {"ignore_eos": True, "repetition_penalty": 1.4, "presence_penalty": 0.5, "frequency_penalty": 0.5},
    ],
    ids=str,
)
def test_greedy_replies_are_the_native_runners(shim, native, prompts, sampling):
    assert list(map(result, run(shim, prompts, **sampling))) == list(
        map(result, run(native, prompts, **sampling))
    )


def test_prompt_logprobs_are_the_native_runners_also_when_the_prompt_is_cached(shim, native, prompts):
    run(shim, prompts[3:], max_tokens=1)
    ours, theirs = (
        stages.notices(run(stage, prompts[3:], prompt_logprobs=2, max_tokens=1)[0], Text)[0].prompt_logprobs
        for stage in (shim, native)
    )
    assert ours.chosen == pytest.approx(theirs.chosen, abs=2e-3)
    assert ours.top_logprobs == pytest.approx(theirs.top_logprobs, abs=2e-3)
    assert (ours.top_ids == theirs.top_ids).mean() > 0.98 and (ours.ranks == theirs.ranks).mean() > 0.98


def test_words_and_grammars_are_refused_but_for_a_forced_call_that_is_not_strict(shim, prompts):
    def refused(constraints, **sampling):
        one = job(0, prompts[0], **sampling)
        one.input.constraints = constraints
        stages.drive(shim, [one])
        return [error.param for error in stages.notices(one, InvalidRequestError)]

    output = StructuredOutputsParams(regex="a", field="response_format")
    assert refused(Constraints([[5]]), bad_words=["a"]) == ["bad_words"]
    assert refused(Constraints(grammar=Grammar(output=output)), structured_outputs=output) == [output.field]
    for strict in (False, True):
        grammar = Grammar(functions=[Function("f", "{}", strict)], forced=True)
        assert refused(Constraints(grammar=grammar)) == ["tools"] * strict


def test_logprobs_are_the_native_runners(shim, native, prompts):
    ours, theirs = (
        [entry for chunk in stages.notices(done, Text) for entry in chunk.logprobs]
        for stage in (shim, native)
        for done in run(stage, prompts[:1], logprobs=3, repetition_penalty=2.0)
    )
    assert len(ours) == 12
    assert any(entry.chosen < entry.top[0][1] for entry in ours)
    for our, their in zip(ours, theirs, strict=True):
        assert our.chosen == pytest.approx(their.chosen, abs=2e-3)
        assert list(dict(our.top)) == list(dict(their.top))
        assert dict(our.top) == pytest.approx(dict(their.top), abs=2e-3)


def test_a_seed_repeats_a_draw(shim, prompts):
    first, again, other = (
        result(run(shim, prompts[:1], temperature=1.5, top_k=50, min_p=0.001, seed=seed)[0])
        for seed in (-1, -1, 2)
    )
    assert first == again != other


def test_the_prefix_cache_hits_until_it_is_reset(shim, prompts):
    def hits():
        before = shim.usage().cache_hits
        run(shim, prompts[-1:], max_tokens=1)
        return shim.usage().cache_hits - before

    shim.reset_cache()
    assert (hits(), hits()) == (0, 128)


def test_a_request_without_credit_waits_and_loses_nothing(shim, prompts):
    held, free = job(0, prompts[1]), job(1, prompts[1])
    held.output_credit = 2
    stages.drive(shim, [held, free])
    assert len(stages.notices(held, Text)) == 2
    assert (shim.usage().requests, shim.usage().slots) == (1, 0)
    held.output_credit = 100
    stages.drive(shim)
    assert result(held) == result(free)


def test_an_aborted_request_says_no_more(shim, prompts):
    aborted, other = job(0, prompts[1], max_tokens=200, ignore_eos=True), job(1, prompts[0])
    aborted.output_credit = 1
    for each in (aborted, other):
        shim.add(each)
    while not aborted.outbox:
        shim.launch()
        shim.collect()
        time.sleep(0.01)
    shim.abort(0)
    aborted.output_credit = 100
    stages.drive(shim)
    assert len(aborted.outbox) == 1
    assert result(other)[-1] == 12
    assert shim.usage().requests == shim.usage().slots == 0


def test_bad_ids_never_reach_vllm(shim, prompts):
    for bad in (job(0, [1, 10**6]), job(0, [1] * 256), job(0, prompts[0], stop_token_ids=[10**6])):
        with pytest.raises(InvalidRequestError):
            shim.add(bad)
    assert shim.usage().requests == 0


def test_a_cascades_prompt_arrives_late(shim, native):
    results = []
    for stage in (shim, native):
        late = job(0, [])
        late.input = ThinkerInput(around=("Question: ", "\nAnswer:"))
        stages.drive(stage, [late])
        stage.feed(0, TextChunk("What is two plus two?"))
        stage.end(0, "stop")
        stages.drive(stage)
        results.append(result(late))
    assert results[0] == results[1]


def test_a_pause_holds_vllm_back(shim, prompts):
    paused = job(0, prompts[1], max_tokens=40, ignore_eos=True)
    shim.add(paused)
    while not paused.outbox:
        shim.launch()
        shim.collect()
    shim.pause()
    stages.drive(shim)
    said = len(paused.outbox)
    time.sleep(1)
    stages.drive(shim)
    assert len(paused.outbox) == said < 40
    shim.resume()
    stages.drive(shim)
    assert result(paused) == result(run(shim, prompts[1:2], max_tokens=40, ignore_eos=True)[0])


@torch.inference_mode()
def test_parts_of_fused_layers_and_a_tied_head_are_updated(shim, native, prompts):
    weight_managers = {
        shim: shim.weight_manager,
        native: NativeWeightManager(StageContext("thinker", native._options, native._device)),
    }
    folder, before = shim._thinker.folder, result(run(shim, prompts[:1])[0])
    old = trained.stored(folder)
    q, k, v = (f"model.layers.3.self_attn.{name}_proj.weight" for name in "qkv")
    new = {q: -old[q], "lm_head.weight": old["model.embed_tokens.weight"].flip(0)}

    def update(stage, tensors):
        stage.reset_cache()
        assert weight_managers[stage].check(tensors, ["thinker"]) == set(tensors)
        weight_managers[stage].write(tensors, ["thinker"])
        return weight_managers[stage].commit()

    assert update(shim, new) == update(native, new) == []
    after = result(run(shim, prompts[:1])[0])
    assert before != after == result(run(native, prompts[:1])[0])
    # vLLM reloads q with k, and no folder holds the q that was sent.
    assert update(shim, {k: old[k]}) == [q]
    assert update(shim, {q: new[q]}) == []
    assert result(run(shim, prompts[:1])[0]) == after
    assert v not in shim.weight_manager.provenance().sent
    for stage, weight_manager in weight_managers.items():
        stage.reset_cache()
        weight_manager.write_folder(str(folder), ["thinker"])
        assert weight_manager.commit() == []
    assert result(run(shim, prompts[:1])[0]) == before
    assert not list(Path(shim._context.scratch).glob("weights-*.safetensors"))


def test_a_hang_in_vllm_is_noticed(shim, prompts, monkeypatch):
    (core,) = (child for child in psutil.Process().children() if "EngineCor" in child.name())
    monkeypatch.setattr(shim, "_context", dataclasses.replace(shim._context, step_timeout=1))
    core.suspend()
    try:
        with pytest.raises(TimeoutError, match="step_timeout=1 s"):
            stages.drive(shim, [job(0, prompts[0])])
    finally:
        core.resume()
    monkeypatch.undo()
    stages.drive(shim)


ORCHESTRATOR = """
import json, sys, time
from omni_entrypoints import Omni, SamplingParams
omni = Omni(sys.argv[1], tokenizer=sys.argv[2], engine="vllm", max_model_len=64, stage_init_timeout=600)
for change in (lambda: None, lambda: (omni.update_weights(sys.argv[3]), omni.sleep(2), omni.wake_up())):
    change()
    (reply,) = omni.generate({"prompt_token_ids": [5, 6, 7]}, SamplingParams(temperature=0, max_tokens=8))
    print(json.dumps(reply.outputs[0].token_ids), flush=True)
time.sleep(900)
"""


def test_a_model_that_only_vllm_has_runs_takes_weights_and_dies_with_the_front(tmp_path):
    torch.manual_seed(0)
    config = transformers.GPTNeoXConfig(
        vocab_size=512,
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        initializer_range=0.3,
    )
    old, new, expected = tmp_path / "old", tmp_path / "new", []
    for folder in (old, new):
        model = transformers.GPTNeoXForCausalLM(config).eval()
        model.save_pretrained(folder)
        expected += model.generate(torch.tensor([[5, 6, 7]]), do_sample=False, max_new_tokens=8)[
            :, 3:
        ].tolist()
    with subprocess.Popen(
        [sys.executable, "-c", ORCHESTRATOR, old, SMOL, new], stdout=subprocess.PIPE
    ) as front:
        try:
            assert [json.loads(front.stdout.readline()) for _ in expected] == expected
            children = psutil.Process(front.pid).children(recursive=True)
            assert any("EngineCor" in child.name() for child in children)
        finally:
            os.kill(front.pid, signal.SIGKILL)
    deadline = time.monotonic() + 30
    while living(children) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert living(children) == []


def living(processes):
    ids = {process.pid for process in processes}
    listed = psutil.process_iter(["status"])
    return [p for p in listed if p.pid in ids and p.info["status"] != psutil.STATUS_ZOMBIE]
