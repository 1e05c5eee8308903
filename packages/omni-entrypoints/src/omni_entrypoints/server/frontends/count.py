"""The default of `--api-server-count`, and the number of encoder processes."""

import contextlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from omni_core import StageOptions

MOST = 8
"""More would take memory and gain little, since all audio passes through the main process."""
CGROUP = Path("/sys/fs/cgroup")
QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])
"""The files that hold a container's CPU time and its period, in cgroup v2 and v1."""


def default_count(stages: Iterable[StageOptions]) -> int:
    """One frontend for every two cores. Just one if the model itself runs on them, and also
    off Linux, where system libraries may not survive a fork."""
    if sys.platform != "linux" or all(stage.device == "cpu" for stage in stages):
        return 1
    return max(1, min(_usable_cores() // 2, MOST))


def encoder_count(stages: Iterable[StageOptions], frontends: int) -> int:
    """Encoder processes for each frontend: together, about one for each core. A lone frontend of a model on
    the CPU has none, since its threads encode far more than that model makes."""
    if frontends == 1 and all(stage.device == "cpu" for stage in stages):
        return 0
    return max(1, min(_usable_cores(), 2 * MOST) // frontends)


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for names in QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # There is no such file, or it says "max".
            quota, period = (int(word) for name in names for word in (CGROUP / name).read_text().split())
            if quota > 0:
                cores = min(cores, max(quota // period, 1))
    return cores
