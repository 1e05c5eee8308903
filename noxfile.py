"""The project's checks. `nox` alone runs the tests; `nox -l` lists the rest."""

import re
import runpy
import sys
from pathlib import Path

import nox

ROOT = Path(__file__).parent
for sessions in sorted(ROOT.glob("testing/nox_*.py")):
    runpy.run_path(str(sessions))

nox.options.default_venv_backend = "uv"
nox.options.sessions = ["tests", "reference"]
nox.options.error_on_missing_interpreters = True

HELD = ["torch==2.13.0", "transformers==5.17.0"]
"""What `pins` does not upgrade. Transformers is also the reference for the Omni models."""
PYTEST = ["-m", "pytest", "-q", "--numprocesses=logical", "--maxprocesses=4", "--dist=loadfile"]
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": None}
"""Small models use the cores better side by side than by threads; and many workers each import torch."""


@nox.session(venv_backend="none")
def tests(session: nox.Session) -> None:
    """Every test that runs in the workspace's own environment."""
    session.run(sys.executable, *PYTEST, *session.posargs, env=ENVIRONMENT)


@nox.session(reuse_venv=True)
def reference(session: nox.Session) -> None:
    """Have qwen-tts write small random checkpoints and their results, then compare Omni with them."""
    # It needs an older Transformers, so the workspace's pins must not apply.
    session.install("--no-config", "-r", "testing/reference-requirements.txt")
    session.install("--no-config", "--no-deps", "qwen-tts==0.1.1")
    session.run("python", "testing/write_reference.py", ".cache/reference", env=ENVIRONMENT)
    session.run(sys.executable, *PYTEST, "-m", "reference", *session.posargs, env=ENVIRONMENT, external=True)


@nox.session(venv_backend="none")
def rehearsal(session: nox.Session) -> None:
    """Every section of the benchmarks that a CPU can run, on small checkpoints."""
    tests = ("-m", "rehearsal", "packages/omni-entrypoints/tests/test_benchmarks.py")
    session.run(sys.executable, "-m", "pytest", "-q", *tests, *session.posargs, env=ENVIRONMENT)


@nox.session(venv_backend="none")
def lint(session: nox.Session) -> None:
    """Style, types and the direction of imports."""
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("lint-imports")


@nox.session(venv_backend="none")
def pins(session: nox.Session) -> None:
    """Upgrade every dependency, and write the exact versions into pyproject.toml."""

    def write(requirements: list[str]) -> None:
        path = ROOT / "pyproject.toml"
        block = "".join(f'    "{line}",\n' for line in requirements)
        path.write_text(
            re.sub(r"(?ms)(^constraint-dependencies = \[\n).*?^\]", rf"\1{block}]", path.read_text())
        )

    write(HELD)
    # A folder of local wheels would hide the dependencies of the published ones.
    published = {"UV_FIND_LINKS": None}
    session.run("uv", "lock", "--upgrade", env=published)
    export = ("uv", "export", "--quiet", "--frozen", "--no-hashes", "--no-header", "--no-annotate")
    listed = session.run(*export, "--no-emit-workspace", env=published, silent=True)
    write(str(listed).splitlines())
