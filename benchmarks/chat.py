"""Measure `omni serve` on an Omni model with random weights, and Transformers in the same run.

    python benchmarks/chat.py FOLDER --steps STEPS [--clients 1 64] [--peer]

FOLDER holds the checkpoint's configs and tokenizer. Ten seconds of speech are 125 talker steps for
Qwen3-Omni and 500 for Qwen2.5-Omni. Each result is one line of JSON.
"""

import argparse

from harness import bench, report, script, server

TOKENS = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, required=True, help="the talker's, in each request")
    parser.add_argument("--clients", type=int, nargs="*", default=[1, 64])
    parser.add_argument("--peer", action="store_true", help="also run Transformers")
    arguments = parser.parse_args()
    lengths = "--tokens", TOKENS, "--frames", arguments.steps
    with server(arguments.folder) as url:
        for clients in arguments.clients:
            load = "--concurrency", clients, "--requests", max(6, 2 * clients)
            report(f"{clients} clients", **bench("chat", url, *lengths, *load, "--media", "none"))
        report("an image", **bench("chat", url, *lengths, "--requests", 4, "--media", "image", "--items", 1))
    if arguments.peer:
        peer = script(
            "peer_transformers.py", arguments.folder, "--tokens", TOKENS, "--steps", arguments.steps
        )
        report("peer", **peer)


if __name__ == "__main__":
    main()
