"""Finds the Qwen examples and deployment files in the releases that `nox -s migration` has unpacked."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
RELEASES = ROOT / ".cache/vllm-omni"
VERSIONS = ("0.16.0", "0.20.0", "0.30.0")
FAMILY = re.compile(r"qwen3_tts|qwen3_omni|qwen2_5_omni")


def _found(pattern):
    return sorted(path for version in VERSIONS for path in (RELEASES / version).glob(pattern))


def _name(path):
    return str(path.relative_to(RELEASES))


EXAMPLES = [
    _name(path)
    for path in _found("examples/**/*.py") + _found("examples/**/*.sh")
    if "qwen" in _name(path) or "_to_image/" in _name(path) or "Qwen/Qwen" in path.read_text()
]
"""Those that are named after a Qwen model, name one, or make images. Each path begins with the version."""
VIDEO_EXAMPLES = [
    _name(path)
    for name in ("text_to_video.py", "run_server.sh", "run_curl_text_to_video.sh")
    for path in _found(f"examples/*/text_to_video/{name}")
]
"""Those that make a video from text with Wan 2.2."""
DEPLOYMENT_FILES = [_name(path) for path in _found("**/*.yaml") if FAMILY.match(path.name)]
