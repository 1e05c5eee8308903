"""The tests on each Python, with the lowest and with the pinned dependencies."""

import re
import tomllib
from pathlib import Path

import nox

WORKSPACE = tomllib.loads(Path(__file__).parents[2].joinpath("pyproject.toml").read_text())
PACKAGES = [
    f"-e=packages/omni-{name}"
    for name in ("connectors", "core[cuda]", "models[diffusers]", "entrypoints[piper]")
]
PYTEST = ["-m", "pytest", "-q", "--numprocesses=logical", "--maxprocesses=4"]
PYTEST += ["--dist=loadfile", "--no-loadscope-reorder"]  # tiers.py puts the longest files first.
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": None}


@nox.session(python=["3.11", "3.12"], venv_backend="uv")
@nox.parametrize("versions", [nox.param(name, id=name) for name in ("lowest", "pinned")])
def matrix(session: nox.Session, versions: str) -> None:
    """Every test, or those named after `--`, in an environment of the cell's own."""
    if versions == "pinned":
        session.install(*PACKAGES, "--group=dev", "--group=full")
    else:
        session.install("--no-config", "--resolution=lowest-direct", *PACKAGES, *pinned_tools())
    session.run("uv", "pip", "tree", "--depth=0", "--package=torch", "--package=transformers")
    session.run("python", *PYTEST, *session.posargs, env=ENVIRONMENT)


def pinned_tools() -> list[str]:
    """The development tools, which declare no lowest version. Triton's is torch's to choose."""

    def name(requirement: str) -> str:
        return re.match(r"[\w-]+", requirement)[0]

    groups = WORKSPACE["dependency-groups"]
    tools = set(map(name, groups["dev"] + groups["full"])) - {"triton"}
    return [pin for pin in WORKSPACE["tool"]["uv"]["constraint-dependencies"] if name(pin) in tools]
