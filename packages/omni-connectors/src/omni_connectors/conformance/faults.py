"""Peers that die or stall, and what a connector costs or leaves behind."""

import contextlib
import gc
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from omni_connectors import OmniConnectorBase, PeerError
from omni_connectors.conformance.ends import Ends, eventually, get, held, put
from omni_connectors.conformance.process import WAIT_SECONDS, Process

_LARGE = 2 * 10**6  # float64s


def _resources() -> tuple[int, int]:
    gc.collect()
    return psutil.Process().num_fds(), psutil.Process().num_threads()


def files_of(pid: int) -> set[str]:
    """The sockets and shared memory with a name in a file system that a process has open."""
    process = psutil.Process(pid)
    opened = [file.path for file in process.open_files()] + [area.path for area in process.memory_maps()]
    sockets = [str(entry.laddr) for entry in process.net_connections("unix")]
    shared = {path for path in opened if path.startswith("/dev/shm")}
    return shared | {path for path in sockets if path[:1] == "/"}


class Faults(Ends):
    def test_senders_killed_in_mid_transfer_leave_nothing(
        self, local: OmniConnectorBase, tmp_path: Path
    ) -> None:
        assert get(local, put(local, np.ones(_LARGE))).all()  # what a library starts once is no leak
        before = _resources()
        for _ in range(3):
            with self.victim(TMPDIR=str(tmp_path)) as sender, ThreadPoolExecutor(1) as thread:
                *places, last = sender.run("[put(np.ones(size), str(n)) for n in range(7)]", size=_LARGE)
                files = files_of(sender.pid)
                fetches = [thread.submit(get, local, place, str(n)) for n, place in enumerate(places)]
                assert fetches[0].result(WAIT_SECONDS).all()
                sender.kill()
                for fetch in fetches:
                    with contextlib.suppress(PeerError):
                        assert fetch.result(WAIT_SECONDS).all()
            with pytest.raises(PeerError) as raised:
                get(local, last, "6")
            assert "timeout" not in str(raised.value)
            assert [*filter(os.path.exists, files), *tmp_path.iterdir()] == []
        del fetches, fetch, raised
        eventually(lambda: all(now <= then for now, then in zip(_resources(), before, strict=True)))

    def test_a_receiver_stopped_then_killed_in_mid_transfer_blocks_nobody(
        self, local: OmniConnectorBase, peer: Process
    ) -> None:
        assert peer.run("get(metadata).sum()", metadata=put(local, np.ones(_LARGE))) == _LARGE
        before = _resources()
        places = [put(local, np.ones(_LARGE), f"r_{n}") for n in range(8)]
        with self.victim() as receiver:
            receiver.start("for n, place in enumerate(places): say(get(place, f'r_{n}').size)", places=places)
            assert receiver.hear() == _LARGE
            os.kill(receiver.pid, signal.SIGSTOP)
            assert peer.run("get(metadata).sum()", metadata=put(local, np.ones(_LARGE))) == _LARGE
        assert peer.run("get(metadata).sum()", metadata=put(local, np.ones(_LARGE))) == _LARGE
        local.cleanup("r")
        assert held(local) == (0, 0)
        eventually(lambda: all(now <= then for now, then in zip(_resources(), before, strict=True)))

    def test_a_stopped_sender_delays_no_other(self, local: OmniConnectorBase, peer: Process) -> None:
        with ThreadPoolExecutor(1) as thread, self.victim() as sender:
            first, second = sender.run("[put(1), put(np.ones(size), 'second')]", size=_LARGE)
            assert get(local, first) == 1
            os.kill(sender.pid, signal.SIGSTOP)
            stalled = thread.submit(get, local, second, "second")
            time.sleep(0.2)
            assert get(local, peer.run("put(get(metadata))", metadata=put(local, "through"))) == "through"
            os.kill(sender.pid, signal.SIGCONT)
            assert stalled.result(WAIT_SECONDS).all()  # had the others waited for it, it would have timed out

    def test_closed_connectors_leave_no_descriptor_or_thread(self, peer: Process) -> None:
        def exchange() -> None:
            with self.create() as local:
                assert get(local, peer.run("put(get(metadata))", metadata=put(local, np.ones(_LARGE)))).all()

        exchange()
        before = _resources()
        for _ in range(3):
            exchange()
        eventually(lambda: all(now <= then for now, then in zip(_resources(), before, strict=True)))

    def test_an_idle_connector_uses_under_2_percent_of_a_core(
        self, local: OmniConnectorBase, peer: Process
    ) -> None:
        assert get(local, peer.run("put(get(metadata))", metadata=put(local, np.ones(_LARGE)))).all()
        code = (
            "put(1); time.sleep(0.3); start = time.process_time(); time.sleep(2); time.process_time() - start"
        )
        assert peer.run(code) < 0.02 * 2

    def test_it_listens_on_loopback_only(self, local: OmniConnectorBase, peer: Process) -> None:
        if "host" in self.options:
            pytest.skip("it was given a host")
        assert get(local, peer.run("put(get(metadata))", metadata=put(local, np.ones(_LARGE)))).all()
        hosts = {entry.laddr[0] for entry in psutil.Process(peer.pid).net_connections() if entry.laddr}
        assert hosts <= {"127.0.0.1", "::1"}
