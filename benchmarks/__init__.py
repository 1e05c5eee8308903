"""Every figure of docs/reference/performance.md, by one command: `python -m benchmarks --help`."""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
# The small checkpoints and the server on a thread are the tests' own.
sys.path.append(str(ROOT / "testing"))
