import asyncio
import io
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import IPv4Address
from itertools import pairwise

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_core import InvalidRequestError
from omni_entrypoints.audio.encode import ENCODERS
from omni_entrypoints.inputs.media import sources
from omni_entrypoints.inputs.media.sources import Access, is_public, load_clip
from testing.harness.serving import data_url, read_wav, tones, wav_bytes
from testing.media.encoded import encoded

WAV = wav_bytes(tones(1, 8000), 8000)
SOUND = (tones(1, 24000)[:, 0] / 32768).astype(np.float32)
quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def load(source, access=None):
    return asyncio.run(load_clip(source, "ref_audio", 30, access))


def refusal(source, access=None):
    with pytest.raises(InvalidRequestError, match="ref_audio") as caught:
        load(source, access)
    assert caught.value.param == "ref_audio"
    return str(caught.value)


def written(samples, rate, container, codec):
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream(codec, rate, layout="stereo")
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), format="s16", layout="stereo")
        frame.sample_rate, frame.pts = rate, 0
        output.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


def loudest_pitches(clip):
    spectrum = np.abs(np.fft.rfft(clip.samples[clip.rate // 2 :][: clip.rate]))
    return sorted(np.argsort(spectrum)[-2:])


@pytest.mark.parametrize("rate", [8000, 16000, 44100, 48000])
@pytest.mark.parametrize("channels", [1, 2, 6, 8])
def test_files_and_arrays_give_the_mix_of_their_channels_at_their_own_rate(rate, channels, tmp_path):
    samples = tones(0.5, rate, channels)
    path = tmp_path / "a clip: 100%.WAV"
    path.write_bytes(wav_bytes(samples, rate))
    arrays = [(samples, rate), (samples.T / 32768, np.int64(rate)), [(samples / 32768).tolist(), float(rate)]]
    mean = samples.mean(axis=1) / 32768
    # Beyond stereo, the mean of unrelated channels is raised to the level of one.
    expected, tolerance = (mean, 1e-7) if channels <= 2 else (mean * channels**0.5, 5e-3)
    for source in [path, str(path), path.as_uri(), data_url(path.read_bytes(), "audio/mpeg"), *arrays]:
        clip = load(source)
        assert (clip.rate, clip.samples.dtype) == (rate, np.float32)
        np.testing.assert_allclose(clip.samples, expected, atol=tolerance)


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        ("flac", "flac"),
        ("mp3", "libmp3lame"),
        ("ogg", "libopus"),
        ("webm", "libopus"),
        ("mp4", "aac"),
        ("wav", "pcm_s24le"),
        ("wav", "pcm_u8"),
        ("wav", "pcm_f64le"),
    ],
)
def test_any_container_keeps_both_channels_pitch_and_length(container, codec):
    clip = load(data_url(written(tones(2, 48000, 2), 48000, container, codec)))
    assert loudest_pitches(clip) == [220, 440]
    assert clip.seconds == pytest.approx(2, abs=0.06)


def test_base64_may_be_wrapped_in_lines():
    url = data_url(WAV)
    assert load(url[:100] + "\r\n" + url[100:]).seconds == 1


def test_thirty_seconds_pass_and_one_sample_more_does_not():
    assert load(wav_bytes(tones(30, 8000), 8000)).seconds == 30
    longer = tones(30 + 1 / 8000, 8000)
    assert "30 s" in refusal(wav_bytes(longer, 8000))
    assert "30 s" in refusal((longer, 8000))


def test_a_long_clip_is_refused_by_its_header():
    assert "it lasts 600 s, longer than the limit of 30 s" in refusal(wav_bytes(tones(600, 8000), 8000))


def test_a_long_clip_whose_header_lies_is_not_read_to_its_end():
    flac = written(tones(600, 8000, 2), 8000, "flac", "flac")
    file = io.BytesIO(flac[:22] + (8000).to_bytes(4) + flac[26:])
    with av.open(file) as container:
        assert container.duration == av.time_base
    file.seek(0)
    with pytest.raises(ValueError, match="it is longer than the limit of 30 s"):
        sources.decode(file, 30)
    assert file.tell() < len(flac) / 5


def test_a_guessed_length_refuses_nothing():
    loud = np.random.default_rng(0).integers(-9000, 9000, (10 * 16000, 2), np.int16)
    aac = written(np.concatenate([np.zeros((15 * 16000, 2), np.int16), loud]), 16000, "adts", "aac")
    with av.open(io.BytesIO(aac)) as container:
        assert container.duration > 60 * av.time_base
    assert load(aac).seconds == pytest.approx(25, abs=0.2)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (data_url(b"not sound at all" * 100), "not readable audio"),
        (data_url(b""), "it is empty"),
        (data_url(WAV[:44]), "no samples"),
        ("data:audio/wav;base64,@@@", "base64"),
        ("data:audio/wav,plain", "base64"),
        ("no-such-file.wav", "No such file"),
        ("file://elsewhere/clip.wav", "file:///"),
        (np.zeros(8000), "(array, sample_rate)"),
        ((np.zeros(0), 8000), "no samples"),
        ((np.full(8000, np.nan), 8000), "NaN"),
        ((np.zeros((2, 2, 8000)), 8000), "shape"),
        ((np.zeros((100, 8000)), 8000), "100 channels"),
        ((np.zeros(8000), 0), "sample rate"),
        ((np.zeros(8000), "8000"), "sample rate"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_unusable_sound_is_refused_with_its_cause(source, cause):
    assert cause in refusal(source)


@quick
@given(st.integers(0, 60), st.binary(max_size=8), st.integers(0, len(WAV)))
def test_a_damaged_file_gives_a_clip_or_a_refusal(position, junk, length):
    with suppress(InvalidRequestError):
        clip = load((WAV[:position] + junk + WAV[position + len(junk) :])[:length])
        assert 0 < clip.seconds <= 30 and np.isfinite(clip.samples).all()


def test_a_playlist_cannot_pull_in_another_file(tmp_path, monkeypatch):
    (tmp_path / "private.wav").write_bytes(WAV)
    monkeypatch.chdir(tmp_path)
    assert "not readable" in refusal(data_url(b"ffconcat version 1.0\nfile private.wav\n"), Access())


def test_a_remote_caller_reads_only_under_the_allowed_folder(tmp_path):
    allowed = tmp_path.resolve() / "media"
    allowed.mkdir()
    inside, outside = allowed / "in.wav", tmp_path / "media-out.wav"
    inside.write_bytes(WAV)
    outside.write_bytes(WAV)
    (allowed / "link.wav").symlink_to(outside)
    assert load(inside.as_uri(), Access(allowed)).seconds == 1
    assert "--allowed-local-media-path" in refusal(inside.as_uri(), Access())
    assert "URL" in refusal(str(inside), Access(allowed))
    for url in (outside.as_uri(), f"{allowed.as_uri()}/../media-out.wav", f"{allowed.as_uri()}/link.wav"):
        assert "--allowed-local-media-path" in refusal(url, Access(allowed))


@pytest.fixture
def node():
    paths, done = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            self.send_response({"/moved": 302, "/missing": 404}.get(self.path, 200))
            self.send_header("location", f"http://localhost:{self.server.server_port}/clip")
            self.end_headers()
            with suppress(OSError):
                if self.path == "/slow":
                    done.wait(30)
                self.wfile.write(bytes(sources.MAX_BYTES + 1) if self.path == "/huge" else WAV)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", paths
        done.set()
        server.shutdown()


def test_downloads_have_limits(node, monkeypatch):
    url, _ = node
    assert load(f"{url}/moved", Access(private=True)).seconds == 1
    assert "404" in refusal(f"{url}/missing")
    assert "24 MiB" in refusal(f"{url}/huge")
    monkeypatch.setattr(sources, "DOWNLOAD_SECONDS", 0.1)
    assert "took over" in refusal(f"{url}/slow")


def test_allowed_domains_hold_for_redirects_too(node):
    url, paths = node
    assert "--allowed-media-domains" in refusal(f"{url}/clip", Access(domains=("localhost",)))
    assert "--allowed-media-domains" in refusal(f"{url}/moved", Access(domains=("127.0.0.1",)))
    assert paths == ["/moved"]
    assert load(f"{url}/clip", Access(domains=("127.0.0.1",))).seconds == 1


def test_a_remote_caller_cannot_reach_loopback_however_it_is_spelt(node):
    url, paths = node
    for host in ("127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "0x7f000001", "someone@127.0.0.1"):
        assert "--allow-private-media" in refusal(url.replace("127.0.0.1", host), Access())
    for host in ("2130706433", "127.1", "0177.0.0.1"):
        refusal(url.replace("127.0.0.1", host), Access())
    assert not paths
    assert load(url).seconds == load(url, Access(private=True)).seconds == 1


def test_the_address_is_checked_again_for_a_redirect(node, monkeypatch):
    """The site passes for public once, as would a name whose second lookup gives a private address."""
    url, paths = node
    answers = iter([True])
    monkeypatch.setattr(sources, "is_public", lambda address: next(answers, False))
    assert "not public" in refusal(f"{url}/moved", Access())
    assert paths == ["/moved"]


def test_which_addresses_are_public():
    """A pure function: nothing is sent to any of these."""
    inside = "0.0.0.0 10.0.0.1 100.64.0.1 127.9.9.9 169.254.0.1 172.16.0.1 192.0.0.9 192.168.0.1 198.18.0.1"
    inside += " 203.0.113.1 224.0.0.1 240.0.0.1 255.255.255.255"

    def wrapped(address):
        digits = IPv4Address(address).packed.hex(":", 2)
        return [address, f"::ffff:{address}", f"64:ff9b::{address}", f"2002:{digits}::1"]

    six = ":: ::1 ::127.0.0.1 fe80::1%lo fec0::1 fd00::1 ff0e::1 2001::1 2001:db8::1 64:ff9b:1::1"
    odd = ["", "localhost", "2130706433", "127.1", "0177.0.0.1", "0x7f.0.0.1", "010.8.8.8"]
    private = [*(form for address in inside.split() for form in wrapped(address)), *six.split(), *odd]
    assert not list(filter(is_public, private))
    assert all(map(is_public, [*wrapped("172.32.0.1"), *wrapped("11.0.0.1"), "2600::1"]))


@quick
@given(st.sampled_from(list(ENCODERS)), st.lists(st.integers(0, len(SOUND)), max_size=6))
def test_chunks_of_any_size_join_into_the_whole_file(name, cuts):
    encoder = ENCODERS[name](24000)
    borders = [0, *sorted(cuts), len(SOUND)]
    joined = b"".join(encoder.encode(SOUND[a:b]) for a, b in pairwise(borders)) + encoder.finish()
    whole = encoded(name, SOUND)
    header = {"wav": 44, "flac": 26}.get(name, 0)
    assert joined[header:] == whole[header:]


def test_wav_clips_what_is_too_loud():
    samples, rate = read_wav(encoded("wav", np.array([-3, -1, 0, 0.25, 1, 3], np.float32)))
    assert (samples.tolist(), rate) == ([-32767, -32767, 0, 8192, 32767, 32767], 24000)


def test_mp3_holds_the_sound():
    clip = load(encoded("mp3", SOUND))
    delay = 1105  # LAME's and the decoder's, in samples
    assert clip.rate == 24000
    assert np.corrcoef(clip.samples[delay:][: len(SOUND)], SOUND)[0, 1] > 0.99
