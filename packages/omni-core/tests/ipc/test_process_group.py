import subprocess
import sys
from pathlib import Path

import pytest

from omni_core.ipc.process_group import kill_group

LEADER = """
import subprocess, time
from multiprocessing.shared_memory import SharedMemory
child, memory = subprocess.Popen(["sleep", "120"]), SharedMemory(create=True, size=16)
print(memory.name, flush=True)
time.sleep(120)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /dev/shm")
@pytest.mark.parametrize("leader_is_dead", [False, True])
def test_a_group_leaves_no_process_and_no_shared_memory(leader_is_dead):
    command = [sys.executable, "-c", LEADER]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as leader:
        segment = Path("/dev/shm", leader.stdout.readline().strip())
        assert segment.is_file()
        if leader_is_dead:
            leader.kill()
            leader.wait()
        kill_group(leader.pid)
        leader.communicate(timeout=60)  # The pipe ends only when the whole group has.
    assert not segment.exists()
