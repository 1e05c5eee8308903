"""Each package as someone gets it who follows its README and wants nothing else of Omni.

The commands and examples are read from the READMEs. An example runs on the wheel; every other way to install
must give the wheel's files.
"""

import array
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import time
import wave
import zipfile
from importlib import metadata
from pathlib import Path

import nox

ROOT = Path(__file__).parents[2]
NAMES = ["omni-connectors", "omni-core", "omni-models", "omni-entrypoints"]
"""Each needs those before it."""
SERVERS = {"starlette", "uvicorn"}
ABSENT = {
    "omni-connectors": SERVERS | {"aiohttp", "torch"},
    "omni-core": SERVERS | {"aiohttp", "transformers"},
    "omni-models": SERVERS,  # aiohttp is its client for a remote thinker.
}
UV_INSTALL = ["uv", "pip", "install", "--quiet", "--no-sources"]
START_SECONDS = 600


@nox.session(venv_backend="none")
def packages(session: nox.Session) -> None:
    """Build each package, install it alone in every documented way, and run its README's example.

    Names after `--` choose among the packages.
    """
    if unknown := set(session.posargs) - set(NAMES):
        session.error(f"There is no package {unknown}. Choose from {NAMES}.")
    chosen = [name for name in NAMES if name in (session.posargs or NAMES)]
    with tempfile.TemporaryDirectory(prefix="packages-") as folder:
        trial = Trial(session, Path(folder).resolve())
        trial.run("uv", "build", "--quiet", "--all-packages", cwd=trial.clone)
        for name in chosen:
            trial.check_archives(name)
            for source in ("folder", "git", "sdist", "wheel"):
                trial.run("uv", "venv", "--quiet", "--clear", f"--python={sys.executable}", trial.venv)
                trial.install(UV_INSTALL, name, source)
            EXAMPLES[name](trial, name)
        # pip would download torch again, so it finds the other dependencies in place.
        trial.run(*UV_INSTALL, "pip")
        for source in ("folder", "git"):
            trial.run("uv", "pip", "uninstall", "--quiet", *NAMES)
            trial.install(["pip", "install", "--quiet"], chosen[-1], source)
        trial.check_versions_rise_alone()


class Trial:
    """A clone of the working tree, one environment and a folder to work in, all outside the checkout."""

    def __init__(self, session: nox.Session, folder: Path) -> None:
        self.session = session
        self.clone, self.venv, self.work = folder / "clone", folder / "venv", folder / "work"
        self.node = Path(sysconfig.get_path("purelib", "venv", {"base": str(self.venv)}))
        unset = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
        self.environment = {name: value for name, value in os.environ.items() if name not in unset} | {
            "PATH": f"{self.venv / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "VIRTUAL_ENV": str(self.venv),
            "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),  # So that torch is compiled only once.
            "SPEAKER_SAMPLES_DIR": str(folder / "voices"),
        }
        self.work.mkdir()
        listed = self.run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
        for path in listed.split("\0"):
            if (ROOT / path).is_file():
                (self.clone / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / path, self.clone / path)
        git = ("git", "-c", "user.name=nox", "-c", "user.email=nox@localhost", "-c", "commit.gpgsign=false")
        for command in ("init", "add --all", "commit --message=Copy"):
            self.run(*git, *command.split(), cwd=self.clone)

    def run(self, *command: object, cwd: Path | None = None, fails: bool = False) -> str:
        """What it printed, or with `fails` its error."""
        words = list(map(str, command))
        self.session.log(shlex.join(words))
        done = subprocess.run(
            words, cwd=cwd or self.work, env=self.environment, capture_output=True, text=True, timeout=1800
        )
        if bool(done.returncode) != fails:
            self.session.error(f"It ended with {done.returncode}:\n{done.stdout}{done.stderr}")
        return done.stderr if fails else done.stdout

    def require(self, holds: object, complaint: str) -> None:
        if not holds:
            self.session.error(complaint)

    def require_same(self, found: dict[str, bytes], wanted: dict[str, bytes], what: str) -> None:
        odd = sorted({path for path, _ in found.items() ^ wanted.items()})
        self.require(not odd, f"{what} has these files missing, changed or to spare: {odd}")

    def blocks(self, name: str, kind: str) -> list[str]:
        readme = (self.clone / "packages" / name / "README.md").read_text()
        return re.findall(rf"(?ms)^```{kind}\n(.*?)^```", readme)

    def commands(self, name: str, start: str) -> list[list[str]]:
        lines = "".join(self.blocks(name, "sh")).replace("\\\n", "").replace("$REPO", self.clone.as_uri())
        return [shlex.split(line) for line in lines.splitlines() if line.startswith(start)]

    def built(self, name: str, source: str, folder: str = "dist") -> Path:
        ending = {"wheel": "whl", "sdist": "tar.gz"}[source]
        [path] = (self.clone / folder).glob(f"{module_of(name)}-*.{ending}")
        return path

    def wheel_files(self, name: str) -> dict[str, bytes]:
        with zipfile.ZipFile(self.built(name, "wheel")) as wheel:
            return {path: wheel.read(path) for path in wheel.namelist() if not path.endswith("/RECORD")}

    def check_archives(self, name: str) -> None:
        package, licence = self.clone / "packages" / name, (ROOT / "LICENSE").read_bytes()
        source = files_in(package / "src", "**/*")
        self.require(f"{module_of(name)}/py.typed" in source, f"{name} has no py.typed")

        wheel = self.wheel_files(name)
        code = {path: content for path, content in wheel.items() if ".dist-info/" not in path}
        self.require_same(code, source, f"The wheel of {name}")
        licences = [content for path, content in wheel.items() if path.endswith("/licenses/LICENSE")]
        self.require(licences == [licence], f"The wheel of {name} does not hold the project's LICENSE")

        with tarfile.open(self.built(name, "sdist")) as sdist:
            held = {member.name.partition("/")[2]: sdist.extractfile(member).read() for member in sdist}
        del held["PKG-INFO"], held[".gitignore"]  # Hatchling adds them.
        wanted = files_in(package, "src/**/*", "README.md", "pyproject.toml") | {"LICENSE": licence}
        self.require_same(held, wanted, f"The sdist of {name}")

    def install(self, installer: list[str], name: str, source: str) -> None:
        """By the README's command. A built file takes the place of its folder."""
        by_folder, by_git = self.commands(name, "pip install ")
        wanted = (by_git if source == "git" else by_folder)[2:]
        if source in ("wheel", "sdist"):
            folder = re.compile(r"\./packages/([\w-]+)")
            wanted = [folder.sub(lambda match: str(self.built(match[1], source)), word) for word in wanted]
        self.run(*installer, *wanted, cwd=self.clone)  # There uv holds the rest to the workspace's pins.

        found = {package.name.lower(): package for package in metadata.distributions(path=[str(self.node)])}
        ours, unwanted = NAMES[: NAMES.index(name) + 1], ABSENT.get(name, set()) & found.keys()
        self.require(not unwanted, f"{name} brought {unwanted}")
        self.require({each for each in found if each in NAMES} == set(ours), f"{name} should bring {ours}")
        for sibling in ours:
            self.check_origin(found[sibling], source)
            files = self.wheel_files(sibling)
            installed = files_in(self.node, f"{module_of(sibling)}/**/*", *files)
            self.require_same(installed, files, f"{sibling}, installed from its {source},")
        self.run("python", "-c", f"from {module_of(name)} import *")

    def check_origin(self, package: metadata.Distribution, source: str) -> None:
        """What comes from an index has no direct_url.json."""
        origin = json.loads(package.read_text("direct_url.json") or "{}")
        inside = f"packages/{package.name}"
        if source == "git":
            wanted = (self.clone.as_uri(), inside, True)
        else:
            path = self.clone / inside if source == "folder" else self.built(package.name, source)
            wanted = (path.as_uri(), None, False)
        told = (origin.get("url"), origin.get("subdirectory"), "vcs_info" in origin)
        self.require(told == wanted, f"{package.name} came from {origin or 'an index'}, not its {source}")

    def check_versions_rise_alone(self) -> None:
        def bumped(name: str, part: str) -> list[Path]:
            """The four wheels, with only this one built anew."""
            self.run("uv", "version", f"--package={name}", f"--bump={part}", "--frozen", cwd=self.clone)
            self.run("uv", "build", "--wheel", f"--package={name}", f"--out-dir={part}", cwd=self.clone)
            new = self.built(name, "wheel", part)
            self.require(new.name != self.built(name, "wheel").name, f"{name} kept its version")
            return [new if each == name else self.built(each, "wheel") for each in NAMES]

        for name in NAMES:
            self.run(*UV_INSTALL, "--dry-run", *bumped(name, "patch"))
        # A sibling out of range must stop the install, and not be looked for elsewhere.
        refusal = self.run(*UV_INSTALL, "--dry-run", *bumped(NAMES[0], "minor"), fails=True)
        self.require(f"depends on {NAMES[0]}" in " ".join(refusal.split()), refusal)

    def run_python(self, name: str) -> str:
        (self.work / "example.py").write_text(self.blocks(name, "python")[0])
        return self.run("python", "example.py")

    def require_sound(self, name: str) -> None:
        with wave.open(str(self.work / name)) as file:
            samples, rate = array.array("h", file.readframes(file.getnframes())), file.getframerate()
        self.require(len(samples) > rate and max(samples) > 3000, f"{name} is silent, or under a second long")
        (self.work / name).unlink()


def prints_what_it_says(trial: Trial, name: str) -> None:
    printed = trial.run_python(name)
    trial.require(printed == trial.blocks(name, "text")[0], f"The example of {name} printed {printed!r}")


def moves_an_array(trial: Trial, name: str) -> None:
    prints_what_it_says(trial, name)
    trial.run("python", "-m", "omni_connectors.bench", "--bytes=1000000", "--repeats=3")


def speaks(trial: Trial, name: str) -> None:
    trial.run_python(name)
    trial.require_sound("hello.wav")


def answers_and_serves(trial: Trial, name: str) -> None:
    [chat], [serve], [curl] = (trial.commands(name, start) for start in ("omni chat", "omni serve", "curl"))
    for answer in (trial.run_python(name), trial.run(*chat)):
        trial.require("Paris" in answer, f"The answer was {answer!r}")
    trial.require_sound("answer.wav")

    log, deadline = trial.work / "server.log", time.monotonic() + START_SECONDS
    with log.open("w") as file:
        server = subprocess.Popen(
            [*serve, "--port=0"], cwd=trial.work, env=trial.environment, stdout=file, stderr=file
        )
    try:
        while not (address := re.search(r"Serving .* at http://(127\.0\.0\.1:\d+)", log.read_text())):
            trial.require(server.poll() is None and time.monotonic() < deadline, log.read_text())
            time.sleep(0.2)
        trial.run(*(word.replace("localhost:8000", address[1]) for word in curl), "--fail")
        trial.require_sound("hello.wav")
        page = trial.run("curl", "--fail", address[1])
        trial.require("<script" in page, f"The playground's page is {page!r}")
    finally:
        server.terminate()
        server.wait(60)


EXAMPLES = dict(zip(NAMES, [moves_an_array, prints_what_it_says, speaks, answers_and_serves], strict=True))


def module_of(name: str) -> str:
    return name.replace("-", "_")


def files_in(folder: Path, *patterns: str) -> dict[str, bytes]:
    paths = (path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}
