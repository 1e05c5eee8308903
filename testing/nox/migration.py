"""vLLM-Omni's own examples and deployment files, from its released packages, run on Omni."""

import runpy
from pathlib import Path

import nox

download_releases = runpy.run_path(str(Path(__file__).parents[1] / "migration/download.py"))[
    "download_releases"
]
PACKAGES = [f"-e=packages/omni-{name}" for name in ("connectors", "core", "models[diffusers]", "entrypoints")]
LIBRARIES = [
    *("gradio==6.34.0", "librosa==0.11.0", "soundfile==0.14.0", "imageio[ffmpeg]==2.39.0"),
    *("httpx", "openai", "requests"),
]
"""What the examples import."""


@nox.session(venv_backend="uv", reuse_venv=True)
def migration(session: nox.Session) -> None:
    """Run vLLM-Omni's Qwen examples and deployment files on small checkpoints. `-- -m quick` for a part."""
    download_releases(session)
    session.install(*PACKAGES, *LIBRARIES, "pytest-timeout")
    environment = {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": None}
    session.run("python", "-m", "pytest", "-q", "testing/migration", *session.posargs, env=environment)
