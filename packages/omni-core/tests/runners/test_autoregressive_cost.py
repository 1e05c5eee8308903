"""What a step costs the host, in lines run and bytes kept, on a talker that computes nothing."""

import sys
import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from omni_core import SamplingParams
from omni_core.device.budget import BLOCK_SIZE
from omni_core.runners.autoregressive.handler import Feed, FrameHandler, Rows
from omni_core.runners.autoregressive.model import AutoregressiveModel, ModelSpec
from omni_core.runners.autoregressive.runner import CROWDED, AutoregressiveRunner
from omni_core.stage import Job, Sent
from testing.harness import stages

HALF_A_MINUTE, FIVE_MINUTES = 375, 3750
"""In frames."""


class Idle(AutoregressiveModel):
    shape = ModelSpec(
        layers=1,
        heads=1,
        kv_heads=1,
        head_dim=1,
        hidden=1,
        vocab=2048,
        id_limits=(2048,) * 17,
        codebooks=16,
        max_positions=32768,
        seconds_per_step=0.08,
    )

    def embed(self, ids):
        return ids[:, :1].float()

    def forward(self, x, layout, cache):
        return x

    def sample(self, hidden, draw):
        # Python shares its small integers, which would hide the cost of keeping them.
        return torch.full((len(hidden), 16), 2000)


class Talking(FrameHandler):
    def __init__(self, job):
        super().__init__(job)
        if not job.has_upstream:
            self.prompt = Rows(np.full((40, 17), job.id))

    def feed(self, step):
        return Feed(self.job.input)


def talker(running, waiting=0, promptless=0, feed=(1000,)):
    stage = stages.start(lambda context: AutoregressiveRunner(context, Idle, Talking), max_num_seqs=running)
    late = [True] * promptless + [False] * (running + waiting)
    for id_, has_upstream in enumerate(late):
        stage.add(Job(id_, feed, SamplingParams(max_tokens=None), has_upstream=has_upstream))
    return stage


@torch.inference_mode()
def run(stage, steps):
    for _ in range(steps):
        assert stage.deadline() is not None
        stage.launch()
        stage.collect()


def lines(stage):
    """Of the runner's, in the steps that fill a block."""
    count, before = 0, sys.gettrace()

    def trace(frame, event, _):
        nonlocal count
        count += event == "line"
        return trace if "runners" in frame.f_code.co_filename else None

    sys.settrace(trace)
    try:
        run(stage, BLOCK_SIZE)
    finally:
        sys.settrace(before)
    return count


def test_five_minutes_fit_the_defaults_and_cost_no_more_than_half_a_minute():
    stage, costs, kept = talker(1), [], []
    run(stage, HALF_A_MINUTE)
    tracemalloc.start()
    try:
        for steps in (0, FIVE_MINUTES - HALF_A_MINUTE):
            run(stage, steps)
            costs.append(lines(stage))
            kept.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert costs[0] == costs[1] > 0
    # A block's number and its hash. The rows were allocated with the prompt.
    assert kept[1] - kept[0] < 24 * (FIVE_MINUTES - HALF_A_MINUTE)


def test_a_step_costs_the_same_however_many_wait():
    few, many = talker(4, waiting=1), talker(4, waiting=512, promptless=512)
    run(few, 4), run(many, 4)
    assert lines(few) == lines(many) > 0


def test_a_step_makes_no_torch_call_for_each_request():
    class Calls(TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += 1
            return function(*args, **kwargs or {})

    counts = []
    for batch in (2, 6):
        stage = talker(batch)
        with Calls() as calls:
            run(stage, BLOCK_SIZE)
        counts.append(calls.count)
    assert counts[0] == counts[1] > 0


def test_a_crowded_talker_bundles_later_frames_unless_they_are_paced_and_loses_none():
    build = partial(AutoregressiveRunner, load=Idle, handler=Talking)
    stage = stages.start(build, max_num_seqs=CROWDED, max_num_batched_tokens=4096)
    jobs = [
        Job(n, (1,), SamplingParams(max_tokens=46), has_downstream=True, paced=n == 1) for n in range(CROWDED)
    ]
    stages.drive(stage, jobs)
    plain, paced = ([len(sent.payload.codes) for sent in stages.notices(job, Sent)] for job in jobs[:2])
    assert plain[:16] == [1] * 16 and plain.count(4) >= 4 and sum(plain) == 46 and paced == [1] * 46
    assert all(sum(len(sent.payload.codes) for sent in stages.notices(job, Sent)) == 46 for job in jobs)


@pytest.mark.parametrize(
    ("feed", "message"), [((2048,), "outside the model's vocabulary"), ((), "do not complete a row")]
)
def test_a_bad_feed_fails_its_request_alone(feed, message):
    stage, bad = talker(2, feed=(1,)), Job(9, feed, priority=-1)
    stage.add(bad)
    run(stage, 3)
    [error] = stages.notices(bad, Exception)
    assert message in str(error) and stage.usage().requests == 2
