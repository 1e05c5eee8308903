"""The folder of saved voices, its format, and `omni voices`. No model runs here."""

import errno
import hashlib
import io
import json
import signal
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import av
import msgspec
import numpy as np
import pytest
from filelock import FileLock
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from omni_core import ConfigError, InvalidRequestError, OmniError, UnavailableError
from omni_entrypoints.cli.voices import app
from omni_entrypoints.voices import store as stores
from omni_entrypoints.voices.record import describe
from omni_entrypoints.voices.store import Encoding, Store
from testing.harness.serving import tones, wav_bytes
from testing.media.clips import KINDS, recording
from testing.media.utterances import hiss, pcm, utterance

WAV, OTHER = (wav_bytes(tones(1, 8000, channels), 8000) for channels in (1, 2))
ENCODING = Encoding(np.ones(4, np.float32), np.ones((2, 16), int))
MEDIA_TYPES = {"mp3": "mpeg", "m4a": "mp4", "live webm": "webm", "live mp4": "mp4"}

# Users have such files. These three must never change, and every release must open them.
V1_NAME = "gr-sse-2-5c10f395f39eea62c4d62faed808e39d.voice"
V1_SAMPLE = (
    b"RIFF\x64\x1f\0\0WAVEfmt \x10\0\0\0\1\0\1\0\x40\x1f\0\0\x40\x1f\0\0\1\0\x08\0data\x40\x1f\0\0"
    + bytes(range(200)) * 40
)
V1_RECORD = {
    "version": 1,
    "name": "Grüße 2",
    "consent": "form 17",
    "created_at": 1798214400,
    "file_size": 8044,
    "mime_type": "audio/wav",
    "embedding_source": "audio",
    "embedding_dim": None,
    "ref_text": "Guten Tag.",
    "speaker_description": "warm",
    "sha256": hashlib.sha256(V1_SAMPLE).hexdigest(),
}


def write_v1(folder, **changes):
    with zipfile.ZipFile(folder / V1_NAME, "w") as archive:
        archive.writestr("voice.json", json.dumps(V1_RECORD | changes, ensure_ascii=False))
        archive.writestr("sample", V1_SAMPLE)
    return folder / V1_NAME


def save(store, name, sample=WAV, **texts):
    record, _ = describe(sample, "audio", name, "yes", **texts)
    store.save(record, sample)
    return record


def names(store):
    records, faults = store.records()
    assert not faults
    return [record.name for record in records]


def files(folder):
    return sorted(path.suffix for path in folder.rglob("*") if path.is_file() and path.name != ".lock")


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "data" / "voices")


def test_a_version_1_file_opens_whole(tmp_path):
    write_v1(tmp_path)
    record, sample = Store(tmp_path).read("GRU\u0308SSE 2")
    assert V1_RECORD.items() <= msgspec.structs.asdict(record).items() and sample == V1_SAMPLE
    assert Store(tmp_path).records() == ([record], [])
    assert describe(sample, "audio", "a", "b")[1].seconds == 1


def test_a_newer_or_renamed_file_says_so_and_harms_no_other(tmp_path):
    store = Store(tmp_path)
    save(store, "other")
    write_v1(tmp_path, version=2, consent={"shape": "new"})
    with pytest.raises(InvalidRequestError, match=r"format version 2.*Upgrade") as caught:
        store.read("Grüße 2")
    assert store.records() == ([store.read("other")[0]], [str(caught.value)])
    write_v1(tmp_path).rename(tmp_path / "copy.voice")
    assert f"Name it {V1_NAME}" in store.records()[1][0]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.integers(-600, 600), st.binary(max_size=4), st.integers(0, 20000))
def test_a_damaged_file_is_refused_or_reads_as_it_was(tmp_path_factory, position, junk, length):
    store = Store(tmp_path_factory.getbasetemp())
    path = write_v1(store.folder)
    whole, data = store.read("Grüße 2"), bytearray(path.read_bytes())
    data[position % len(data) : position % len(data) + len(junk)] = junk
    path.write_bytes(data[:length])
    try:
        assert store.read("Grüße 2") == whole
    except InvalidRequestError as error:
        assert "is damaged" in str(error) and V1_NAME in str(error)
    assert sum(map(len, store.records())) == 1
    assert store.delete("Grüße 2")


def test_the_folder_is_chosen_in_order_and_made_only_by_a_save(tmp_path, monkeypatch):
    monkeypatch.setenv("SPEAKER_SAMPLES_DIR", str(tmp_path / "named"))
    assert (Store(tmp_path / "given").folder.name, Store().folder.name) == ("given", "named")
    monkeypatch.delenv("SPEAKER_SAMPLES_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    store = Store()
    assert store.folder == tmp_path / "data" / "omni" / "voices"
    assert (names(store), store.stamp("a"), store.read("a"), store.delete("a")) == ([], None, None, False)
    assert not list(tmp_path.iterdir())
    save(store, "a")
    assert names(Store()) == ["a"]


def test_very_quiet_speech_is_no_silence(store):
    save(
        store, "quiet", wav_bytes(pcm(utterance("This is how I sound, far from the microphone.") / 50), 16000)
    )
    assert names(store) == ["quiet"]


def test_any_name_stays_text_and_in_the_folder(store, tmp_path):
    given = [
        "../../x",
        "/etc/x",
        "...",
        "<script>alert(1)</script>",
        "声",
        "音",
        "a b",
        "a-b",
        "*",
        "😀" * 256,
    ]
    for name in given:
        save(store, name)
    assert names(store) == sorted(given)
    assert {path.parent for path in tmp_path.rglob("*") if path.is_file()} == {store.folder}
    assert store.stamp("x" * 10**6) is store.stamp("\0\ud800") is None
    assert all(store.delete(name) for name in given) and not files(tmp_path)


@pytest.mark.parametrize(
    ("changes", "param", "says"),
    [
        ({"name": " "}, "name", "blank"),
        ({"name": ".."}, "name", "no URL"),
        ({"name": " . "}, "name", "no URL"),
        ({"sample": wav_bytes(pcm(hiss(2, 0)), 16000)}, "audio_sample", "silent"),
        ({"sample": wav_bytes(pcm(hiss(2) + 0.2), 16000)}, "audio_sample", "silent"),
        ({"name": "a" * 257}, "name", "limit is 256"),
        ({"name": "a\nb"}, "name", "one line"),
        ({"name": "\udc80"}, "name", "Unicode"),
        ({"consent": ""}, "consent", "missing"),
        ({"ref_text": "a" * 4097}, "ref_text", "limit is 4096"),
        ({"sample": b""}, "audio_sample", "empty"),
        ({"sample": b"no sound" * 99}, "audio_sample", "not readable"),
        ({"sample": WAV[:-2]}, "audio_sample", "1 to 30 s"),
        ({"sample": WAV + bytes(10 << 20)}, "audio_sample", "10 MiB"),
        *(
            ({"source": "direct", "sample": text}, "speaker_embedding", "finite numbers")
            for text in (b"[]", b"[NaN]", b"[1e999]", b'["1"]', b"[" * 99999, b"\xff")
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_voice_is_refused(changes, param, says):
    with pytest.raises(InvalidRequestError, match=says) as caught:
        describe(**{"sample": WAV, "source": "audio", "name": "a", "consent": "yes"} | changes)
    assert caught.value.param == param


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_recording_keeps_its_pitch_and_length(kind):
    for rate, channels in [(8000, 1), (8000, 2), (22050, 1), (44100, 2), (96000, 1), (96000, 2)]:
        record, clip = describe(recording(kind, 1.5, rate, channels), "audio", "a", "b")
        assert record.mime_type == f"audio/{MEDIA_TYPES.get(kind, kind)}"
        assert clip.seconds == pytest.approx(1.5, abs=2048 / rate)
        spectrum = np.abs(np.fft.rfft(clip.samples[clip.rate // 4 :][: clip.rate]))
        assert sorted(np.argsort(spectrum)[-channels:]) == [220, 440][:channels]


@pytest.mark.parametrize("kind", KINDS)
def test_a_codecs_padding_does_not_move_the_limits(kind):
    for seconds in (1, 30):
        _, clip = describe(recording(kind, seconds, 8000), "audio", "a", "b")
        assert seconds <= clip.seconds <= 30
    with pytest.raises(InvalidRequestError, match="limit of 30 s"):
        describe(recording(kind, 30.6, 8000), "audio", "a", "b")


def test_the_live_webm_states_no_length():
    with av.open(io.BytesIO(recording("live webm", 2, 48000))) as container:
        assert container.duration is None


def test_an_overwrite_and_a_deletion_leave_nothing_of_the_old_voice(store):
    first = save(store, "Anna")
    store.keep(first, "f1", ENCODING)
    stamp = store.stamp("anna")
    save(store, "anna ", ref_text="Same clip.")
    assert store.stamp("anna") != stamp and store.encoding(first, "f1") and not store.encoding(first, "f2")
    second = save(store, "ANNA", OTHER)
    store.keep(first, "f2", ENCODING)
    assert names(store) == ["ANNA"] and store.read("anna") == (second, OTHER)
    assert files(store.folder) == [".voice"]
    store.keep(second, "f1", ENCODING)
    assert store.delete("Anna") and not store.delete("Anna")
    store.keep(second, "f1", ENCODING)
    assert not files(store.folder)


def test_writers_on_one_folder_keep_the_cap_and_readers_see_whole_files(tmp_path, monkeypatch):
    monkeypatch.setenv("SPEAKER_MAX_UPLOADED", "4")
    save(Store(tmp_path), "shared")

    def work(number):
        store = Store(tmp_path)
        with suppress(InvalidRequestError):
            save(store, f"own {number}")
        save(store, "shared", (WAV, OTHER)[number % 2])
        record, sample = store.read("shared")
        assert record.sha256 == hashlib.sha256(sample).hexdigest() and len(names(store)) <= 4

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(18)))
    assert len(names(Store(tmp_path))) == 4
    with pytest.raises(InvalidRequestError, match=r"limit of 4 .*SPEAKER_MAX_UPLOADED"):
        save(Store(tmp_path), "fifth")
    monkeypatch.setenv("SPEAKER_MAX_UPLOADED", "many")
    with pytest.raises(ConfigError, match="SPEAKER_MAX_UPLOADED"):
        Store(tmp_path)


def test_a_full_disk_keeps_the_old_voice(store, monkeypatch):
    old = save(store, "anna")

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(stores.os, "fsync", full)
    with pytest.raises(OmniError, match="No space left"):
        save(store, "anna", OTHER)
    assert store.read("anna") == (old, WAV) and files(store.folder) == [".voice"]


def test_a_stuck_writer_and_a_bad_folder_give_errors(tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "LOCK_SECONDS", 0.1)
    with FileLock(tmp_path / ".lock"), pytest.raises(UnavailableError, match="Another process"):
        save(Store(tmp_path), "a")
    (tmp_path / "file").touch()
    with pytest.raises(OmniError, match="Cannot use the voice folder"):
        save(Store(tmp_path / "file"), "a")


KILLED = """
import os, signal, sys
from omni_entrypoints.cli.voices import app

def die_with_half_written(descriptor, sync=os.fsync):
    if os.path.isdir(descriptor):
        return sync(descriptor)
    os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
    os.kill(os.getpid(), signal.SIGKILL)

os.fsync = die_with_half_written
app(["add", "anna", "-", "--consent", "yes", "--custom-voice-dir", sys.argv[1]])
"""


def test_kill_9_in_mid_write_keeps_the_old_voice_and_blocks_nobody(store):
    old = save(store, "anna")
    writer = subprocess.run([sys.executable, "-c", KILLED, store.folder], input=OTHER, timeout=120)
    assert writer.returncode == -signal.SIGKILL and files(store.folder) == [".partial", ".voice"]
    assert store.read("anna") == (old, WAV) and names(store) == ["anna"]
    save(store, "anna", OTHER)
    assert store.read("anna")[1] == OTHER and files(store.folder) == [".voice"]


def test_the_command_adds_lists_and_deletes(tmp_path, monkeypatch):
    monkeypatch.setenv("SPEAKER_SAMPLES_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "me.wav").write_bytes(WAV)
    (tmp_path / "me.json").write_bytes(b"\xef\xbb\xbf[0.5,\r\n1]\r\n")

    def omni(*arguments):
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    omni("add", "[b]Me", "me.wav", "--consent", "yes", "--ref-text", "Hi.", "--speaker-description", "a\nb")
    omni("add", "vector", "--speaker-embedding", "me.json", "--consent", "yes")
    rows = [line.split("\t") for line in omni("list").splitlines()]
    assert [(row[0], *row[2:]) for row in rows] == [
        ("[b]Me", "clip and text", '"a\\nb"'),
        ("vector", "embedding", ""),
    ]
    assert not omni("list", "--custom-voice-dir", "elsewhere")
    omni("delete", "[B]ME")
    assert names(Store()) == ["vector"]
    write_v1(tmp_path, version=9)
    for arguments, says in [
        (["delete", "me"], "No voice 'me'"),
        (["add", "x", "--consent", "yes"], "Give a clip"),
        (["list"], "version 9"),
    ]:
        with pytest.raises(InvalidRequestError, match=says):
            omni(*arguments)
