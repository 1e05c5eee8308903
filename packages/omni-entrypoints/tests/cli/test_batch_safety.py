"""`omni speak` loses no file: not to a rerun, a signal or a name that is taken."""

import hashlib
import io
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from typer.testing import CliRunner

from omni_core import ConfigError
from omni_entrypoints import Omni
from omni_entrypoints.cli.commands import app
from omni_entrypoints.cli.speak import batch, journal
from omni_entrypoints.inputs.media.audio import decode
from omni_entrypoints.voices.record import describe
from omni_entrypoints.voices.store import Store
from testing.checkpoints import tiny_tts
from testing.harness.serving import FRAME, OMNI, SMALL, SMALL_FLAGS, frames, is_gone, read_wav, until


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_tts.write(tmp_path_factory.mktemp("base"), "base")


@pytest.fixture(scope="module")
def voices(tmp_path_factory):
    return tmp_path_factory.mktemp("voices")


@pytest.fixture(scope="module")
def engine(base, voices):
    with Omni(base, custom_voice_dir=str(voices), **SMALL) as omni:
        yield omni._engine


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, base, voices, engine):
    """A folder with the model in "model". Batches in this process share one engine."""

    @contextmanager
    def speaking(*_, **__):
        yield engine

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SPEAKER_SAMPLES_DIR", str(voices))
    monkeypatch.setattr(
        sys.modules["omni_entrypoints.cli.speak.command"], "log_to_stderr", lambda level: None
    )
    monkeypatch.setattr(batch, "speech_engine", speaking)
    shutil.copytree(base, "model")
    save_voice("default", 0.1)


def save_voice(name, value):
    sample = json.dumps([value] * 48).encode()
    Store().save(describe(sample, "direct", name, "consent")[0], sample)


def line(output, count=2, **fields):
    return frames(count, output=output, response_format=None, **fields)


def command(lines, *flags):
    with open("lines", "w") as file:
        file.writelines(f"{json.dumps(one)}\n" for one in lines)
    return ["speak", "--batch", "lines", "--model", "model", "-o", "out", *SMALL_FLAGS, *flags]


def speak(lines, *flags):
    return CliRunner().invoke(app, command(lines, *flags), catch_exceptions=False).output.strip()


def files(folder):
    """With their inodes, so that a file that was made again differs even if it sounds the same."""
    return {
        path.name: (path.read_bytes(), path.stat().st_ino) for path in folder.glob("*.*") if path.is_file()
    }


def remade(tmp_path, lines, *flags):
    before = files(tmp_path / "out")
    speak(lines, *flags)
    return sorted(name for name, file in files(tmp_path / "out").items() if before.get(name) != file)


def test_a_users_file_is_refused_before_anything_is_spoken_unless_overwrite(tmp_path):
    out, lines = tmp_path / "out", [line(name) for name in ("kept.wav", "edited.wav", "mine.wav", "new.wav")]
    speak(lines[:2])
    (out / "edited.wav").write_bytes((out / "edited.wav").read_bytes()[:-2])
    (out / "mine.wav").write_text("mine")
    before = files(out)
    with pytest.raises(
        ConfigError, match=r"(?s)failed: 2.*line 2: 'edited.wav'.*line 3: 'mine.wav'.*--overwrite"
    ):
        speak(lines)
    assert files(out) == before
    assert remade(tmp_path, lines, "--overwrite") == ["edited.wav", "mine.wav", "new.wav"]
    assert speak(lines) == "Files written: 0. Already there: 4."


def test_a_line_that_fails_keeps_its_old_file_and_a_file_saved_meanwhile_is_kept(tmp_path, monkeypatch):
    async def write(engine, request, form, file):
        (out / "late.wav").write_text("mine")
        if request.speech.text == "Full.":
            raise OSError(28, "No space left on device")
        return await real(engine, request, form, file)

    out, real = tmp_path / "out", batch.write
    speak([line("old.wav")])
    before = files(out)["old.wav"]
    monkeypatch.setattr(batch, "write", write)
    with pytest.raises(ConfigError, match=r"(?s)written: 1.*line 1: .*No space.*line 2: 'late.wav' exists"):
        speak([line("old.wav", input="Full."), line("late.wav"), line("fine.wav")])
    assert files(out)["old.wav"] == before and (out / "late.wav").read_text() == "mine"


def test_a_changed_saved_voice_has_only_its_own_lines_made_again(tmp_path):
    save_voice("Ada", 0.2)
    lines = [line("ada.wav", voice="ADA"), line("alias.wav", voice="alloy"), line("plain.wav")]
    lines.append(line("own.wav", speaker_embedding=[0.3] * 48))
    speak(lines)
    save_voice("ada", 0.2)
    assert remade(tmp_path, lines) == []
    save_voice("Ada", -0.2)
    assert remade(tmp_path, lines) == ["ada.wav"]
    save_voice("default", -0.1)
    assert remade(tmp_path, lines) == ["alias.wav", "plain.wav"]


@pytest.mark.parametrize("name", ["model.safetensors", "speech_tokenizer/model.safetensors"])
def test_changed_weights_have_all_made_again_and_a_copy_has_not(tmp_path, monkeypatch, name):
    weights, lines = tmp_path / "model" / name, [line("a.wav")]
    weights.write_bytes(b"old")
    speak(lines)
    os.rename("model", "moved")
    shutil.copytree("moved", "model", copy_function=shutil.copy)
    (tmp_path / "model/README.md").write_text("Notes.")
    assert remade(tmp_path, lines, "--max-num-seqs", "4") == []
    status = weights.stat()
    weights.write_bytes(b"new")
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert remade(tmp_path, lines) == ["a.wav"]
    assert remade(tmp_path, lines, "--dtype", "bfloat16") == ["a.wav"]
    read, real = [], journal._content
    monkeypatch.setattr(journal, "_content", lambda path: read.append(path.name) or real(path))
    assert remade(tmp_path, lines, "--dtype", "bfloat16") == [] and read == ["a.wav"]


def test_a_journal_without_models_opens_whole(tmp_path):
    """The journal is written here as the first release wrote it, with that release's digests of the lines."""
    out = tmp_path / "out"
    sources = {
        "same.wav": "7a1bc02a2231c576eae3d6b7bdbe36f04e81e8686e430829b9808f34879c8d9a",
        "changed.wav": "81babc1da376c5aa5dc4da9c23a8210fe94473ce593cc9d196db0a228fe5f9ce",
    }
    (out / ".omni-batch/drafts").mkdir(parents=True)
    (out / ".omni-batch/drafts/3").write_text("left by a killed run")
    with (out / ".omni-batch/journal").open("w") as file:
        for name, source in sources.items():
            (out / name).write_text(f"audio of {name}")
            digests = (hashlib.sha256(text.encode()).hexdigest() for text in (name, f"audio of {name}"))
            file.write(f"\n{' '.join(digests)} {source}")
        file.write("\n0123 45")
    lines = [line("same.wav"), line("changed.wav", 3), line("new.wav")]
    assert remade(tmp_path, lines) == ["changed.wav", "new.wav"]
    assert (out / "same.wav").read_text() == "audio of same.wav"
    assert remade(tmp_path, lines) == [] and os.listdir(out / ".omni-batch") == ["journal"]
    save_voice("default", -0.1)
    assert remade(tmp_path, lines) == ["changed.wav", "new.wav", "same.wav"]


@pytest.mark.parametrize(("text", "suffix"), [("* * *", "wav"), ("…", "mp3"), ("---", "opus"), (" ", "flac")])
def test_a_line_with_nothing_to_say_gives_a_short_silence(tmp_path, text, suffix):
    assert speak([line("a.wav"), line(f"b.{suffix}", input=text)]) == "Files written: 2. Already there: 0."
    clip = decode(io.BytesIO((tmp_path / f"out/b.{suffix}").read_bytes()), 30)
    assert clip.seconds == pytest.approx(0.5, abs=0.1) and np.abs(clip.samples).max() < 1e-4
    with pytest.raises(ConfigError, match="Unknown voice"):
        speak([line("c.wav", input=text, voice="nobody")])


def test_numbers_may_be_written_as_tables_export_them(tmp_path):
    speak([line("a.wav", seed=3, speed=2)])
    assert remade(tmp_path, [line("a.wav", seed=3.0, speed="2.0")]) == []
    for lines, cause in [
        ([line("a.wav", seed=3.5)], "line 1: .*seed"),
        ([line("a.wav", speed="NaN")], "line 1: speed"),
        ([[line("a.wav")]], "JSON array"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            speak(lines)


@pytest.mark.parametrize("words", ["speak Hi --ref-audio", "speak --file", "chat --audio"])
def test_an_input_is_not_taken_as_the_output(tmp_path, words):
    (tmp_path / "me.wav").write_text("mine")
    (tmp_path / "link.wav").symlink_to("me.wav")
    with pytest.raises(ConfigError, match="is an input too"):
        CliRunner().invoke(app, [*words.split(), "me.wav", "-o", "link.wav"], catch_exceptions=False)


def stopped(arguments, name, is_time):
    """The status and standard error of a command that gets a signal twice, once `is_time(process)`."""
    with psutil.Popen([*OMNI, *arguments], stderr=subprocess.PIPE, text=True) as process:
        try:
            until(lambda: process.poll() is not None or is_time(process), 300)
            workers = process.children(recursive=True)
            for _ in range(2):
                process.send_signal(signal.Signals[name])
            errors = process.communicate(timeout=60)[1]
        finally:
            if process.poll() is None:
                process.kill()
    until(lambda: all(map(is_gone, workers)), 10)
    return process.returncode, errors


def test_ctrl_c_in_a_rerun_leaves_every_file_old_or_new(tmp_path):
    out, lines = tmp_path / "out", [line(name) for name in ("quick.wav", "slow.wav")]
    speak(lines)
    before = files(out)
    again = command([lines[0], line("slow.wav", 4000), line("more.wav", 4000)], "--speed", "2")
    status, errors = stopped(again, "SIGINT", lambda _: files(out)["quick.wav"] != before["quick.wav"])
    assert (status, errors.splitlines()[-1]) == (
        130,
        "Stopped. Files written: 1. Already there: 0. Still old: 1. Missing: 1. "
        "Run the command again for the rest.",
    )
    after = files(out)
    assert len(read_wav(after.pop("quick.wav")[0])[0]) == FRAME and after == {"slow.wav": before["slow.wav"]}
    assert "Traceback" not in errors and os.listdir(out / ".omni-batch") == ["journal"]


def is_loading(process):
    return bool(process.children())


def is_writing(process):
    """The draft has no name, so psutil does not list it."""
    opened = (os.path.realpath(link) for link in Path(f"/proc/{process.pid}/fd").iterdir())
    with suppress(FileNotFoundError):  # A descriptor was closed meanwhile.
        return is_loading(process) and any("/kept/" in path for path in opened)


@pytest.mark.parametrize(
    ("name", "status", "is_time"),
    [("SIGTERM", 143, is_writing), ("SIGHUP", 129, is_loading), ("SIGKILL", -9, is_writing)],
)
def test_a_signal_leaves_the_old_file_and_nothing_else(tmp_path, name, status, is_time):
    (tmp_path / "kept").mkdir()
    (tmp_path / "kept/a.wav").write_text("old")
    endless = json.dumps({"talker": {"default_sampling_params": {"min_tokens": 4000, "max_tokens": 4000}}})
    arguments = ["speak", "Hi.", "--model", "model", "-o", "kept/a.wav", "--stage-overrides", endless]
    assert stopped([*arguments, *SMALL_FLAGS], name, is_time) == (status, "")
    assert os.listdir("kept") == ["a.wav"] and (tmp_path / "kept/a.wav").read_text() == "old"


INTERRUPTED = """
import asyncio, os, signal, sys, time
from omni_entrypoints.cli import main, signals

def interrupt(*_):
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(0.01)

class Finder:
    find_spec = staticmethod(lambda name, *_: interrupt() if name in ("typer", "omni_core") else None)

class Finalized:
    __del__ = interrupt

async def task():
    try:
        interrupt()
        await asyncio.sleep(60)
    finally:
        interrupt()
        print("cleaned up")

async def tasks():
    await asyncio.gather(task())

with signals.handled():
    {}
    print("went on")
"""


@pytest.mark.parametrize(
    ("statement", "printed"),
    [
        ("sys.meta_path.insert(0, Finder); main()", ""),
        ("Finalized()", ""),
        ("asyncio.run(tasks())", "cleaned up\n"),
        ("with signals.deferred(): interrupt(); print('whole')", "whole\n"),
    ],
)
def test_a_signal_stops_the_command_cleanly_wherever_it_lands(statement, printed):
    script = [sys.executable, "-c", INTERRUPTED.format(statement)]
    result = subprocess.run(script, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout, result.stderr) == (130, printed, "")


def test_nohup_is_honoured():
    script = ["nohup", sys.executable, "-c", INTERRUPTED.format("os.kill(os.getpid(), signal.SIGHUP)")]
    assert subprocess.check_output(script, stdin=subprocess.DEVNULL, text=True, timeout=60) == "went on\n"
