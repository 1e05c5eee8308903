"""How constrained requests share the runner's steps with others, whatever their grammars' process does."""

import random
import signal
import sys

import psutil
import pytest
import torch

from omni_core import InvalidRequestError, StageError
from omni_core.outputs import Finished
from omni_core.runners.autoregressive import masking
from testing.harness.serving import is_gone, until
from testing.harness.stages import notices
from testing.harness.text_stage import TextStage, reason_of, tokens_of, write_babbler

PLAIN = {"seed": 1, "max_tokens": 30, "ignore_eos": True}
WORDS = PLAIN | {"structured_outputs": {"regex": "([a-f]{1,3}[0-9] )*"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_babbler(folder := tmp_path_factory.mktemp("babbler"))
    return folder


def grammar_processes():
    children = (child for child in psutil.Process().children() if not is_gone(child))
    return {child for child in children if "omni_models.grammar.process" in child.cmdline()}


def with_process(folder, **options):
    before, stage = grammar_processes(), TextStage(folder, **options)
    stage.answer(**PLAIN, bad_words=["ab"], logit_bias={5: 1}, prompt_logprobs=1)
    assert grammar_processes() <= before
    stage.answer(**WORDS)
    [process] = grammar_processes() - before
    return stage, process


@torch.inference_mode()
def turn(runner):
    """One turn of a worker's loop. Gives whether there is more to do."""
    is_busy = runner.collect()
    if runner.deadline() is not None:
        runner.launch()
        return True
    return is_busy


def begun(stage):
    stage.runner.add(job := stage.job(**WORDS))
    while len(tokens_of(job)) < 5:
        turn(stage.runner)
    return job


def test_only_a_process_that_starts_on_demand_imports_the_library_and_it_ends_with_the_stage(folder):
    stage, process = with_process(folder)
    assert "llguidance" not in sys.modules
    stage.runner._masking._grammars._process.writer.close()  # As when the worker dies.
    until(lambda: is_gone(process))


def test_masks_that_come_in_time_cost_no_step_and_no_overlap(folder, monkeypatch):
    monkeypatch.setattr(masking, "GRACE_SECONDS", 60)
    stage, _ = with_process(folder)
    runner, decode, in_flight = stage.runner, stage.runner.step.decode, []
    monkeypatch.setattr(
        runner.step, "decode", lambda batch: in_flight.append(len(runner._in_flight)) or decode(batch)
    )
    runner.add(stage.job(**WORDS))
    until(lambda: not runner.collect())
    stage.run(stage.job(**PLAIN))
    assert in_flight == [0] + [1] * 29


def test_a_stalled_grammar_holds_up_no_other_request(folder):
    stage, process = with_process(folder)
    expected = tokens_of(stage.answer(**WORDS))
    stalled = begun(stage)
    process.send_signal(signal.SIGSTOP)
    stage.runner.add(plain := stage.job(**PLAIN))
    while not notices(plain, Finished):
        turn(stage.runner)
    assert len(tokens_of(stalled)) < 10
    process.send_signal(signal.SIGCONT)
    stage.run()
    assert tokens_of(stalled) == expected


@pytest.mark.parametrize("is_aborted", [False, True])
def test_a_late_grammar_ends_its_process_and_the_others_go_on_in_a_new_one(folder, is_aborted):
    stage, process = with_process(folder)
    expected, client = tokens_of(stage.answer(**WORDS)), stage.runner._masking._grammars
    running = begun(stage)
    process.send_signal(signal.SIGSTOP)
    late, waiting = stage.job(**WORDS), stage.job(**WORDS)
    stage.runner.add(late)
    stage.runner.add(waiting)
    turn(stage.runner)
    if is_aborted:
        stage.runner.abort(late.id)
    client._asked = {late.id: client._asked.pop(late.id) - 31} | client._asked
    stage.run()
    assert is_aborted or "took more than 30 s to compile" in str(notices(late, InvalidRequestError))
    assert tokens_of(running) == tokens_of(waiting) == expected
    until(lambda: is_gone(process))


def test_a_compiler_that_nobody_waits_for_is_stopped(folder):
    stage, process = with_process(folder)
    rules = ["root ::= a0", *(f'a{n} ::= "x" a{n + 1}' for n in range(6000)), 'a6000 ::= "y"']
    stage.runner.add(slow := stage.job(structured_outputs={"grammar": "\n".join(rules)}))
    before = process.cpu_times().user
    turn(stage.runner)
    until(lambda: process.cpu_times().user > before + 0.1)
    stage.runner.abort(slow.id)
    until(lambda: is_gone(process))
    assert len(tokens_of(stage.answer(**WORDS))) == 30


def test_a_grammar_that_outgrows_its_limits_in_mid_reply_fails_alone(folder):
    stage, _ = with_process(folder)
    rules = ['start: a "!"', 'a: "x"' + "".join(f" | b{n}" for n in range(60))]
    ambiguous = {
        "structured_outputs": {"grammar": "\n".join(rules + [f'b{n}: a a "{n}"?' for n in range(60)])}
    }
    options = {"allowed_token_ids": stage.processor.tokenizer.encode("x"), "max_tokens": 1000}
    others = [stage.job(**WORDS) for _ in range(3)]
    growing, *_ = stage.run(stage.job(**ambiguous, **options), *others)
    assert len(tokens_of(growing)) > 2 and "Simplify it" in str(notices(growing, InvalidRequestError))
    assert [len(tokens_of(job)) for job in others] == [30] * 3


def test_a_process_that_dies_fails_only_its_requests_and_is_replaced(folder):
    stage, process = with_process(folder)
    expected = tokens_of(stage.answer(**WORDS))
    lost = begun(stage)
    process.kill()
    [plain] = stage.run(stage.job(**PLAIN))
    assert "grammar process has died" in str(notices(lost, StageError)) and reason_of(plain) == "length"
    assert tokens_of(stage.answer(**WORDS)) == expected


def test_results_do_not_depend_on_late_masks_aborts_or_preemption(folder, monkeypatch):
    monkeypatch.setattr(masking, "GRACE_SECONDS", 0)
    small = {"kv_cache_memory_bytes": 8 * 16 * 512, "max_model_len": 128, "max_num_batched_tokens": 20}
    (stage, _), rng = with_process(folder, max_num_seqs=4, **small), random.Random(0)
    runner, client = stage.runner, stage.runner._masking._grammars
    asked = [
        (rng.choices(range(256), k=rng.randint(1, 50)), rng.choice([PLAIN, WORDS, WORDS]) | {"seed": n})
        for n in range(16)
    ]
    expected = [tokens_of(stage.answer(prompt, **options)) for prompt, options in asked]
    poll = client.poll
    monkeypatch.setattr(client, "poll", lambda: poll() if rng.random() < 0.4 else [])
    jobs, aborted = [stage.job(prompt, **options) for prompt, options in asked], set()
    for job in jobs:
        runner.add(job)
    while turn(runner):
        if runner._held and len(aborted) < 4 and rng.random() < 0.05:
            aborted.add(request := rng.choice(runner._held.batch).sequence.job.id)
            runner.abort(request)
    usage = runner.usage()
    assert aborted and usage.preemptions and not (usage.requests or usage.slots or usage.blocks)
    for job, own in zip(jobs, expected, strict=True):
        assert tokens_of(job) == (own[: len(tokens_of(job))] if job.id in aborted else own)
