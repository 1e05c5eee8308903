"""Unpacks vLLM-Omni's released packages, for the nox sessions that run their files."""

import shutil
import sys
import tempfile
from pathlib import Path

import nox

SOURCES = {
    "0.16.0": "857e6ffc812b87c46c221f9b40f2ca5ac2b221c94e8267142a69e52a833690b2",
    "0.20.0": "4bd864acc5775c1a37710b613542dd2e87d089388a09263803cfd9cf22bd7bef",
}
"""Source packages, each with its SHA-256. 0.20.0 is the last: later releases are wheels, without examples."""
WHEELS = {"0.30.0": "141cb0c7b9c07970e5c92a99aab9696e81682dbfa3d2bfcde359c3c1533385f4"}
RELEASES = Path(".cache/vllm-omni")


def download_releases(session: nox.Session) -> None:
    for version, digest in (SOURCES | WHEELS).items():
        if not (RELEASES / version).exists():
            download(session, version, digest)


def download(session: nox.Session, version: str, digest: str) -> None:
    """Unpack a release without its dependencies, and without running any of its code."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "pin.txt").write_text(f"vllm-omni=={version} --hash=sha256:{digest}")
        session.run("uv", "venv", "--quiet", "--no-config", f"--python={sys.executable}", f"{name}/empty")
        install = ["uv", "pip", "install", "--no-config", "--no-deps", "--require-hashes"]
        install += [f"--python={name}/empty", f"--cache-dir={name}/cache", f"--requirements={name}/pin.txt"]
        if version in WHEELS:
            session.run(*install, "--no-build", f"--target={name}/files", silent=True)
            unpacked = [folder / "files"]
        else:
            # uv has no command that only downloads, and pip's runs setup.py. So let uv unpack the package
            # into its cache, and stop there for want of a build backend in the empty environment.
            alone = ("--no-binary=vllm-omni", "--no-build-isolation")
            said = session.run(*install, *alone, success_codes=[1], silent=True)
            unpacked = [path.parent for path in folder.glob("cache/sdists-*/**/src/PKG-INFO")]
            if len(unpacked) != 1 or "No module named 'setuptools'" not in str(said):
                session.error(f"uv did not unpack vllm-omni {version}:\n{said}")
        partial = shutil.copytree(unpacked[0], RELEASES / f"{version}.partial", dirs_exist_ok=True)
        partial.rename(RELEASES / version)
