"""Measure `omni serve` on the headline workload, with random weights, and a peer in the same run.

    python benchmarks/speech.py FOLDER [--clients 1 64] [--peer] [--agreement]

FOLDER holds a Qwen3-TTS checkpoint's configs and tokenizer. Each result is one line of JSON.
"""

import argparse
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

import numpy as np

FRAMES = 125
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


def last_line_of(command: list[str]) -> Any:
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=600).stdout
    return json.loads(output[output.rfind("\n{") + 1 :])


def load(url: str, *flags: str) -> Any:
    return last_line_of(
        [*OMNI, "bench", "speech", "--base-url", url, "--frames", str(FRAMES), "--json", *flags]
    )


def samples(url: str) -> np.ndarray:
    body = {
        "input": "The graphs and the eager path must say the same thing.",
        "response_format": "pcm",
        "seed": 1,
        "max_new_tokens": FRAMES,
        "extra_params": {"min_tokens": FRAMES},
    }
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/audio/speech", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=120) as reply:
        return np.frombuffer(reply.read(), "<i2").astype(np.float64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--clients", type=int, nargs="*", default=[1, 64])
    parser.add_argument("--rates", type=float, nargs="*", default=[], help="requests a second")
    parser.add_argument("--peer", action="store_true", help="also run faster-qwen3-tts")
    parser.add_argument(
        "--agreement", action="store_true", help="compare a seeded reply with --enforce-eager's"
    )
    arguments = parser.parse_args()
    with server(arguments.folder) as url:
        graphs = samples(url)
        for clients in arguments.clients:
            requests = str(max(16, 6 * clients))
            report(f"{clients} clients", **load(url, "--concurrency", str(clients), "--requests", requests))
        for rate in arguments.rates:
            report(f"{rate:g} a second", **load(url, "--rate", str(rate)))
    if arguments.agreement:
        with server(arguments.folder, "--enforce-eager") as url:
            eager = samples(url)
        difference = np.abs(graphs - eager)
        report(
            "agreement", samples=len(eager), peak=np.abs(eager).max(), std=eager.std(), worst=difference.max()
        )
    if arguments.peer:
        script = Path(__file__).with_name("peer_faster_qwen3_tts.py")
        report("peer", **last_line_of([sys.executable, str(script), arguments.folder]))


if __name__ == "__main__":
    main()
