"""Sections for the benchmarks' driver that end in each possible way."""

import os
import subprocess
import sys


def works(run):
    yield "earlier", sorted(name for name, figures in run.figures.items() if figures)


def raises(run):
    yield "before", 1
    raise ValueError("a wrong figure")


def dies(run):
    yield "before", 1
    os._exit(1)


def loses_requests(run):
    yield "load", {"failures": {"HTTP 500": 2}}


def hangs(run):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    yield "child", child.pid
    child.wait()
