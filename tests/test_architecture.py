"""The architecture page against the functions that a real request calls, in the server and its worker."""

import os
import re
import signal

from testing.checkpoints import tiny_tts
from testing.harness.manual import ROOT
from testing.harness.serving import SMALL_FLAGS, frames, launched, until


def test_a_request_takes_the_way_that_the_page_says(tmp_path):
    way = re.findall(
        r"^\| \d+ \| `(.+?)` \| `(.+?)` \|", (ROOT / "docs/internals/architecture.md").read_text(), re.M
    )
    (notes := tmp_path / "notes").mkdir()
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests/footprints"), "FOOTPRINTS": str(notes)}

    def called():
        lines = [line.split() for file in notes.iterdir() for line in file.read_text().splitlines()]
        return [(path, name) for _, path, name in sorted(lines, key=lambda line: float(line[0]))]

    with launched(tmp_path, tiny_tts.write(tmp_path / "model"), *SMALL_FLAGS, env=env) as server:
        processes = [server.wait_ready().process, *server.children]
        for process in processes:
            process.send_signal(signal.SIGUSR1)
        until(lambda: len(list(notes.iterdir())) == len(processes))
        server.speak(frames(4, stream_format="audio")).raise_for_status()
        until(lambda: way[-1] in called())

    assert len(way) > 20
    assert [step for step in dict.fromkeys(called()) if step in way] == way
