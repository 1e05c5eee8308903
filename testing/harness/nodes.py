"""Machines for a test: each has its own network and processes, and a cable to the other and nowhere else."""

import contextlib
import subprocess
import time

import psutil
import pytest

UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
INIT = ["sh", "-c", "while :; do sleep 600 & wait; done"]  # It reaps the orphans.


class Node:
    def __init__(self, address):
        self.address, self._holder = address, subprocess.Popen([*UNSHARE, *INIT])
        deadline = time.monotonic() + 60
        while not (children := psutil.Process(self._holder.pid).children(recursive=True))[1:]:
            assert time.monotonic() < deadline
            time.sleep(0.02)
        self.init = children[0]

    def command(self, *words):
        return ["nsenter", f"--target={self.init.pid}", "--net", "--pid", "--mount", "--wd", *map(str, words)]

    def run(self, *words, **options):
        return subprocess.run(self.command(*words), check=True, **{"timeout": 300, **options})

    def processes(self):
        """As this machine numbers them. Those that were entered from outside are not among them."""
        return self.init.children(recursive=True)

    def destroy(self):
        self._holder.kill()
        self._holder.wait()


@contextlib.contextmanager
def two_nodes():
    try:
        subprocess.run([*UNSHARE, "ip", "link"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs iproute2, and the right to make network namespaces")
    with contextlib.ExitStack() as stack:
        nodes = []
        for address in ("10.77.0.1", "10.77.0.2"):
            nodes.append(Node(address))
            stack.callback(nodes[-1].destroy)
        first, second = (str(node.init.pid) for node in nodes)
        cable = ["cable", "netns", first, "type", "veth", "peer", "name", "cable", "netns", second]
        subprocess.run(["ip", "link", "add", *cable], check=True)
        for node in nodes:
            node.run("ip", "address", "add", f"{node.address}/30", "dev", "cable")
            node.run("ip", "link", "set", "cable", "up")
            node.run("ip", "link", "set", "lo", "up")
            routes = node.run("ip", "route", capture_output=True, text=True).stdout.splitlines()
            assert [route.split()[0] for route in routes] == ["10.77.0.0/30"]
        yield nodes
