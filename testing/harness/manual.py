"""The manual's code blocks, and a reader who runs them.

A comment on the line above a block says more about it:

    <!-- not run: REASON -->    it needs what a test cannot have, or another test runs it
    <!-- file NAME -->          it is a file that other blocks name; so is YAML that begins with `# NAME.yaml`
    <!-- POST ROUTE -->         it is a body for the page's server
"""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from testing.harness.serving import OMNI, launched

ROOT = Path(__file__).parents[2]
FENCE = re.compile(r"^(?: *<!-- (.*?) -->\n)? *```(\w*)\n(.*?)^ *```", re.M | re.S)
ADDRESS = re.compile(r"(localhost|127\.0\.0\.1):(8000|8091)")


@dataclass(frozen=True)
class Block:
    page: str
    remark: str
    kind: str
    text: str

    @property
    def file(self):
        """The name to save it under, if it is a file."""
        named = re.match(r"file (.+)", self.remark) or re.match(r"# ([\w-]+\.yaml)", self.text)
        return named and named[1]

    @property
    def runs(self):
        is_code = self.kind in ("sh", "python") and not self.remark.startswith("not run: ")
        return is_code or self.remark.startswith("POST ")

    @property
    def lines(self):
        return [line for line in self.text.replace("\\\n", " ").splitlines() if shlex.split(line, True)]


def blocks(pattern):
    return [
        Block(str(page.relative_to(ROOT)), *found)
        for page in sorted(ROOT.glob(pattern))
        for found in FENCE.findall(page.read_text())
    ]


def names_from(page, word, server):
    """What the page's Python block that holds `word` defines, given a server that is already up."""
    (block,) = (block for block in blocks(page) if block.kind == "python" and word in block.text)
    exec(ADDRESS.sub(f"127.0.0.1:{server.port}", block.text), names := {})
    return names


class Reader(ExitStack):
    """Goes through one page in the current folder. `omni serve` runs on a free port, until the next."""

    def __init__(self):
        super().__init__()
        self.server, self.names = None, {"__name__": "__main__"}
        Path(".curlrc").write_text('fail-with-body\nsilent\nshow-error\nnoproxy = "*"\n')
        (command := Path(".bin/omni").resolve()).parent.mkdir()
        command.write_text(f'#!/bin/sh\nexec {shlex.join(OMNI)} "$@"\n')
        command.chmod(0o755)
        path = os.pathsep.join([str(command.parent), str(Path(sys.executable).parent), os.environ["PATH"]])
        self.environment = os.environ | {"CURL_HOME": os.getcwd(), "PATH": path}

    def run(self, block):
        if block.kind == "python":
            exec(compile(self._addressed(block.text), block.page, "exec"), self.names)
        elif block.kind == "sh":
            for line in block.lines:
                self._type(line)
        else:
            reply = self.server.http.post(block.remark.removeprefix("POST "), content=block.text)
            assert reply.is_success, reply.text

    def _type(self, line):
        words = shlex.split(line, comments=True)
        if words[:2] == ["omni", "serve"]:
            self.close()
            arguments = shlex.split(re.sub(r" --port \d+", "", line), comments=True)[2:]
            self.server = self.enter_context(launched(Path.cwd(), *arguments)).wait_ready()
            return
        made = Path(words[words.index("-o") + 1]) if "-o" in words else None
        if made and made.is_file():
            made.unlink()
        command = ["bash", "-o", "pipefail", "-c", self._addressed(line)]
        done = subprocess.run(command, env=self.environment, capture_output=True, timeout=400)
        assert done.returncode == 0, f"{line}\n{(done.stdout + done.stderr)[-2000:].decode(errors='replace')}"
        assert made is None or made.stat().st_size > 44, f"{line} wrote no more than a header"

    def _addressed(self, text):
        assert self.server or not ADDRESS.search(text), "The page has started no server."
        return ADDRESS.sub(lambda _: f"127.0.0.1:{self.server.port}", text)
