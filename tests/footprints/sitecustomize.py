"""On a process's PYTHONPATH, notes when each of Omni's functions is first called after SIGUSR1.

The notes go to a file for each process in the folder $FOOTPRINTS, as lines of time, path and name.
"""

import os
import signal
import sys
import threading
import time

seen, notes = set(), []


def note(frame, event, _):
    code = frame.f_code
    if notes and event == "call" and code not in seen:
        seen.add(code)
        _, found, path = code.co_filename.partition("/src/")
        if found:
            print(time.monotonic(), path, code.co_name, file=notes[0], flush=True)


def begin(*_):
    sys.setprofile(note)
    notes.append(open(os.path.join(os.environ["FOOTPRINTS"], str(os.getpid())), "w"))  # noqa: SIM115


signal.signal(signal.SIGUSR1, begin)
threading.setprofile(note)
