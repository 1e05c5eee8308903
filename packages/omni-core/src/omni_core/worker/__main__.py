"""A worker's entry point: read the launch, tie itself to its parent, serve, and report whatever ends it."""

import ctypes
import os
import shutil
import signal
import sys
import threading
import time
import traceback

from omni_core.ipc.mailbox import Mailbox
from omni_core.ipc.messages import ORCHESTRATOR, Fatal, Launch, decode
from omni_core.ipc.process_group import kill_group

PR_SET_PDEATHSIG = 1


def _leave_with_parent(launch: Launch) -> None:
    # Not a pipe's end of file: the parent's forks would hold the pipe open.
    while os.getppid() == launch.parent:
        time.sleep(0.1)
    shutil.rmtree(launch.node.folder, ignore_errors=True)
    kill_group(os.getpid())


def main() -> None:
    launch = decode(sys.stdin.buffer.read(), Launch)
    if sys.platform == "linux":  # A worker that has been stopped must run to see that its parent is gone.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGCONT)
    threading.Thread(target=_leave_with_parent, args=(launch,), daemon=True).start()
    try:
        mailbox = Mailbox(launch.node, launch.index, launch.incarnation)
    except Exception:
        if os.path.isdir(launch.node.folder):
            raise
        os._exit(0)  # A signal stopped the engine as it started this process, before it knew of it.
    mailbox.connect(ORCHESTRATOR, launch.frontend)
    mailbox.connect(launch.index, mailbox.endpoint)
    worker = None
    try:
        from omni_core.worker.loop import Worker

        worker = Worker(launch, mailbox)
        worker.run()
    except BaseException as error:
        cause = f"{type(error).__name__}: {error}"
        mailbox.send(ORCHESTRATOR, Fatal(worker.current if worker else "", cause, traceback.format_exc()))
        time.sleep(5)  # The orchestrator kills it on reading the message, which an exit could overtake.
        os._exit(1)
    os._exit(0)


main()
