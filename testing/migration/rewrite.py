"""The only changes made to vLLM-Omni's files. They are the same for a whole release, and touch no logic.

Models keep their names, which the small checkpoints have in a hub cache of their own.
"""

import re
import shutil
from pathlib import Path

from releases import DEPLOYMENT_FILES, EXAMPLES, RELEASES, VIDEO_EXAMPLES

MIGRATION = [
    (r"\bfrom vllm(?!\.assets)(_omni)?[.\w]* import\b", "from omni_entrypoints import"),
    (r"\bimport vllm$", "import omni_entrypoints as vllm"),
    (r'\bvllm(-omni)?(" "| )serve\b', r"omni\2serve"),
]
UP_TO_0_20 = [(r'\bomni(" "| )serve\b', r"\g<0>\1--speech-stream-default\1audio")]
ADDRESS = re.compile(r"\b(?:https?|wss?)://([\w.-]+)|\b(\d{1,3}(?:\.\d{1,3}){3})\b")
LOOPBACK = ("localhost", "127.0.0.1")


def migrate(text, version):
    """Do what the first table of docs/guide/migration.md asks of a user of this release."""
    is_old = tuple(map(int, version.split(".")[:2])) <= (0, 20)
    return _apply(MIGRATION + UP_TO_0_20 * is_old, text)


def localize(text, media_url, ports, temporary):
    """`ports` has a free port for each one that the examples use."""
    rules = [
        # vLLM's sample media, which its helpers would download.
        (r"\bfrom vllm\.assets\.\w+ import\b", "from sample_media import"),
        (r"\b(?!127\.0\.0\.1\b)\d{1,3}(\.\d{1,3}){3}\b", "127.0.0.1"),
        (rf"\b({'|'.join(map(str, ports))})\b", lambda match: str(ports[int(match[0])])),
        (
            r"""\bhttps?://(?!localhost|127\.0\.0\.1)[\w.-]+[^\s"'<>)]*?(\.\w+)?(?=[\s"'<>)])""",
            rf"{media_url}/sample\1",
        ),
        (r"(?<![\w.])/tmp/", f"{temporary}/"),
        # There is no GPU here. All of a stage's replicas and ranks share the CPU.
        (r"""^( *devices: *)["']?[\d, ]*\d["']?""", r"\1cpu"),
    ]
    return _apply(rules, text)


def _apply(rules, text):
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
    return text


def remote_hosts(text):
    return {host for match in ADDRESS.finditer(text) if (host := match[1] or match[2]) not in LOOPBACK}


def copy_release(version, folder, media_url, ports):
    """Write a release's examples, their prompts and its deployment files to `folder`, rewritten."""
    for name in EXAMPLES + VIDEO_EXAMPLES + DEPLOYMENT_FILES:
        if name.startswith(f"{version}/"):
            source, target = RELEASES / name, folder / Path(name).relative_to(version)
            text = localize(migrate(source.read_text(), version), media_url, ports, folder)
            assert not remote_hosts(text), name
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(text)
            for prompts in source.parent.glob("*prompts*.txt"):
                shutil.copy(prompts, target.parent)
