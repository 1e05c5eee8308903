import itertools
import statistics

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_entrypoints.bench.stats import Chunk, Record, audio_between, percentile, stalls, summarize
from omni_entrypoints.bench.texts import text
from omni_entrypoints.bench.workload import Workload, arrivals, route_url

seeded = settings(derandomize=True, deadline=None)


def record(sent, *chunks):
    return Record(sent, chunks[-1][0], [Chunk(*chunk) for chunk in chunks])


@seeded
@given(st.lists(st.floats(0, 1000), min_size=1), st.sampled_from([0, 0.5, 0.95, 1]))
def test_percentiles_are_numpys(values, fraction):
    assert percentile(values, fraction) == pytest.approx(np.quantile(values, fraction), abs=1e-9)


@pytest.mark.parametrize(
    ("chunks", "silences"),
    [
        ([(5, 1)], []),
        ([(5, 1), (6, 1), (7, 1)], []),  # just in time
        ([(5, 1), (5, 4), (10, 1)], []),  # early chunks buy time
        ([(5, 1), (6.5, 1)], [0.5]),
        ([(5, 1), (8, 1), (9, 1), (10.25, 1)], [2, 0.25]),  # one stall does not make every later chunk late
    ],
)
def test_stalls(chunks, silences):
    assert stalls([Chunk(*chunk) for chunk in chunks]) == silences


def test_a_window_gets_its_share_of_each_chunk():
    request = record(0, (2, 4), (2, 1), (6, 8))
    assert [audio_between(request, *w) for w in [(0, 1), (1, 2), (2, 3), (3, 9), (6, 9)]] == [2, 3, 2, 6, 0]


def test_every_figure_of_a_small_run():
    figures = summarize(
        [
            record(10, (10.25, 0.5), (10.5, 1.5)),
            record(10, (10.5, 0.25), (11, 0.25), (12, 0.5)),
            record(10.5, (11.5, 1)),
            Record(12, 18, [Chunk(12.125, 100)], "the stream broke off", lag=0.125, refusals=2),
            Record(11, 11.5, [], refusals=1, turned_away=True),
        ]
    )
    assert figures == {
        "requests": 5,
        "succeeded": 3,
        "failed": 1,
        "turned_away": 1,
        "refusals": 3,
        "failures": {"the stream broke off": 1},
        "first_audio_ms": {"median": 500, "p95": pytest.approx(950), "max": 1000},
        "first_chunk_ms": {"median": 500, "p95": pytest.approx(950), "max": 1000},
        "rtf": {"median": 1, "p95": pytest.approx(1.9), "max": 2},
        "audio_seconds": 4,
        "duration_seconds": 8,
        "throughput": 0.5,
        "steady_seconds": 1.5,
        "steady_throughput": 1.75 / 1.5,
        "chunks": 6,
        "underruns": {"streams": 1, "chunks": 2, "seconds": 1},
        "max_send_lag_ms": 125,
    }


def test_the_tail_lowers_throughput_but_not_its_steady_part():
    waves = [record(start, (start + 1, 10)) for start in range(3) for _ in range(4)]
    figures = summarize([*waves, record(3, (13, 10))])
    assert (figures["throughput"], figures["steady_throughput"]) == (10, 40)


def test_one_wave_has_no_steady_part():
    assert summarize([record(0, (1, 10)), record(0.25, (1.5, 10))])["steady_throughput"] is None


@pytest.mark.parametrize("records", [[], [Record(0, 1, [], "refused")]])
def test_no_success_gives_no_latency(records):
    figures = summarize(records)
    assert (figures["first_audio_ms"], figures["rtf"], figures["steady_throughput"]) == (None, None, None)


def test_texts_have_thirty_words_and_follow_the_seed():
    texts = [text(seed, index) for seed in (1, 11) for index in range(-500, 500)]
    assert {len(words.split()) for words in texts} == {30}
    assert len(set(texts)) == 2000
    assert text(1, -500) == texts[0]


def test_arrivals_are_poisson_and_follow_the_seed():
    times = arrivals(20, 10_000, seed=3)
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert (len(times), times[0]) == (10_000, 0)
    assert [statistics.mean(gaps), statistics.stdev(gaps)] == pytest.approx([0.05, 0.05], rel=0.05)
    assert times[:9] == arrivals(20, 9, seed=3) != arrivals(20, 9, seed=4)


@seeded
@given(st.integers(1, 8), st.integers(0, 20), st.integers(1, 5))
def test_processes_split_clients_and_requests_evenly(processes, more_clients, each):
    clients = processes + more_clients
    workload = Workload("", {}, None, clients, None, clients * each, 0, processes, None, 0, 1)
    shares = [workload.share(process, clients * each) for process in range(processes)]
    assert sorted(itertools.chain(*shares)) == list(range(clients * each))
    assert [len(share) for share in shares] == [workload.clients(p) * each for p in range(processes)]


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/", "/v1/audio/speech"])
def test_any_usual_form_of_the_address_finds_the_route(path):
    assert (
        route_url(f"http://127.0.0.1:1/openai{path}", "/audio/speech")
        == "http://127.0.0.1:1/openai/v1/audio/speech"
    )
