"""Measure `omni serve` on the headline workload, with random weights, and a peer in the same run.

    python benchmarks/speech.py FOLDER [--clients 1 64] [--peer] [--agreement]

FOLDER holds a Qwen3-TTS checkpoint's configs and tokenizer. Each result is one line of JSON.
"""

import argparse
import json
import urllib.request

import numpy as np
from harness import bench, report, script, server

FRAMES = 125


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
            load = "--concurrency", clients, "--requests", max(16, 6 * clients)
            report(f"{clients} clients", **bench("speech", url, "--frames", FRAMES, *load))
        for rate in arguments.rates:
            report(f"{rate:g} a second", **bench("speech", url, "--frames", FRAMES, "--rate", rate))
    if arguments.agreement:
        with server(arguments.folder, "--enforce-eager") as url:
            eager = samples(url)
        difference = np.abs(graphs - eager)
        report(
            "agreement", samples=len(eager), peak=np.abs(eager).max(), std=eager.std(), worst=difference.max()
        )
    if arguments.peer:
        report("peer", **script("peer_faster_qwen3_tts.py", arguments.folder))


if __name__ == "__main__":
    main()
