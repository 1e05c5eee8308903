"""What stands outside the four packages: the examples of a new family, and the deployment files."""

import shutil
import sys
from pathlib import Path

import nox

PYTEST = [sys.executable, "-m", "pytest", "-q", "--config-file=pyproject.toml"]
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": None}


@nox.session(venv_backend="none")
def family(session: nox.Session) -> None:
    """Install the examples of a new family beside the workspace's packages, and run their tests."""
    examples = [str(Path("examples", name).resolve()) for name in ("wav2vec2", "talker")]
    target = Path(".nox/family").resolve()
    shutil.rmtree(target, ignore_errors=True)
    alone = ("--no-config", "--no-deps", f"--python={sys.executable}", f"--target={target}")
    anew = ("--refresh-package=wav2vec2-family", "--refresh-package=byte-talker")
    session.run("uv", "pip", "install", "--quiet", *anew, *alone, *examples)
    session.run(*PYTEST, *examples, *session.posargs, env=ENVIRONMENT | {"PYTHONPATH": str(target)})


@nox.session(venv_backend="none")
def deploy(session: nox.Session) -> None:
    """Check the workflows with actionlint, which must be on PATH, and the deployment files against Omni."""
    session.run("actionlint", *map(str, sorted(Path(".github/workflows").glob("*.yml"))))
    session.run(*PYTEST, "tests/test_deploy.py", *session.posargs, env=ENVIRONMENT)
