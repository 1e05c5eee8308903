"""Measure Omni and its peers: write results.json, plot.png and log.txt, and print the targets."""

import argparse
import json
import math
import os
import platform
import shlex
import shutil
import signal
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks import plot, table
from benchmarks.driver import Driver
from benchmarks.harness import nvidia_smi
from benchmarks.sections import SECTIONS, choose
from benchmarks.setting import Run
from omni_entrypoints.server.http import open_files


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="sections:\n" + "\n".join(f"  {s.name:<24}{s.groups[-1]:<10}{s.about}" for s in SECTIONS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "sections",
        nargs="*",
        metavar="SECTION",
        help="sections, or the groups headline, quantized, gpu, cpu (all)",
    )
    add("--out", type=Path, default=Path(".cache/benchmarks"), help="the results' folder (%(default)s)")
    source = parser.add_mutually_exclusive_group().add_argument
    source("--checkpoints", type=Path, help="holds a folder of configs for each checkpoint (the hub)")
    source("--quick", action="store_true", help="rehearse, on small checkpoints and a few requests")
    has_gpu = shutil.which("nvidia-smi")
    add("--device", choices=("cuda", "cpu"), default="cuda" if has_gpu else "cpu", help="(%(default)s)")
    add("--deadline", type=float, default=math.inf, metavar="SECONDS", help="stop measuring by then")
    add("--resume", action="store_true", help="keep the sections that are done in --out, and run the rest")
    add("--serve-flags", default="", metavar="'...'", help="for every server with random weights")
    add("--speech", type=Path, metavar="FOLDER", help="WAV files, each of one turn of a caller (Piper's)")
    return parser


def _setting(arguments: argparse.Namespace) -> dict[str, Any]:
    return {
        "device": nvidia_smi("name") if arguments.device == "cuda" else "CPU",
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        **{name: version(name) for name in ("torch", "transformers")},
        "quick": arguments.quick,
        "serve_flags": arguments.serve_flags,
    }


def main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    if unknown := set(arguments.sections).difference(*((s.name, *s.groups) for s in SECTIONS)):
        parser.error(f"there is no section {', '.join(sorted(unknown))}: --help lists them")
    if not arguments.deadline > 0:
        parser.error("--deadline must be above 0")
    if arguments.checkpoints and not arguments.checkpoints.is_dir():
        parser.error(f"--checkpoints {arguments.checkpoints} is not a folder")
    if arguments.speech and not any(arguments.speech.glob("*.wav")):
        parser.error(f"--speech {arguments.speech} holds no WAV file")
    if arguments.device == "cuda" and not shutil.which("nvidia-smi"):
        parser.error("--device cuda needs nvidia-smi")
    arguments.out.mkdir(parents=True, exist_ok=True)
    path, log = arguments.out / "results.json", arguments.out / "log.txt"
    results = {"setting": _setting(arguments), "sections": {}}
    if arguments.resume and path.exists():
        earlier = json.loads(path.read_bytes())
        if earlier["setting"] != results["setting"]:
            parser.error(f"{path} is of another setting, {earlier['setting']}: leave out --resume")
        results["sections"] = earlier["sections"]
    else:
        log.write_bytes(b"")
    done = [name for name, entry in results["sections"].items() if entry["status"] == "done"]
    sections = choose(arguments.sections, done)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the servers are stopped.
    open_files.raise_limit()  # The peers' servers inherit it.
    with tempfile.TemporaryDirectory() as scratch:
        flags = tuple(shlex.split(arguments.serve_flags))
        run = Run(
            arguments.device,
            arguments.quick,
            arguments.checkpoints,
            Path(scratch),
            log,
            flags,
            arguments.speech,
        )
        Driver(run, results, path, arguments.deadline).measure(sections)
    try:
        plot.draw(results, arguments.out / "plot.png")
    finally:
        print(table.render(results))
    return int(any(results["sections"][section.name]["status"] != "done" for section in sections))


if __name__ == "__main__":
    sys.exit(main())
