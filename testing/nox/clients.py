"""Other projects' clients, in an environment without Omni, against servers started from the workspace's."""

import sys

import nox

CLIENTS = [
    "openai==3.76.1",
    "pipecat-ai==1.15.0",
    "livekit-agents==1.8.10",
    "livekit-plugins-openai==1.8.9",
    "openai-agents[voice]==0.30.0",
]
AGENT = "testing/clients/test_voice_agent.py"
TOOLS = ["httpx==0.29.0", "pytest==9.2.0", "pytest-timeout==2.4.0"]


@nox.session(venv_backend="uv", reuse_venv=True)
def clients(session: nox.Session) -> None:
    """OpenAI's SDKs, Pipecat and LiveKit unchanged, and the requests of Open WebUI and vLLM's benchmark."""
    _test(session, "testing/clients", f"--ignore={AGENT}")


@nox.session(venv_backend="uv", reuse_venv=True)
def agent(session: nox.Session) -> None:
    """The voice agent of the guide calls its tool, with a trained thinker of 1.7B: local, then remote."""
    _test(session, AGENT)


def _test(session: nox.Session, *tests: str) -> None:
    session.install("--no-config", *CLIENTS, *TOOLS)
    environment = {"OMNI_PYTHON": sys.executable, "OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": None}
    session.run("python", "-m", "pytest", "-q", *tests, *session.posargs, env=environment)
