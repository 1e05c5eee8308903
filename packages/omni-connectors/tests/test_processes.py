import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import numpy as np
import pytest

from omni_connectors import PeerError, create_connector

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the pool needs memfd"),
    pytest.mark.timeout(120),
]

PRELUDE = """
import json, os, sys
sys.modules["torch"] = None  # importing it fails
import numpy as np
from omni_connectors import *
shm = create_connector("shm", shm_threshold_bytes=0, pool_bytes=2**24)
def say(value): print(json.dumps(value), flush=True)
def put(data): return shm.put("a", "b", "key", data)[2]
def get(metadata): return shm.get("a", "b", "key", metadata)[0]
"""


@contextlib.contextmanager
def peer(script, launcher=()):
    command = [*launcher, sys.executable, "-c", PRELUDE + dedent(script)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def hear(process):
    return json.loads(process.stdout.readline())


def tell(process, value):
    print(json.dumps(value), file=process.stdin, flush=True)


@pytest.fixture
def shm():
    with create_connector("shm", shm_threshold_bytes=0) as connector:
        yield connector


def test_a_sender_streams_many_times_its_pool_while_the_receiver_reads(shm):
    script = """
        import time
        for number in range(200):
            while True:
                try:
                    say(put(np.full(1000 * number, number)))
                    break
                except BufferFullError:
                    time.sleep(0.001)
        input()
        say(shm.health())
    """
    with peer(script) as sender:
        for number in range(200):
            array, _ = shm.get("a", "b", "key", hear(sender))
            assert np.array_equal(array, np.full(1000 * number, number))
        tell(sender, "done")
        health = hear(sender)
    assert (health["pooled_puts"], health["pool_used_bytes"], health["waiting"]) == (200, 0, 0)


def test_a_killed_sender_leaves_nothing_and_is_named(shm):
    with peer("say([put(np.ones(10**5)), put(2)]); input()") as sender:
        first, second = hear(sender)
        assert shm.get("a", "b", "key", first)[0].sum() == 10**5
        assert os.stat(f"/proc/{sender.pid}/fd/{first['shm']['fd']}").st_nlink == 0  # in no folder
    with pytest.raises(PeerError, match=f"process {sender.pid}"):
        shm.get("a", "b", "key", second)
    # The kernel frees the pool unless the receiver still holds it.
    links = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    assert first["shm"]["pool"] not in "".join(links) + Path("/proc/self/maps").read_text()


def test_a_receiver_killed_in_mid_read_blocks_nobody(shm):
    script = """
        from omni_connectors import codec
        codec.decode = lambda *_, **__: (say("reading"), input())
        get(json.loads(input()))
    """
    metadata = shm.put("a", "b", "key", "data")[2]
    with peer(script) as receiver:
        tell(receiver, metadata)
        assert hear(receiver) == "reading"
        assert shm.get("a", "b", "other", shm.put("a", "b", "other", "more")[2])[0] == "more"
    assert shm.get("a", "b", "key", metadata)[0] == "data"
    assert shm.health()["pool_used_bytes"] == 0


def test_a_tensor_sent_to_a_process_without_torch_says_so(shm):
    import torch

    script = """
        try:
            get(json.loads(input()))
        except PayloadError as error:
            say(str(error))
    """
    with peer(script) as receiver:
        tell(receiver, shm.put("a", "b", "key", torch.ones(2))[2])
        assert "install torch" in hear(receiver)


def test_a_forked_child_does_not_write_into_its_parents_pool():
    script = """
        first = put("first")
        if os.fork() == 0:
            shm.cleanup("key")
            put("child")
            os._exit(0)
        say([os.wait()[1], get(first)])
    """
    with peer(script) as process:
        assert hear(process) == [0, "first"]


def test_a_system_limit_is_an_error_and_not_a_signal():
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
        try:
            put(np.ones(10**5))
        except BufferFullError as error:
            say(str(error))
    """
    with peer(script) as process:
        assert "refused shared memory for a payload of 800" in hear(process)


def test_a_small_and_full_dev_shm_does_not_matter():
    fill = "mount -t tmpfs -o size=64k none /dev/shm && head -c 65536 /dev/zero >/dev/shm/full"
    launcher = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{fill} && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*launcher, "true"], capture_output=True).returncode:
        pytest.skip("needs a private mount namespace")
    with peer("say([os.statvfs('/dev/shm').f_bfree, get(put(np.ones(10**6))).sum()])", launcher) as process:
        assert hear(process) == [0, 10**6]


def test_the_readme_example(tmp_path):
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    (tmp_path / "example.py").write_text(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1])
    result = subprocess.run(
        [sys.executable, tmp_path / "example.py"], capture_output=True, text=True, timeout=60
    )
    assert (result.stdout, result.stderr) == ("1000000.0\n", "")
