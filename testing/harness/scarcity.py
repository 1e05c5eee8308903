"""Makes a stage run out of memory, at seeded places inside its steps."""

import random

import torch
from torch.overrides import TorchFunctionMode


class _Countdown(TorchFunctionMode):
    def __init__(self, fail_at):
        super().__init__()
        self.calls, self.fail_at = 0, fail_at

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.calls += 1
        if self.calls == self.fail_at:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return function(*args, **kwargs or {})


def starve(stage, seed, share):
    """In about `share` of the launches, never two in a row, one call into torch fails. Gives a list that
    grows by one with each failure."""
    rng, launch, failures, previous = random.Random(seed), stage.launch, [], 0

    def starved():
        nonlocal previous
        with _Countdown(rng.randint(1, previous) if previous and rng.random() < share else 0) as countdown:
            launch()
        failed = 0 < countdown.fail_at <= countdown.calls
        failures.extend([countdown.fail_at] * failed)
        previous = 0 if failed else countdown.calls

    stage.launch = starved
    return failures
