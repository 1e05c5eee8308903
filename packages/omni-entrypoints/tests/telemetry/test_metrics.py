"""Metrics, records and the trace, on the toy family with a worker for each stage."""

import asyncio
import itertools
import json
import logging
import os
import random
import resource
import signal
from collections import Counter
from pathlib import Path
from unittest import mock

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from omni_core import ConfigError
from omni_core.ipc.stats import Meters
from omni_core.stage import Usage
from omni_entrypoints import Omni, SamplingParams
from omni_entrypoints.telemetry.playback import Player
from omni_entrypoints.telemetry.trace import Trace
from testing.harness.inspection import as_async, first_pids
from testing.harness.serving import attached, until
from testing.toys import toy_family

CONTRACT = """num_requests_running num_requests_waiting requests_success_total requests_failed_total
prompt_tokens_total generation_tokens_total e2e_request_latency_s_count request_queue_wait_s_count
stage_gen_time_s_count stage_waiting_requests audio_ttfp_s_count audio_duration_s_count audio_rtf_count
audio_frames_total audio_underrun_s_count speech_stream_completed_total speech_stream_aborted_total
transfer_size_bytes_count transfer_tx_s_count transfer_rx_s_count transfer_in_flight_s_count"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return toy_family.install(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="module")
def omni(model):
    with Omni(model, process=True, log_stats=True, trace=f"{model}/trace.json") as omni:
        yield omni


@pytest.fixture(scope="module")
def http(omni):
    with attached(omni, "toy", api_keys=("key",)) as client:
        yield client


def scrape(http):
    """By name, or by name and labels."""
    found = {}
    for family in text_string_to_metric_families(http.get("/metrics", timeout=20).raise_for_status().text):
        for name, labels, value, *_ in family.samples:
            assert labels.pop("model_name") == "toy"
            found[name.removeprefix("vllm_omni:"), *sorted(labels.items())] = value
    return found


def total(found, name, **labels):
    return sum(value for (one, *has), value in found.items() if one == name and set(has) >= labels.items())


def rise(http, before, name, **labels):
    return total(scrape(http), name, **labels) - total(before, name, **labels)


def test_the_metrics_and_the_records_tell_the_same_story(omni, http, caplog):
    before = scrape(http)
    with caplog.at_level(logging.INFO, "omni.stats"):
        *records, refused = [output.metrics for output in omni.generate(["5", "7", {"prompt": 1}])]
    summary = json.loads([r for r in caplog.records if r.name == "omni.stats"][-1].getMessage())
    [edge] = summary["transfers"]
    assert not refused and [record["transfers"][0]["samples"] for record in records] == [5, 7]
    assert (edge["from_stage"], edge["to_stage"], edge["samples"], edge["rx_samples"]) == (0, 1, 12, 12)
    assert edge["total_bytes"] == sum(record["transfers_total_bytes"] for record in records) >= 12 * 16
    assert edge["total_transfer_time_ms"] == pytest.approx(sum(r["transfers_total_time_ms"] for r in records))
    assert edge["total_transfer_time_ms"] > edge["total_time_ms"] + edge["rx_total_time_ms"] > 0
    assert edge["tx_mbps"] == pytest.approx(edge["total_bytes"] * 8 / 1e6 / (edge["total_time_ms"] / 1e3))

    until(lambda: rise(http, before, "stage_step_time_s_count", stage="1") == 12)
    until(lambda: rise(http, before, "transfer_size_bytes_sum") == pytest.approx(edge["total_bytes"], abs=1))
    expected = {
        "requests_success_total": 2,
        "requests_failed_total": 1,
        "speech_stream_completed_total": 2,
        "audio_frames_total": 12 * 4,
        "audio_duration_s_sum": 12 * 4 / 24000,
        "e2e_request_latency_s_count": 2,
        "stage_gen_time_s_count": 4,
        "transfer_tx_s_sum": edge["total_time_ms"] / 1e3,
        "transfer_rx_s_sum": edge["rx_total_time_ms"] / 1e3,
        "num_requests_running": 0,
    }
    assert {name: rise(http, before, name) for name in expected} == pytest.approx(expected)
    assert rise(http, before, "stage_batch_size_bucket", stage="1", le="1.0") == 12
    names = {name for name, *_ in scrape(http)}
    assert names >= set(CONTRACT.split())
    page = Path(__file__).parents[4].joinpath("docs/reference/metrics.md").read_text()
    documented = {name for name in names if f"`{name}`" in page or f"`{name.rpartition('_')[0]}`" in page}
    assert documented == names


def test_samples_are_one_request(omni, http):
    before = scrape(http)
    [output] = omni.generate("3", SamplingParams(n=4))
    assert output.metrics["transfers"][0]["samples"] == 12
    assert rise(http, before, "requests_success_total", finished_reason="stop") == 1
    assert rise(http, before, "audio_frames_total") == 12 * 4
    path = f"/v1/omni/requests/{output.request_id}"
    assert http.get(path).status_code == 401
    record = http.get(path, headers={"authorization": "Bearer key"}).json()
    counter, singer = record["stages"]
    assert record["audio_seconds"] == pytest.approx(12 * 4 / 24000)
    assert 0 < counter["start_ms"] < counter["first_output_ms"] <= counter["end_ms"] < record["e2e_time_ms"]
    assert 0 < singer["start_ms"] < singer["first_output_ms"] <= singer["end_ms"] < record["e2e_time_ms"]
    assert record["outcome"] in ("stop", "length")
    for stage in (counter, singer):
        moments = [stage["start_ms"], *itertools.chain(*stage["work_ms"]), stage["end_ms"]]
        assert len(moments) > 2 and moments == sorted(moments)


def test_a_stages_rests_are_no_part_of_its_work():
    meters = Meters()
    for began, ended in ((1, 2), (3, 5), (5.001, 6), (8, 9)):
        meters.launched("a", began, 1)
        meters.rested("a", ended)
    assert meters.work_since("a", 4) == [(0, 2), (4, 5)]
    assert meters.work_since("b", 4) == []


def test_running_waiting_and_aborted_requests_are_counted(omni, http):
    before, engine = scrape(http), as_async(omni)

    def gauges():
        found = scrape(http)
        return [
            total(found, name) for name in ("num_requests_running", "num_requests_waiting", "stage_requests")
        ]

    async def run():
        unread = engine.generate("1000")
        await anext(unread)
        await engine.pause_generation(mode="keep")
        waiting = asyncio.create_task(anext(engine.generate("2")))
        await asyncio.to_thread(until, lambda: gauges() == [1, 1, 2])
        waiting.cancel()
        await asyncio.wait([waiting])
        await unread.aclose()
        await engine.resume_generation()

    asyncio.run(run())
    until(lambda: gauges() == [0, 0, 0])
    assert rise(http, before, "requests_success_total", finished_reason="abort") == 2
    assert rise(http, before, "requests_failed_total") == rise(http, before, "audio_rtf_count") == 0


def test_a_scrape_waits_for_no_worker_and_no_counter_falls(omni, http):
    omni.generate("9")
    before, pid = scrape(http), first_pids(omni._engine.orchestrator)["singer"]
    os.kill(pid, signal.SIGSTOP)
    try:
        assert total(scrape(http), "stage_restarts_total") == 0
    finally:
        os.kill(pid, signal.SIGKILL)
    until(lambda: total(scrape(http), "stage_restarts_total", stage="1") == 1)
    assert omni.generate("2")[0].error is None
    until(lambda: rise(http, before, "stage_step_time_s_count", stage="1") >= 2)
    omni.sleep(1)
    after = scrape(http)
    omni.wake_up()
    assert total(after, "stage_info", state="asleep") == 2
    counters = [key for key in before if key[0].endswith(("_total", "_count", "_sum", "_bucket"))]
    assert len(counters) > 100 and all(after[key] >= before[key] for key in counters)


def test_the_trace_is_whole_while_it_grows(omni, model):
    [output] = omni.generate("6")

    def read():
        with omni._engine.observer.trace._lock:
            return json.loads(Path(model, "trace.json").read_text())

    begun = {e["id2"]["local"]: e for e in read() if e.get("args", {}).get("request_id") == output.request_id}
    ends = {e["id2"]["local"]: e["ts"] for e in read() if e["ph"] == "e"}
    names = Counter(event["name"] for event in begun.values())
    assert names.pop("send counter > singer") == names.pop("receive counter > singer") > 0
    assert names == {"request": 1, "counter": 1, "singer": 1}
    [(first, last)] = [(e["ts"], ends[key]) for key, e in begun.items() if e["name"] == "request"]
    assert all(first <= event["ts"] <= ends[key] <= last for key, event in begun.items())

    def steps():
        return [event for event in read() if event["ph"] == "X" and event["name"] == "singer"]

    until(lambda: len([step for step in steps() if step["ts"] > first]) >= 6)
    track = steps()
    assert {(step["tid"], step["args"]["batch_size"]) for step in track} == {(track[0]["tid"], 1)}
    assert all(one["ts"] + one["dur"] <= other["ts"] for one, other in itertools.pairwise(track))


def test_an_edge_inside_a_worker_moves_nothing_and_engines_share_no_metrics(model, omni):
    with Omni(model, process=False) as other, attached(other, "toy") as http:
        [output] = other.generate("3")
        assert (output.metrics["transfers_total_bytes"], output.metrics["transfers"][0]["samples"]) == (0, 0)
        assert total(scrape(http), "requests_success_total") == 1


@pytest.mark.parametrize("path", ["missing/trace.json", "/dev/full"])
def test_a_trace_that_cannot_be_written_fails_the_start(model, tmp_path, path):
    with pytest.raises(ConfigError, match="Cannot write the trace") as caught:
        Omni(model, trace=str(tmp_path / path))
    assert not psutil.pid_exists(int(Path(model, "counter.pid").read_text()))
    assert caught.value.param == "trace"


def test_a_full_disk_ends_the_trace_and_leaves_it_whole(tmp_path):
    trace, limits = Trace(str(tmp_path / "trace.json")), resource.getrlimit(resource.RLIMIT_FSIZE)
    with mock.patch("omni_entrypoints.telemetry.trace.log") as log:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
        try:
            for number in range(100):
                trace.spans("id", [("request", number, number + 1, {})])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert log.error.call_count == 1 and 4 < len(json.loads((tmp_path / "trace.json").read_text())) < 100


def test_an_underrun_is_a_chunk_that_a_player_had_to_wait_for():
    player = Player(rate=10)
    for samples, now in [(0, 1), (10, 5), (10, 5.9), (0, 7.2), (5, 7.5), (5, 8), (10, 8.75)]:
        player.play(samples, now)
    assert (player.first, player.samples, player.underruns, player.longest_gap) == (5, 40, 2, 0.5)


@pytest.mark.parametrize("seed", range(5))
def test_steps_add_up_to_the_time_that_a_stage_was_busy(seed):
    draw, meters, beats = random.Random(seed), Meters(), []
    busy, seconds, sizes = False, 0, []
    for now in range(1, 300):
        seconds += busy
        if draw.random() < 0.6:
            sizes.append(draw.randrange(4))
            meters.launched("a", now, sizes[-1])
            busy |= sizes[-1] > 0
        elif draw.random() < 0.5:
            meters.rested("a", now)
            busy = False
        else:
            beats.append(meters.heartbeat({"a": Usage(cache_hits=now)}))
    meters.rested("a", now)
    beats.append(meters.heartbeat({"a": Usage(cache_hits=now)}))
    histograms = [heartbeat.stages["a"] for heartbeat in beats if heartbeat.stages]
    assert sum(one["step"].total for one in histograms) == seconds
    assert sum(one["batch"].total for one in histograms) == sum(sizes)
    assert sum(one["batch"].counts.get(2, 0) for one in histograms) == sizes.count(3)
    assert sum(heartbeat.usage["a"].cache_hits for heartbeat in beats) == now and not any(
        heartbeat.steps for heartbeat in beats
    )
