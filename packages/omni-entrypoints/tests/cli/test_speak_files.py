"""`omni speak --file` and `--batch`."""

import io
import json
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from omni_core import ConfigError, OmniError
from omni_entrypoints.cli.commands import app
from omni_entrypoints.cli.speak import journal
from omni_entrypoints.cli.speak.texts import read_text
from omni_entrypoints.inputs.media.audio import decode
from testing.checkpoints import tiny_tts
from testing.harness.serving import FRAME, OMNI, SMALL_FLAGS, frames, read_wav, tones, until, wav_bytes
from testing.media.words import transcribe, word_error_rate


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        sys.modules["omni_entrypoints.cli.speak.command"], "log_to_stderr", lambda level: None
    )


def speak(*arguments):
    return CliRunner().invoke(app, ["speak", *map(str, arguments)], catch_exceptions=False)


def write(path, lines):
    path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))


def line(output, count=2, **fields):
    return frames(count, output=output, response_format=None, **fields)


def test_a_bom_and_crlf_change_no_text_and_empty_lines_end_a_paragraph(tmp_path):
    for content, text in [
        ("One\n你好。\n", "One\n你好。"),
        ("One\r\ufeff你好。\r\r", "One\n你好。"),
        ("\ufeff\r\nOne \r\n\r\n \r\n你好。", "One\n\n你好。"),
    ]:
        (tmp_path / "text").write_bytes(content.encode())
        assert read_text(tmp_path / "text") == text


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        ("Café".encode("cp1252"), "--file text", "UTF-8"),
        ("Hi".encode("utf-16-le"), "--file text", "UTF-8"),
        (b"\xef\xbb\xbf\r\n", "--file text", "empty"),
        (b"\n", "--batch text", "empty"),
        (b"a\n" * 100_001, "--file text", "200,000"),
        (b"Hi", "--file none", "No such file"),
        (b"Hi", "Hi --file text", "one way"),
        (b"Hi", "--file text --speed nan", "0.25 to 4"),
        (b"Hi", "--file text --sample-rate 1", "8000, 11025"),
    ],
    ids=range(9),
)
def test_a_bad_file_or_flag_is_refused_before_a_model_loads(tmp_path, content, flags, cause):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(OmniError, match=cause):
        speak(*flags.split(), "--model", ".", "-o", "out.wav")


def test_every_bad_line_is_named_before_anything_is_written(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/link").symlink_to(tmp_path)
    bad = [
        (line("../a.wav"), "inside"),
        (line(str(tmp_path / "a.wav")), "inside"),
        (line("link/a.wav"), "inside"),
        (line(".omni-batch/a.wav"), "inside"),
        (line("a\0.wav"), "printable"),
        (line("./GOOD.wav"), "line 1"),
        (line("a.txt"), ".flac"),
        (line("a.wav") | {"response_format": "mp3"}, "contradicts"),
        (line("a.wav", vioce="x"), "vioce"),
        (line("a.wav", ref_audio="none.wav"), "No such file"),
        ({"input": "Hi"}, "output"),
    ]
    write(tmp_path / "lines", [line("good.wav"), *(one for one, _ in bad)])
    with pytest.raises(ConfigError) as error:
        speak("--batch", "lines", "--model", ".", "-o", "out")
    for number, (message, (_, cause)) in enumerate(
        zip(str(error.value).split("\n")[1:], bad, strict=True), 2
    ):
        assert message.startswith(f"lines, line {number}: ") and cause in message
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["link"]


def test_a_killed_batch_resumes_and_redoes_what_has_changed(tmp_path):
    def stamps():
        return {str(path.relative_to(out)): path.stat().st_mtime_ns for path in out.rglob("*.[wf]*")}

    out, path, clip = tmp_path / "out", tmp_path / "job/lines", tmp_path / "job/me.wav"
    path.parent.mkdir()
    clip.write_bytes(wav_bytes(tones(1.1, 8000), 8000))
    voice = {"speaker_embedding": [0.1] * 48}
    lines = [line(name, **voice) for name in ("same.wav", "changed.wav", "damaged.wav")]
    lines.append(line("sub/cloned.flac", ref_audio="me.wav", ref_text="La.", speed=1))
    write(path, [line("slow.wav", 4000, **voice), *lines])
    model = tiny_tts.write(tmp_path / "base", "base")
    flags = ["--batch", path, "--model", model, "-o", out, "--speed", "2", *SMALL_FLAGS]
    with subprocess.Popen([*OMNI, "speak", *flags], stderr=subprocess.DEVNULL) as process:
        try:
            until(lambda: process.poll() is not None or len(stamps()) == 4, 300)
            with pytest.raises(ConfigError, match="Another batch"):
                speak(*flags)
        finally:
            process.send_signal(signal.SIGKILL)
    before = stamps()
    assert before.keys() == {one["output"] for one in lines}
    assert len(read_wav((out / "same.wav").read_bytes())[0]) == FRAME
    assert len(decode(io.BytesIO((out / "sub/cloned.flac").read_bytes()), 30).samples) == 2 * FRAME

    # With nothing to do, no model is loaded.
    path.write_bytes("\r\n\r\n".join(json.dumps(one, sort_keys=True) for one in lines).encode("utf-8-sig"))
    assert "Already there: 4" in speak(*flags).output

    lines[1] = line("changed.wav", 4, **voice)
    (out / "damaged.wav").write_bytes(b"RIFF")
    clip.write_bytes(wav_bytes(tones(1.2, 8000), 8000))
    write(path, [line("slow.wav", **voice), *lines])
    assert "Files written: 4" in speak(*flags, "--overwrite").output
    assert [name for name, stamp in stamps().items() if before.get(name) == stamp] == ["same.wav"]
    assert len(read_wav((out / "changed.wav").read_bytes())[0]) == 2 * FRAME
    assert [one.name for one in (out / journal.FOLDER).iterdir()] == ["journal"]


def test_the_journal_survives_a_torn_entry_and_knows_its_own_files(tmp_path):
    source = journal.Source("1" * 64, "2" * 64)
    for name in ("a.wav", "b.wav"):
        with journal.opened(tmp_path) as written, written.drafts() as drafts:
            (drafts / "1").write_text(name)
            written.finish(drafts / "1", name, source)
        with (tmp_path / journal.FOLDER / "journal").open("a") as file:
            file.write("\n0123 45")
    (tmp_path / "a.wav").write_text("mine")
    with journal.opened(tmp_path) as written:
        assert not written.wrote("a.wav") and written.is_current("b.wav", source)
        assert not written.is_current("b.wav", source._replace(model="3" * 64))


def test_the_cascade_reads_a_file_in_pieces_and_faster(tmp_path, monkeypatch):
    monkeypatch.setattr("omni_entrypoints.engine.segments.SHORT_BYTES", 30)
    monkeypatch.setattr("omni_entrypoints.engine.segments.SEGMENT_BYTES", 30)
    text = "The sky is blue today.\r\n\r\nWe will walk to the river.\r\nThen we will go home."
    (tmp_path / "text").write_bytes(text.encode("utf-8-sig"))
    speak("--file", "text", "-o", "out.opus", "--speed", 1.25)
    with (tmp_path / "out.opus").open("rb") as file:
        clip = decode(file, 30)
    assert word_error_rate(text, transcribe(clip.samples, clip.rate)) < 0.15
