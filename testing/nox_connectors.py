"""The connectors' wheel, as someone gets it who wants nothing else of Omni."""

import re
import shutil
from pathlib import Path

import nox

PACKAGE = Path(__file__).parents[1] / "packages" / "omni-connectors"


@nox.session(venv_backend="uv", reuse_venv=False)
def connectors(session: nox.Session) -> None:
    """Install the wheel of omni-connectors alone, and run its README's example and its benchmark."""
    folder = Path(session.create_tmp()).resolve() / "alone"
    shutil.rmtree(folder, ignore_errors=True)
    session.run("uv", "build", "--quiet", "--no-config", "--wheel", f"--out-dir={folder}", str(PACKAGE))
    session.install("--no-config", *map(str, folder.glob("*.whl")))
    session.chdir(folder)
    example = re.search(r"```python\n(.*?)```", (PACKAGE / "README.md").read_text(), re.DOTALL)[1]
    (folder / "example.py").write_text(example)
    alone = {"PYTHONPATH": None}
    session.run("python", "-c", "import importlib.util as u; assert not u.find_spec('torch')", env=alone)
    printed = session.run("python", "example.py", env=alone, silent=True)
    if printed != "shm 1000000.0\nzmq 1000000.0\n":
        session.error(f"The README's example printed {printed!r}")
    session.run("python", "-m", "omni_connectors.bench", "--bytes=1000000", "--repeats=3", env=alone)
