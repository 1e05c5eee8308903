"""TRL, in an environment without Omni, against a server started from the workspace's."""

import sys

import nox

TRAINER = ["trl==1.21.0", "vllm==0.35.0", "peft==0.22.0", "transformers==5.25.1", "datasets==5.2.0"]
TOOLS = ["accelerate==1.16.0", "httpx==0.29.0", "pytest==9.2.0", "pytest-timeout==2.4.0"]


@nox.session(venv_backend="uv", reuse_venv=True)
def trl(session: nox.Session) -> None:
    """TRL's client samples from SmolLM2, and its GRPO trainer raises a reward."""
    # A local CPU wheel of torch would be preferred, and torchvision does not import beside it.
    session.install("--no-config", *TRAINER, *TOOLS, env={"UV_FIND_LINKS": None})
    environment = {"OMNI_PYTHON": sys.executable, "OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": None}
    session.run("python", "-m", "pytest", "-q", "testing/trainers", *session.posargs, env=environment)
