"""Every figure of docs/reference/performance.md, by one command: `python -m benchmarks --help`."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
