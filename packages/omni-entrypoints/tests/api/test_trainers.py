"""Engines inside a trainer's processes. They use a GPU if there is one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from testing.checkpoints import tiny_caller

ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(tiny_caller.write(tmp_path_factory.mktemp("model")))


def python(*words):
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_the_example_keeps_the_engine_on_the_trainers_weights(model):
    printed = python(Path(__file__).parents[4] / "examples" / "rl_loop.py", model, 3)
    steps = re.findall(r"version (\d): .* within (\S+) of", printed)
    assert [version for version, _ in steps] == ["0", "1", "2"]
    assert all(float(drift) < 1e-4 for _, drift in steps)


def test_two_ranks_each_have_an_engine(model):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-endpoint=127.0.0.1:0"]
    python(
        *launch, "--rdzv-backend=c10d", "--local-addr=127.0.0.1", "-m", "testing.harness.trainer_rank", model
    )
