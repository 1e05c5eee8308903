"""What an error in an item costs in the one-shot runner."""

import pytest
import torch

from omni_core.outputs import Finished, Text
from omni_core.runners.oneshot import OneShotModel, OneShotRunner
from omni_core.stage import Job
from testing.harness import stages


class Flaky(OneShotModel):
    """An item is a list of errors, one for each try until it succeeds."""

    def run(self, item):
        if item:
            raise item.pop()
        return "done"

    def deliver(self, job, result):
        job.output(Text(result))


def run(*items):
    jobs = [Job(n, item) for n, item in enumerate(items)]
    stages.drive(stages.start(lambda context: OneShotRunner(context, Flaky)), jobs)
    return jobs


def test_out_of_memory_is_retried_and_then_fails_one_request():
    full = torch.OutOfMemoryError()
    lucky, large, wrong, last = run([full] * 2, [full] * 99, [ValueError("CUDA error")], [full] * 2)
    for job in (lucky, last):
        assert [type(notice) for _, notice in job.outbox] == [Text, Finished]
    assert "out of memory, even with no other request" in str(large.outbox) and len(large.outbox) == 1
    assert stages.notices(wrong, ValueError)


@pytest.mark.parametrize("kind", [torch.AcceleratorError, RuntimeError])
def test_another_cuda_error_ends_the_worker(kind):
    with pytest.raises(kind):
        run([kind("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED")])
