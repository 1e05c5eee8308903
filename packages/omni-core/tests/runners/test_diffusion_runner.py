"""The diffusion runner's turns, batches and faults, on a model that only counts."""

import random
import time
from typing import NamedTuple

import numpy as np
import pytest
import torch

from omni_core import StageError
from omni_core.outputs import Finished, Image, Progress
from omni_core.runners.diffusion import DiffusionRunner
from omni_core.stage import Job
from testing.harness.stages import drive, notices, start


class Work(NamedTuple):
    steps: int
    batch_size: int = 4
    fault: BaseException | None = None
    fits: int = 99
    """The largest batch that it has memory in."""


class Counter:
    adapter_manager = None

    def __init__(self):
        self.batches, self.open = [], 0

    def kind(self, job):
        return job.input[:2], job.input.batch_size

    def run(self, jobs):
        self.batches.append([job.id for job in jobs])
        self.open += 1
        try:
            for step in range(steps := jobs[0].input.steps):
                yield Progress(step + 1, steps)
                for job in jobs:
                    if job.input.fault or len(jobs) > job.input.fits:
                        raise job.input.fault or torch.OutOfMemoryError()
            return lambda: [[Image(np.array(job.id))] for job in jobs]
        finally:
            self.open -= 1


def started(**options):
    model = Counter()
    return start(lambda context: DiffusionRunner(context, lambda: model), **options), model


def step(stage):
    stage.launch()
    while stage.collect():
        time.sleep(0.0001)


def test_equal_requests_go_in_order_and_in_batches_and_a_lower_priority_number_first():
    stage, model = started()
    drive(stage, [Job(id, Work(3), priority=-(id == 6)) for id in range(7)])
    assert model.batches == [[6], [0, 1, 2, 3], [4, 5]]


def test_no_more_than_max_num_seqs_run_at_once():
    stage, model = started(max_num_seqs=3)
    for id in range(8):
        stage.add(Job(id, Work(5 + id % 2)))
    while stage.deadline() is not None:
        step(stage)
        assert stage.usage().slots <= 3
    assert sorted(id for batch in model.batches for id in batch) == [*range(8)]


@pytest.mark.parametrize(
    ("work", "error", "words"),
    [(Work(3, fault=KeyError("bad")), KeyError, "bad"), (Work(3, fits=0), StageError, "out of memory")],
)
def test_a_batch_is_split_until_the_request_that_fails_is_alone(work, error, words):
    stage, _ = started()
    jobs = [Job(id, work if id == 2 else Work(3)) for id in range(4)]
    drive(stage, jobs)
    [failure] = notices(jobs.pop(2), Exception)
    assert isinstance(failure, error) and words in str(failure)
    for job in jobs:
        assert [type(notice) for _, notice in job.outbox] == [Progress] * 3 + [Image, Finished]


def test_batches_grow_again_after_a_fault():
    stage, model = started()
    drive(stage, [Job(id, Work(1, fits=99 * bool(id))) for id in range(120)])
    assert max(map(len, model.batches[3:10])) == 1 and max(map(len, model.batches[-5:])) == 4


def test_a_lost_device_ends_the_worker():
    with pytest.raises(RuntimeError, match="CUDA error"):
        drive(started()[0], [Job(0, Work(2, fault=RuntimeError("CUDA error: an illegal memory access")))])


def test_a_reader_without_credit_misses_progress_and_holds_up_nobody():
    stage, _ = started()
    drive(stage, jobs := [Job(0, Work(5), output_credit=2), Job(1, Work(5))])
    assert [len(notices(job, Progress)) for job in jobs] == [2, 5]
    assert all(notices(job, Image) and notices(job, Finished) for job in jobs)


@pytest.mark.parametrize("seed", range(20))
def test_whatever_happens_each_request_ends_once_with_its_own_image_and_nothing_is_left(seed):
    rng, jobs, aborted = random.Random(seed), [], {}
    stage, model = started(max_num_seqs=rng.choice([1, 3, 16]))
    for _ in range(150):
        match rng.choices(["add", "abort", "launch", "collect", "reset"], [3, 1, 8, 8, 0.3])[0]:
            case "add":
                work = Work(rng.choice([1, 4]), rng.choice([1, 4]), fits=rng.choice([0, 1, 2, 99, 99, 99]))
                jobs.append(Job(len(jobs), work, priority=rng.choice([0, 0, 1])))
                stage.add(jobs[-1])
            case "abort" if jobs:
                stage.abort((job := rng.choice(jobs)).id)
                aborted.setdefault(job, len(job.outbox))
            case "launch":
                stage.launch()
            case "collect":
                time.sleep(0.0001)
                stage.collect()
            case "reset":
                while stage.collect():
                    time.sleep(0.0001)
                stage.reset_cache()
                assert model.open == 0
    drive(stage)
    for job in jobs:
        if job in aborted:
            assert len(job.outbox) == aborted[job]
        elif job.input.fits:
            assert [one.step for one in notices(job, Progress)] == [*range(1, job.input.steps + 1)]
            assert [one.pixels for one in notices(job, Image)] == [job.id]
            assert len(notices(job, Finished)) == 1 and not job.failed
        else:
            assert len(notices(job, StageError)) == 1 and not notices(job, Finished)
    stage.reset_cache()
    assert (stage.usage().requests, stage.usage().slots, model.open, stage._lines) == (0, 0, 0, {})
