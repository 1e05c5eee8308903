"""Two Ray nodes. Ray probes addresses of its own choosing, so it only runs where there is no way out."""

import os
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

from testing.checkpoints import tiny_qwen3_omni
from testing.harness.nodes import two_nodes

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="needs Ray")


@pytest.fixture(scope="module")
def cluster():
    # Not pytest's folder: the paths of Ray's sockets would be too long.
    with tempfile.TemporaryDirectory() as folder, two_nodes() as (head, other):
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "TMPDIR": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": "a token for this test",
        }
        for node, *flags in [
            (head, "--head", "--include-dashboard=false"),
            (other, f"--address={head.address}:6379", '--resources={"voice": 1}'),
        ]:
            node.run(
                *(Path(sys.executable).with_name("ray"), "start", f"--node-ip-address={node.address}"),
                *("--num-cpus=0", "--object-store-memory=80000000", *flags),
                env=environment,
            )
        yield head, other, environment, Path(folder)


def test_a_pipeline_spans_two_nodes_and_heals(cluster, tmp_path):
    head, other, environment, scratch = cluster
    folder = tiny_qwen3_omni.write(tmp_path)
    head.run(
        sys.executable, "-m", "testing.harness.ray_front", folder, head.address, env=environment, timeout=550
    )

    def workers():
        processes = [*head.processes(), *other.processes()]
        return [one for one in processes if one.is_running() and "omni_core.worker" in one.cmdline()]

    deadline = time.monotonic() + 30
    while workers() or list(scratch.glob("omni-*")):
        assert time.monotonic() < deadline
        time.sleep(0.1)
