"""Another process that runs what a test tells it to."""

import json
import os
import select
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, Self

import omni_connectors

WAIT_SECONDS = 120

_PROGRAM = """
import ast, json, os, sys, textwrap, time, traceback
import numpy as np
from omni_connectors import *

def put(data, key="key"): return connector.put("a", "b", key, data)[2]
def get(metadata, key="key"): return (got := connector.get("a", "b", key, metadata)) and got[0]
def answer(**fields): print(json.dumps(fields), file=answers, flush=True)
def say(value): answer(value=value)

answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # libraries print
for line in sys.stdin:
    code, values = json.loads(line)
    globals().update(values)
    try:
        tree = ast.parse(textwrap.dedent(code))
        last = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else None
        exec(compile(tree, "<test>", "exec"))
        say(last and eval(compile(ast.Expression(last), "<test>", "eval")))
    except Exception as error:
        answer(kind=type(error).__name__, text=traceback.format_exc())
"""


class Process:
    """A Python process with `np`, the package's names, `say(value)`, and `put` and `get` on `connector`."""

    def __init__(self, launcher: Sequence[str] = (), **environment: str) -> None:
        self.popen = subprocess.Popen(
            [*launcher, sys.executable, "-c", _PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment,
        )
        self.pid = self.popen.pid

    def run(self, code: str, **values: Any) -> Any:
        """The value of the last expression. It and `values`, which become variables there, travel as JSON."""
        self.start(code, **values)
        return self.hear()

    def start(self, code: str, **values: Any) -> None:
        assert self.popen.stdin
        self.popen.stdin.write(json.dumps([code, values], allow_nan=False).encode() + b"\n")

    def hear(self) -> Any:
        """The next value. A connector's error there is raised here."""
        assert self.popen.stdout
        readable, _, _ = select.select([self.popen.stdout], [], [], WAIT_SECONDS)
        assert readable, "The other process does not answer"
        line = self.popen.stdout.readline()
        assert line, f"The other process ended with status {self.popen.wait(WAIT_SECONDS)}"
        if "kind" in (answer := json.loads(line)):
            raise getattr(omni_connectors, answer["kind"], AssertionError)(answer["text"])
        return answer["value"]

    def kill(self) -> None:
        with self.popen:
            self.popen.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()
