"""What stands outside the four packages: the example of a new family, and the deployment files."""

import shutil
import sys
from pathlib import Path

import nox


@nox.session(venv_backend="none")
def family(session: nox.Session) -> None:
    """Install the example of a new family beside the workspace's packages, and run its tests."""
    example, target = Path("examples/wav2vec2").resolve(), Path(".nox/family").resolve()
    shutil.rmtree(target, ignore_errors=True)
    install = (
        "uv",
        "pip",
        "install",
        "--quiet",
        "--no-config",
        "--no-deps",
        "--refresh-package=wav2vec2-family",
    )
    session.run(*install, f"--python={sys.executable}", f"--target={target}", str(example))
    environment = {"PYTHONPATH": str(target), "OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": None}
    session.run(
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--config-file=pyproject.toml",
        str(example),
        *session.posargs,
        env=environment,
    )
