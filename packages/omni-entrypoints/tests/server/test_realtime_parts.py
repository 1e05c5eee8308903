"""The realtime route's formats, input buffer and history, without an engine."""

import random
import subprocess
import sys
import tracemalloc

import av
import numpy as np
import pytest
import soxr

from omni_core import InvalidRequestError
from omni_core.request import Clip
from omni_entrypoints.server.realtime import history, microphone
from omni_entrypoints.server.realtime.formats import LAWS, PCM, PromptResampler, Reader, Writer
from omni_entrypoints.server.realtime.history import AudioPart, Clause, History, ImagePart, Item
from omni_entrypoints.server.realtime.microphone import FRAME, RATE, Detection, Microphone


@pytest.mark.parametrize(("kind", "codec"), [("audio/pcmu", "pcm_mulaw"), ("audio/pcma", "pcm_alaw")])
def test_g711_is_ffmpegs(kind, codec):
    decoder = av.CodecContext.create(codec, "r")
    decoder.sample_rate, decoder.layout = 8000, "mono"
    [frame] = decoder.decode(av.Packet(bytes(range(256))))
    levels = frame.to_ndarray()[0] / 32768
    assert np.array_equal(LAWS[kind].decode(bytes(range(256))), levels)
    samples = np.random.default_rng(0).uniform(-1.2, 1.2, 2000) ** 3
    written = levels[list(Writer(kind, 8000, 8000).write(samples))]
    assert np.array_equal(abs(written - samples), abs(levels - samples[:, None]).min(1))


@pytest.mark.parametrize(("kind", "rate", "count"), [(PCM, 24000, 8000), ("audio/pcmu", 8000, 48000)])
def test_input_may_be_cut_at_any_byte(kind, rate, count):
    chance, reader = random.Random(0), Reader(kind, rate, RATE)
    data = chance.randbytes(24000)
    whole = reader.read(data, last=True)
    cuts = sorted(chance.sample(range(len(data)), 40))
    pieces = [reader.read(data[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    assert len(whole) == count
    np.testing.assert_allclose(np.concatenate([*pieces, reader.read(b"", last=True)]), whole, atol=1e-5)


@pytest.mark.parametrize(("kind", "rate", "width"), [(PCM, 24000, 2), ("audio/pcmu", 8000, 1)])
def test_input_is_held_back_little(kind, rate, width):
    reader = Reader(kind, rate, RATE)
    counts = np.cumsum([len(reader.read(bytes(width * rate // 50))) for _ in range(20)])
    assert (np.arange(1, 21) * RATE // 50 - counts).max() <= 0.012 * RATE


@pytest.mark.parametrize(("given", "wanted"), [(24000, 8000), (22050, 8000), (22050, 24000), (16000, 24000)])
def test_output_is_resampled_as_a_whole_would_be_and_held_back_little(given, wanted):
    rng, resampler = np.random.default_rng(0), PromptResampler(given, wanted)
    samples = rng.uniform(-1, 1, given + 7).astype(np.float32)
    cuts = [round(0.057 * given), *sorted(rng.integers(given // 10, given, 30))]
    pieces = [resampler.resample(piece, last=False) for piece in np.split(samples, cuts)]
    result = np.concatenate([*pieces, resampler.resample(samples[:0], last=True)])
    start = 4 * (given == 22050)  # At an uneven ratio, soxr's own first samples lack part of the filter.
    np.testing.assert_allclose(result[start:], soxr.resample(samples, given, wanted)[start:], atol=2e-5)
    assert len(pieces[0]) >= (0.044 if given == 24000 else 0.02) * wanted


def listening(**rules):
    """Its samples are their own probabilities of speech."""
    made = Microphone(lambda frame: frame[0])
    made.detection = Detection(**rules)
    return made


def frames(*runs):
    return np.concatenate([np.full(count * FRAME, chance, np.float32) for chance, count in runs])


def test_a_turn_has_its_padding_and_the_start_of_its_silence():
    rules = {"prefix_padding_ms": 96, "silence_duration_ms": 320}
    # A click, speech with a short pause and a soft stretch, and the end.
    stream = frames((0, 5), (1, 1), (0, 14), (0.6, 4), (0, 9), (0.4, 20), (0, 30))
    start, end = listening(**rules).add(stream)
    assert (start.ms, start.clip, end.ms, end.waited_ms) == (17 * 32, None, 54 * 32, 9 * 32)
    assert np.array_equal(end.clip.samples, stream[17 * FRAME : 54 * FRAME])
    assert listening(threshold=0.7, **rules).add(stream) == []


@pytest.mark.parametrize(
    ("silence", "kept"),
    [([(0, 20)], 1), ([(0.1, 20)], 3), ([(0, 5), (0.3, 1), (0, 14)], 10)],
    ids=["quiet", "hiss", "a soft word"],
)
def test_a_turn_keeps_as_much_of_its_silence_as_may_hold_a_sound(silence, kept):
    _, end = listening(silence_duration_ms=320).add(frames((1, 10), *silence))
    assert end.clip.seconds == pytest.approx((10 + kept) * 0.032)


@pytest.mark.parametrize("seed", range(20))
def test_turns_do_not_depend_on_how_the_sound_is_cut(seed):
    chance = random.Random(seed)
    rules = {"prefix_padding_ms": chance.randrange(600), "silence_duration_ms": chance.randrange(400)}
    stream = frames(*((number % 2 + chance.random() / 10, chance.randint(1, 25)) for number in range(41)))
    cuts, heard = sorted(chance.sample(range(len(stream)), 60)), listening(**rules)
    edges = [edge for piece in np.split(stream, cuts) for edge in heard.add(piece)]
    times = [edge.ms for edge in edges]
    assert len(edges) > 4 and times == sorted(times) == [edge.ms for edge in listening(**rules).add(stream)]
    for start, end in zip(edges[::2], edges[1::2], strict=False):
        assert np.array_equal(end.clip.samples, stream[16 * start.ms : 16 * end.ms])


def judged(heard, pieces, is_finished):
    """The boundaries, and where the turn model was asked."""
    edges, asked = [], []
    for piece in pieces:
        edges += heard.add(piece)
        while heard.needs_verdict:
            asked.append(heard.question_ms)
            edges += heard.decide(is_finished(heard.question_ms))
    return edges, asked


@pytest.mark.parametrize(
    ("yes_at", "asked_at", "over_at"), [(13, [13], 14), (17, [13, 17], 17), (None, [13, 17], 50)]
)
def test_the_turn_model_is_asked_twice_and_then_the_silence_decides(yes_at, asked_at, over_at):
    heard = listening(silence_duration_ms=128, unfinished_ms=40 * 32)
    (_, end), asked = judged(heard, [frames((1, 10), (0, 60))], lambda ms: ms / 32 == yes_at)
    assert [ms / 32 for ms in asked] == asked_at
    assert (end.ms, end.ms + end.waited_ms) == (11 * 32, over_at * 32)


@pytest.mark.parametrize("seed", range(20))
def test_turns_by_meaning_do_not_depend_on_the_cuts_and_a_pause_foretells_their_audio(seed):
    chance = random.Random(seed)
    rules = {"silence_duration_ms": chance.randrange(400), "unfinished_ms": chance.randrange(400, 700)}
    stream = frames(*((number % 2, chance.randint(1, 25)) for number in range(61)))

    def is_finished(ms):
        return random.Random(ms).random() < 0.4

    whole, asked = judged(listening(**rules), [stream], is_finished)
    heard, edges, foretold = listening(**rules), [], {}
    for piece in np.split(stream, sorted(chance.sample(range(len(stream)), 600))):
        edges += judged(heard, [piece], is_finished)[0]
        if heard.pause_ms:
            foretold[heard.pause_ms] = heard.peek(heard.pause_ms).samples
    assert [(edge.ms, edge.waited_ms) for edge in edges] == [(edge.ms, edge.waited_ms) for edge in whole]
    ends = [edge for edge in edges if edge.clip and edge.ms in foretold]
    assert asked and ends and all(np.array_equal(end.clip.samples, foretold[end.ms]) for end in ends)


def test_the_buffer_is_bounded():
    heard = listening()
    assert heard.add(frames((0, 2000))) == [] and heard.seconds == microphone.QUIET_SECONDS
    _, end, _ = heard.add(frames((1, 8000)))
    assert 239.9 < end.clip.seconds <= microphone.MAX_SECONDS
    heard.detection = None
    with pytest.raises(InvalidRequestError, match="takes 240 s"):
        heard.require_room(230)


def test_an_append_does_not_copy_the_buffer():
    heard, piece = listening(), frames((1, 1))
    heard.add(frames((1, 3000)))
    tracemalloc.start()
    copies = 0
    for _ in range(200):
        tracemalloc.reset_peak()
        before, _ = tracemalloc.get_traced_memory()
        heard.add(piece)
        copies += tracemalloc.get_traced_memory()[1] - before > 100_000
    tracemalloc.stop()
    assert copies <= 1


def test_the_detector_leaves_its_package_unimported():
    code = (
        "import sys, numpy; from omni_entrypoints.server.realtime.microphone import Silero;"
        "assert Silero()(numpy.zeros(512, 'f')) < 0.1 and 'silero_vad' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=300)


@pytest.mark.parametrize(
    ("text", "share", "kept"),
    [
        ("One two six ten.", 0.5, "One two"),
        ("One two six ten. ", 1, "One two six ten."),
        ("One two six ten.", 0, ""),
        ("今天天气很好", 0.5, "今天天"),
    ],
)
def test_a_cut_keeps_the_words_that_were_said(text, share, kept):
    item = Item("assistant", [text], seconds=8.0)
    item.spoken_whole()
    item.cut(8 * share)
    assert item.text == kept


@pytest.mark.parametrize(
    ("seconds", "kept"),
    [
        (0, ""),
        (0.6, "One"),
        (1.9, "One two,"),
        (4.1, "One two, six ten"),
        (6.05, "One two, six ten red cat."),
        (7, "One two, six ten red cat. End. :)"),
    ],
)
def test_a_cut_goes_by_the_times_of_the_clauses(seconds, kept):
    clauses = [Clause(8, 0.1, 1), Clause(25, 2, 6), Clause(30, 6.2, 6.8)]
    item = Item("assistant", ["One two, six ten red cat. End. :)"], seconds=7.0, clauses=clauses)
    item.spoken_whole()
    item.cut(seconds)
    assert item.text == kept


def test_a_clause_that_has_only_begun_is_not_kept_whole():
    text = "One two six ten red cat and dog."
    item = Item("assistant", [text], seconds=0.2, clauses=[Clause(len(text), 0, 0.2)])
    item.cut(0.2)
    assert item.text == "One two"


def test_a_cameras_frames_push_out_only_each_other():
    held, spoken = History(), [Item("user", ["x"]), Item("assistant", ["y"])]
    frames = [Item("user", [ImagePart("", "auto")]) for _ in range(history.MAX_IMAGES + 1)]
    for item in spoken + frames:
        held.add(item)
    assert held.items == spoken + frames[-history.MAX_IMAGES // 2 :]


def test_the_history_drops_half_its_turns_and_no_system_message(monkeypatch):
    monkeypatch.setattr(history, "MAX_ITEMS", 9)
    dropped = []
    held = History(dropped.append)
    items = [Item("system", ["Rules."]), *(Item(role, ["x"]) for role in ["user", "assistant"] * 4)]
    for item in [*items, last := Item("user", ["x"])]:
        held.add(item)
    assert (dropped, held.items) == (items[1:5], [items[0], *items[5:], last])
    with pytest.raises(InvalidRequestError, match="32 MiB"):
        held.add(Item("user", [AudioPart(Clip(np.zeros(9 << 20, np.float32), RATE))]))
    assert len(held.items) == 6
