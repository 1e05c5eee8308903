"""The soak: a real server under load, bad input and kills."""

import sys

import nox

ENVIRONMENT = {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": None}


@nox.session(venv_backend="none")
def soak(session: nox.Session) -> None:
    """10,000 requests and 75 kills. `-- --short` is for CI; `-- --spoil` shows that each check can fail."""
    session.run(sys.executable, "-m", "testing.soak.run", *session.posargs, env=ENVIRONMENT)
