"""The offline scripts and the clients."""

import shlex

import pytest

import runs
from checkpoints import QWEN3, SAMPLES
from programs import Checkout, interpreter


def each(listed):
    marked = [pytest.param(run, id=str(run), marks=[pytest.mark.quick] * run.quick) for run in listed]
    return pytest.mark.parametrize("run", marked)


def check(run, checkout, **places):
    example = checkout.copy(run.example)
    arguments = [word.format(**places) for word in shlex.split(run.arguments)]
    assert checkout.run(interpreter(example), example, *arguments, cwd=example.parent) == 0, checkout.output
    lengths = [sum(checkout.lengths())] if run.in_chunks else checkout.lengths()
    assert lengths == [SAMPLES[run.model]] * run.sounds, checkout.output
    assert checkout.replies(run.in_chunks) == run.replies, checkout.output
    assert "Traceback" not in checkout.output


@each(runs.OFFLINE)
def test_an_offline_script(run, checkout, media):
    check(run, checkout, media=media)


@each(runs.CLIENTS)
def test_a_client(run, tmp_path, environment, port_of, media, media_url):
    checkout = Checkout(tmp_path, environment, port_of(run.model, run.example))
    check(run, checkout, media=media, media_url=media_url)


@pytest.mark.parametrize("name", runs.PROMPT_EXTRACTORS)
def test_the_prompt_extractor(name, checkout):
    (checkout.folder / "in").write_text("a|Hello.|b\n")
    assert checkout.run("python", checkout.copy(name), "-i", "in", "-o", "out") == 0, checkout.output
    assert (checkout.folder / "out").read_text() == "Hello.\n"


@pytest.mark.quick
def test_the_video_client_is_told_what_is_missing(tmp_path, environment, port_of):
    checkout = Checkout(tmp_path, environment, port_of(QWEN3, runs.VIDEO_CLIENT))
    checkout.run("python", checkout.copy(runs.VIDEO_CLIENT))
    [error] = (line for line in checkout.output.splitlines() if "Error" in line)
    assert "Streamed video is not supported" in error
