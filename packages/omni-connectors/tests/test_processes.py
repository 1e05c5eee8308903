"""What depends on the process: its limits, its modules, a fork."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from omni_connectors import BufferFullError, PayloadError, PeerError, create_connector
from omni_connectors.conformance.ends import eventually, get, held, put
from omni_connectors.conformance.process import Process

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the pool needs memfd")

SHM = "connector = create_connector('shm', shm_threshold_bytes=0, pool_bytes=2**24)"


@pytest.fixture
def peer():
    with Process() as process:
        process.run(f"sys.modules['torch'] = None; {SHM}")  # importing it fails
        yield process


@pytest.fixture
def shm():
    with create_connector("shm", shm_threshold_bytes=0) as connector:
        yield connector


def test_a_sender_streams_many_times_its_pool_while_the_receiver_reads(shm, peer):
    peer.start("""
        for number in range(200):
            while True:
                try:
                    say(put(np.full(1000 * number, number)))
                    break
                except BufferFullError:
                    time.sleep(0.001)
    """)
    for number in range(200):
        assert np.array_equal(get(shm, peer.hear()), np.full(1000 * number, number))
    peer.hear()
    health = peer.run("connector.health()")
    assert (health["pooled_puts"], health["pool_used_bytes"], health["waiting"]) == (200, 0, 0)


def test_an_idle_receiver_lets_go_of_a_killed_senders_pool(shm, peer):
    first, second = peer.run("[put(np.ones(10**5)), put(2)]")
    assert get(shm, first).sum() == 10**5
    assert os.stat(f"/proc/{peer.pid}/fd/{first['shm']['fd']}").st_nlink == 0  # in no folder
    peer.kill()
    eventually(lambda: first["shm"]["pool"] not in Path("/proc/self/maps").read_text())
    with pytest.raises(PeerError, match=f"process {peer.pid}"):
        get(shm, second)


def test_a_receiver_killed_while_it_borrows_leaves_the_payload(shm, peer):
    metadata = put(shm, "data")
    peer.start(
        "with connector.borrow('a', 'b', 'key', metadata) as got: say(got[0]); input()", metadata=metadata
    )
    assert peer.hear() == "data"
    peer.kill()
    assert (get(shm, metadata), held(shm)) == ("data", (0, 0))


def test_a_tensor_sent_to_a_process_without_torch_says_so(shm, peer):
    import torch

    with pytest.raises(PayloadError, match="install torch"):
        peer.run("get(metadata)", metadata=put(shm, torch.ones(2)))


@pytest.mark.parametrize("create", [SHM, "connector = create_connector('zmq')"], ids=["shm", "zmq"])
def test_a_forked_child_has_an_outbox_of_its_own(peer, create):
    script = f"""
        {create}
        first, second = put("first"), put("second", "other")
        assert get(put(0)) == 0
        if os.fork() == 0:
            connector.cleanup("key")
            right = [get(put("child")), get(second, "other")] == ["child", "second"]
            connector.close()
            os._exit(not right)
        [os.wait()[1], get(first)]
    """
    assert peer.run(script) == [0, "first"]


@pytest.mark.parametrize(
    ("create", "limit", "cause"),
    [
        (SHM, "FSIZE", "shared memory"),
        ("connector = create_connector('zmq', pool_bytes=2**46)", "AS", "memory"),
    ],
    ids=["shm", "zmq"],
)
def test_a_system_limit_is_an_error_and_not_a_signal(peer, create, limit, cause):
    size = 2**16 if limit == "FSIZE" else 2**40
    peer.run(f"import resource; resource.setrlimit(resource.RLIMIT_{limit}, ({size}, {size})); {create}")
    with pytest.raises(BufferFullError, match=f"refused {cause} for a payload of 800"):
        peer.run("put(np.ones(10**5))")


def test_a_copy_that_finds_no_memory_says_so_and_the_payload_waits():
    with Process() as peer:
        peer.run("import psutil, torch; from resource import *; connector = create_connector('shm')")
        peer.run(
            "large = [put(ones(2**24)) for ones in (np.ones, torch.ones)]; get(put(np.ones(10**5))).size"
        )
        peer.run("setrlimit(RLIMIT_AS, (psutil.Process().memory_info().vms + 2**24, RLIM_INFINITY))")
        spread = ["put(np.broadcast_to(1, 2**30))", "put(torch.ones(1).expand(2**30))"]
        for call in ["get(large[0])", "get(large[1])", *spread]:
            with pytest.raises(BufferFullError, match="no room to copy"):
                peer.run(call)
        peer.run("setrlimit(RLIMIT_AS, (RLIM_INFINITY, RLIM_INFINITY))")
        assert peer.run("[len(get(place)) for place in large]") == [2**24] * 2


def test_a_small_and_full_dev_shm_does_not_matter():
    fill = "mount -t tmpfs -o size=64k none /dev/shm && head -c 65536 /dev/zero >/dev/shm/full"
    launcher = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{fill} && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*launcher, "true"], capture_output=True).returncode:
        pytest.skip("needs a private mount namespace")
    with Process(launcher) as peer:
        assert peer.run("os.statvfs('/dev/shm').f_bfree") == 0
        for name in ("shm", "zmq", "nccl", "nixl"):
            code = "connector = create_connector(name); get(put(np.ones(10**7))).sum()"
            assert peer.run(code, name=name) == 10**7


def test_the_readme_example(tmp_path):
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    example = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    assert len([line for line in example.splitlines() if line]) <= 10
    (tmp_path / "example.py").write_text(example)
    result = subprocess.run(
        [sys.executable, tmp_path / "example.py"], capture_output=True, text=True, timeout=120
    )
    assert (result.stdout, result.stderr) == ("shm 1000000.0\nzmq 1000000.0\n", "")
