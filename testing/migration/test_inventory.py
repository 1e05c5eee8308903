"""Nothing is left out, nothing leaves loopback, and docs/guide/migration.md has the true counts."""

import re
from pathlib import Path

import pytest

import runs
import test_images
from releases import DEPLOYMENT_FILES, EXAMPLES, RELEASES, ROOT, VERSIONS
from rewrite import localize, migrate, remote_hosts

pytestmark = pytest.mark.quick

REFUSED = {runs.VIDEO_CLIENT, *runs.CUSTOM_PIPELINES, *runs.CACHE_LAUNCHERS}
WORKING = {
    *(run.example for run in runs.OFFLINE + runs.CLIENTS + runs.OMNI_DEMOS),
    *runs.PROMPT_EXTRACTORS,
    *runs.SERVER_LAUNCHERS,
    runs.SPEECH_DEMO,
    *runs.STARTED_BY_DEMOS,
}
DRAWING = {
    *(run.example for run in test_images.OFFLINE + test_images.CLIENTS),
    *test_images.LAUNCHERS,
    *test_images.DEMOS,
}


def test_every_example_has_a_test():
    assert all((RELEASES / version / "vllm_omni").is_dir() for version in VERSIONS)
    assert sorted([*WORKING, *DRAWING, *REFUSED]) == sorted(EXAMPLES)


@pytest.mark.parametrize("version", VERSIONS)
def test_only_the_old_releases_servers_get_the_flag(version):
    words = ["omni", "serve", *["--speech-stream-default", "audio"] * (version != "0.30.0"), "MODEL"]
    for program in ("vllm", "vllm-omni"):
        assert migrate(f"{program} serve MODEL", version) == " ".join(words)
        assert migrate(f'"{program}" "serve" "MODEL"', version) == " ".join(f'"{word}"' for word in words)


def test_remote_addresses_are_found_and_rewritten():
    text = 'get("https://media.test/a/b.mp4"); host: 192.0.2.1\nopen("ws://socket.test/v1")'
    assert remote_hosts(text) == {"media.test", "192.0.2.1", "socket.test"}
    rewritten = localize(text, "http://127.0.0.1:1", {8000: 2}, "here")
    assert '"http://127.0.0.1:1/sample.mp4"' in rewritten and remote_hosts(rewritten) == {"socket.test"}


def test_the_docs_give_the_counts_and_name_the_rest():
    page, readme = ((ROOT / name).read_text() for name in ("docs/guide/migration.md", "README.md"))
    failing = [name for name in DEPLOYMENT_FILES if runs.refusal(name)]
    examples = f"{len(WORKING)} of {len(EXAMPLES) - len(runs.DIFFUSION)} examples"
    files = f"{len(DEPLOYMENT_FILES) - len(failing)} of {len(DEPLOYMENT_FILES)} deployment files"
    for text in (page, readme):
        assert examples in " ".join(text.split()) and files in " ".join(text.split())
    assert f"{len(DRAWING)} of its {len(runs.DIFFUSION)} examples for images" in " ".join(page.split())
    others = [*REFUSED, *failing]
    assert sum(map(int, re.findall(r"^\| (\d+) \|", page, re.MULTILINE))) == len(others)
    assert not [name for name in others if f"{Path(name).name}`" not in page]
