"""`omni image`, and the other commands on a model that makes images."""

import os
import pty
import re
import select
import signal
import subprocess

import av
import numpy as np
import pytest
from PIL import Image

from testing.harness.serving import OMNI, run, until
from testing.media.media_files import image_bytes, noise

pytestmark = pytest.mark.forked_commands
SMALL = ["--size", "48x32", "--steps", 2, "--seed", 1]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "out.png").write_text("kept")
    (tmp_path / "in.png").write_bytes(image_bytes(noise(64, 96)))
    return tmp_path


def test_several_edits_are_numbered(folder, folder_of, direct):
    arguments = ["a cat", "-o", "out.png", "-i", "in.png", "-n", 2, "--model", folder_of("klein"), *SMALL]
    result = run("image", *arguments, cwd=folder)
    assert result.stdout == "out-1.png (seed 1)\nout-2.png (seed 1)\n", result.stderr
    asked = {"height": 32, "width": 48, "num_inference_steps": 2, "num_images_per_prompt": 2}
    expected = direct("klein", "a cat", 1, image=Image.open(folder / "in.png"), **asked)
    assert np.abs([Image.open(folder / f"out-{number}.png") for number in (1, 2)] - expected).max() <= 1


def test_a_video_is_an_mp4(folder, folder_of):
    result = run("image", "a cat", "-o", folder / "a.mp4", "--frames", 5, "--model", folder_of("wan"), *SMALL)
    assert result.returncode == 0, result.stderr
    with av.open(folder / "a.mp4") as file:
        assert [(frame.width, frame.height) for frame in file.decode()] == [(48, 32)] * 5


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-o out.gif", "end its name in"),
        ("-o out.mp4", "makes images"),
        ("-o in.png -i in.png", "is an input too"),
        ("-o out.png -i none.png", "none.png"),
        ("-o out.png --steps 999", "num_inference_steps"),
    ],
)
def test_a_failure_loses_no_file(folder, folder_of, arguments, cause):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    result = run("image", "a cat", *arguments.split(), "--model", folder_of("unet"), cwd=folder)
    assert result.returncode == 1 and cause in result.stderr and "Traceback" not in result.stderr
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_terminal_shows_progress_and_ctrl_c_loses_no_file(folder, folder_of):
    terminal, end = pty.openpty()
    words = [
        *OMNI,
        "image",
        "a cat",
        "-o",
        "out.png",
        "--size=512x512",
        "--steps=200",
        "--model",
        folder_of("unet"),
    ]
    with subprocess.Popen(words, cwd=folder, stderr=end, env=os.environ | {"TERM": "xterm"}) as process:
        shown = bytearray()

        def has_advanced():
            if select.select([terminal], [], [], 0)[0]:
                shown.extend(os.read(terminal, 1 << 16))
            return re.search(rb"Generating.* [1-9]\d?%", shown)

        try:
            until(has_advanced, 120)
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    os.close(terminal)
    os.close(end)
    assert (folder / "out.png").read_text() == "kept" and len([*folder.iterdir()]) == 2


def test_the_other_commands_know_the_model(folder, folder_of):
    assert "gives image" in run("plan", folder_of("unet")).stdout
    assert "Try it with `omni image`" in run("verify", folder_of("unet")).stderr
