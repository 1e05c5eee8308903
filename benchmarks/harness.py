"""Starts `omni serve` with random weights, runs clients and peers, and prints results as lines of JSON."""

import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

OMNI = [sys.executable, "-m", "omni_entrypoints"]


def report(name: str, **figures: Any) -> None:
    print(json.dumps({"name": name, **figures}), flush=True)


@contextmanager
def server(folder: str, *flags: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, started = f"http://127.0.0.1:{port}", time.monotonic()
    command = [*OMNI, "serve", folder, "--load-format", "dummy", "--port", str(port)]
    process = subprocess.Popen([*command, "--uvicorn-log-level", "warning", *flags], stdout=sys.stderr)
    try:
        while not healthy(url):
            if process.poll() is not None or time.monotonic() > started + 600:
                sys.exit("The server did not start.")
            time.sleep(0.1)
        report("start", flags=flags, seconds=time.monotonic() - started)
        yield url
    finally:
        process.terminate()
        process.wait(30)


def healthy(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=1):
        return True
    return False


def _result(command: list[str]) -> Any:
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=600).stdout
    return json.loads(output[output.rfind("\n{") + 1 :])


def bench(kind: str, url: str, *flags: object) -> Any:
    return _result([*OMNI, "bench", kind, "--base-url", url, "--json", *map(str, flags)])


def script(name: str, *arguments: object) -> Any:
    """Run a script of this folder whose last line is JSON."""
    return _result([sys.executable, str(Path(__file__).with_name(name)), *map(str, arguments)])
