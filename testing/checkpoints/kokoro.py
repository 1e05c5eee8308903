"""A folder with trained Kokoro: the model from the hub, and voices from its publisher's npm package."""

import shutil
import subprocess
import tarfile
from pathlib import Path
from unittest import SkipTest

from omni_core.hub import fetch
from omni_models.kokoro import NETWORK, REPOSITORY, TOKENIZER

PACKAGE, VERSION = "kokoro-js", "1.2.1"


def assemble(folder, voices):
    folder, names = Path(folder), ["config.json", TOKENIZER, NETWORK]
    if not shutil.which("npm"):
        raise SkipTest("Kokoro's voices are taken from an npm package, and npm is not installed")
    subprocess.run(["npm", "pack", "--silent", f"{PACKAGE}@{VERSION}"], cwd=folder, check=True, timeout=300)
    source = Path(fetch(REPOSITORY, names))
    for name in ("onnx", "voices"):
        (folder / name).mkdir()
    for name in names:
        (folder / name).symlink_to(source / name)
    with tarfile.open(folder / f"{PACKAGE}-{VERSION}.tgz") as package:
        for name in (f"voices/{voice}.bin" for voice in voices):
            (folder / name).write_bytes(package.extractfile(f"package/{name}").read())
    return folder
