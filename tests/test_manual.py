"""Each page's code blocks run, in order, as a reader would run them.

The cascade has its trained weights. A Qwen model's name is a folder here, with a small random checkpoint.
"""

import shutil

import pytest

from omni_entrypoints import Omni
from testing.checkpoints import tiny_asr, tiny_diffusion, tiny_qwen2_5_omni, tiny_qwen3_omni, trained
from testing.harness.manual import ROOT, Block, Reader, blocks
from testing.harness.serving import tones, wav_bytes
from testing.media.clips import recording
from testing.media.media_files import image_bytes, noise, video_bytes

pytestmark = pytest.mark.forked_commands

BLOCKS = blocks("README.md") + blocks("docs/**/*.md")
PAGES = sorted({block.page for block in BLOCKS if block.runs})


@pytest.fixture(scope="module")
def belongings(tmp_path_factory):
    """The models and files that the manual takes its reader to have."""
    root = tmp_path_factory.mktemp("reader")
    for name, kind in {"CustomVoice": "custom_voice", "Base": "base"}.items():
        trained.write_tts(root / f"Qwen/Qwen3-TTS-12Hz-1.7B-{name}", kind)
    tiny_qwen3_omni.write(root / "Qwen/Qwen3-Omni-30B-A3B-Instruct")
    tiny_qwen2_5_omni.write(root / "Qwen/Qwen2.5-Omni-3B")
    tiny_asr.write(root / "Qwen/Qwen3-ASR-1.7B", "original")
    tiny_asr.write(root / "Qwen/Qwen3-ForcedAligner-0.6B", "original", aligner=True)
    tiny_diffusion.write(root / "black-forest-labs/FLUX.2-klein-4B", "klein")
    tiny_diffusion.write(root / "Wan-AI/Wan2.1-T2V-1.3B-Diffusers", "wan")
    trained.train(root / "Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice", root / "checkpoints/step-100")
    with Omni(
        "cascade", stage_overrides={"listener": {"model": "none"}, "thinker": {"model": "none"}}
    ) as omni:
        (output,) = omni.generate({"additional_information": {"text": "What is the capital of France?"}})
    question = (output.multimodal_output["audio"].clamp(-1, 1) * 32767).short().numpy()
    files = {
        "question.wav": wav_bytes(question[:, None], 24000),
        "question.pcm": question.tobytes(),
        "me.wav": wav_bytes(tones(2, 24000), 24000),
        "anna.m4a": recording("m4a", 2, 44100),
        "photo.jpg": image_bytes(noise(), "JPEG"),
        "clip.mp4": video_bytes(4, 2),
        "chapter.txt": b"It was late. The train had gone.\n",
    }
    for name, data in (files | {block.file: block.text.encode() for block in BLOCKS if block.file}).items():
        (root / name).write_bytes(data)
    shutil.copytree(ROOT / "examples", root / "examples")
    return root


@pytest.fixture
def reader(belongings, tmp_path, monkeypatch):
    for path in belongings.iterdir():
        (tmp_path / path.name).symlink_to(path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SPEAKER_SAMPLES_DIR", str(tmp_path / "voices"))
    with Reader() as reader:
        yield reader


@pytest.mark.parametrize("page", PAGES)
def test_a_page(reader, page):
    for block in BLOCKS:
        if block.page == page and block.runs:
            reader.run(block)


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        ("sh", "omni plan Qwen/Qwen2.5-Omni-3B --dtype int4", "int4"),
        ("sh", "sort /dev/null -o hello.wav", "no more than a header"),
        ("sh", "curl 127.0.0.1:8000/health", "no server"),
        ("python", "from omni_entrypoints import Omny", "Omny"),
    ],
)
def test_a_wrong_block_fails(reader, kind, text, message):
    with pytest.raises((AssertionError, ImportError), match=message):
        reader.run(Block("page.md", "", kind, text))
