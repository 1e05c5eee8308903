"""`python -m benchmarks`, rehearsed on a CPU. Structure and counts are checked, never speed."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from PIL import Image

from benchmarks import formats, speech, table
from benchmarks.driver import Driver
from benchmarks.sections import SECTIONS, Section, choose
from benchmarks.setting import QUICK, TTS, Run
from benchmarks.targets import TARGETS, find
from testing.harness.serving import is_gone

ROOT = Path(__file__).parents[1]
REHEARSALS = {
    "speech": "start profile small-card lora lora-profile voices clips eager "
    + " ".join(section.name for section in SECTIONS if section.server == TTS),
    "omni": " ".join(
        ["experts", *(s.name for s in SECTIONS if "omni" in s.name or s.name.startswith("live"))]
    ),
    "quantized": "quantized",
    "others": "qwen3-asr whisper constrained images sleep cpu",
}


def command(out, words):
    line = [sys.executable, "-m", "benchmarks", "--quick", "--device", "cpu", "--out", out, *words.split()]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(line, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=560)


def saved(out):
    return json.loads((out / "results.json").read_bytes())["sections"]


def rehearse(out, name):
    result, sections = command(out, REHEARSALS[name]), saved(out)
    assert result.returncode == 0, result.stdout + result.stderr
    for target in TARGETS:
        if target.path.partition("/")[0] in sections:
            assert math.isfinite(find(sections, target.path)), target
            assert target.label in result.stdout
            assert not target.load or find(sections, target.load)["requests"]
    assert Image.open(out / "plot.png").format == "PNG"
    return {name: entry["figures"] for name, entry in sections.items()}


def test_every_section_is_rehearsed_but_the_peers_that_are_installed_apart():
    rehearsed = choose(" ".join(REHEARSALS.values()).split())
    assert [section.name for section in SECTIONS if section not in rehearsed] == [
        "faster-qwen3-tts",
        "faster-whisper",
        "cascade-turns",
    ]
    assert {target.path.partition("/")[0] for target in TARGETS} <= {section.name for section in SECTIONS}


@pytest.mark.rehearsal
def test_speech(tmp_path):
    figures = rehearse(tmp_path, "speech")
    shared = [section.name for section in SECTIONS if section.server == TTS]
    assert len({figures[name]["server_ready_seconds"] for name in shared}) == 1
    for clients, requests in zip(QUICK.clients, (6, 12, 12), strict=True):
        report = figures["sweep"][f"{clients} clients"]
        assert (report["succeeded"], report["settings"]["concurrency"]) == (requests, clients)
        assert report["audio_seconds"] == pytest.approx(requests * QUICK.frames * 0.08)
    assert figures["flatness"]["speech_seconds"][-1] == pytest.approx(QUICK.windows * QUICK.window * 0.08)
    assert figures["voices"]["first use"]["settings"]["voices"] == QUICK.voices
    assert figures["lora"]["adapters"]["settings"]["voices"] == 8
    assert figures["clips"]["open loop"]["settings"]["clip_seconds"] == QUICK.clip_seconds
    assert figures["small-card"]["clients"]["settings"]["concurrency"] == 8
    for name in ("mp3", "opus", "8khz", "speed"):
        report = figures[name]["busy"]
        seconds = 4 * QUICK.busy * QUICK.frames * 0.08 / (1.25 if name == "speed" else 1)
        assert report["audio_seconds"] == pytest.approx(seconds)
        assert report["cpu_seconds"]["workers"] > 0
    assert figures["chapter"]["audio_seconds"] >= 0.8 * QUICK.chapter_words / 30 * QUICK.frames * 0.08
    assert figures["eager"]["equals_graphs"] is True
    for batch in QUICK.batches:
        parts = figures["profile"][f"batch {batch}"]
        assert list(parts) == ["talker", "predictor", "sampling", "vocoder", "host", "http", "served"]
        assert sum(part.get("limit_ms", 0) > 0 for part in parts.values()) == 4
        kernels = figures["profile"][f"kernels at batch {batch}"]
        assert kernels["count"] >= sum(kernel["count"] for kernel in kernels["top"]) > 0


@pytest.mark.rehearsal
def test_omni(tmp_path):
    figures = rehearse(tmp_path, "omni")
    for name in ("qwen3-omni", "qwen2.5-omni"):
        assert figures[name]["busy"]["tokens"] == 2 * QUICK.busy * QUICK.tokens
        assert figures[f"{name}-crowd"]["crowd"]["succeeded"] == max(QUICK.clients)
        assert figures[f"{name}-flatness"]["speech_seconds"][-1] == pytest.approx(
            QUICK.windows * QUICK.window * 0.08
        )
        assert figures[f"{name}-peer"]["audio_seconds"] > 0
    assert figures["live-128"]["calls"]["succeeded"] == 3 * 2 * QUICK.busy
    assert figures["qwen3-omni-clips"]["load"]["tokens"] == 100 * 2 * QUICK.busy
    assert len(figures["qwen2.5-omni-attention"]["attention_ms"]) == QUICK.windows
    assert all(0 < stage["mean_reached"] <= stage["experts"] for stage in figures["experts"].values())


@pytest.mark.rehearsal
def test_quantized(tmp_path):
    figures = rehearse(tmp_path, "quantized")
    assert figures["int4-text"]["server_ready_seconds"] == figures["int4-32gb"]["server_ready_seconds"]
    assert figures["int4-32gb"]["calls"]["succeeded"] == 3 and figures["int4-32gb"]["used_gb"] > 0
    assert figures["fp8-tts"]["clients"]["settings"]["concurrency"] == 8


@pytest.mark.rehearsal
def test_others(tmp_path):
    figures = rehearse(tmp_path, "others")
    assert figures["qwen3-asr"]["crowd"]["audio_seconds"] == 5 * 16 * QUICK.crowd
    assert figures["images"]["psnr"] > 70
    assert figures["runner"]["equal_answers"] == "16 of 16"
    assert abs(figures["perplexity"]["fp8"]["percent"]) < figures["perplexity"]["int4"]["percent"]
    assert figures["cascade"]["1 client"]["tokens"] == QUICK.rounds * QUICK.text_tokens
    assert figures["sleep"]["sleep mode"]["level 2"]["equal"] == "4 of 4"


def test_a_section_that_fails_keeps_its_rows_and_costs_no_other(tmp_path):
    def toy(name, **options):
        return Section(name, f"testing.toys.toy_sections:{name.split()[0]}", "", **options)

    sections = [toy("raises"), toy("dies"), toy("hangs", seconds=5), toy("loses_requests")]
    sections += [toy("works not", needs=("raises",)), toy("works", needs=("loses_requests",))]
    run = Run("cpu", True, None, tmp_path, tmp_path / "log.txt")
    Driver(run, {"sections": {}}, tmp_path / "results.json", math.inf).measure(sections)
    results = saved(tmp_path)
    assert [entry.get("error") for entry in results.values()] == [
        "ValueError: a wrong figure",
        "Its process died",
        "It was stopped after 5 s",
        "Requests failed in load: {'HTTP 500': 2}",
        "It needs the figures of raises",
        None,
    ]
    assert results["works"]["figures"]["earlier"] == ["dies", "hangs", "loses_requests", "raises"]
    child = results["hangs"]["figures"]["child"]
    assert not psutil.pid_exists(child) or is_gone(psutil.Process(child))


def test_a_deadline_and_a_server_that_does_not_start_fail_the_run_and_it_can_be_resumed(tmp_path):
    flags = "--serve-flags=--dtype=int4"
    assert command(tmp_path, f"single rate sweep --deadline 0.000001 {flags}").returncode == 1
    results = json.loads((tmp_path / "results.json").read_bytes())
    assert [entry["status"] for entry in results["sections"].values()] == ["not run"] * 3
    results["sections"]["single"]["status"] = "done"
    (tmp_path / "results.json").write_text(json.dumps(results))
    assert "another setting" in command(tmp_path, "single --resume").stderr
    result = command(tmp_path, f"single rate sweep --resume {flags}")
    assert result.returncode == 1 and "int4" in result.stderr
    assert "sweep: failed. Its server did not start" in result.stdout
    assert [entry["status"] for entry in saved(tmp_path).values()] == ["done", "failed", "failed"]
    assert "not measured" in result.stdout


def load(underruns=0, turned_away=0, **figures):
    counts = {"requests": 10, "succeeded": 10 - turned_away, "turned_away": turned_away}
    return {**counts, "underruns": {"streams": underruns}, "first_audio_ms": {"p95": 40}, **figures}


@pytest.mark.parametrize(
    ("report", "verdict"),
    [
        (load(), "50  met"),
        (load(first_audio_ms={"p95": 51}), "NOT MET"),
        (load(underruns=1), "NOT MET"),
        (load(turned_away=1), "NOT MET"),
        (None, "not measured"),
    ],
)
def test_a_figure_counts_only_if_its_load_was_served_whole(report, verdict):
    sections = {"rate": {"status": "done", "figures": {"open loop": report}}}
    assert verdict in table.render(
        {"setting": {"quick": False, "device": "", "cores": 1}, "sections": sections}
    )


@pytest.mark.parametrize(("capacity", "peak"), [(0, 0), (300, 256), (400, 384), (600, 512)])
def test_the_peak_is_of_a_load_without_an_underrun(capacity, peak):
    class Server:
        def bench(self, kind, concurrency, **options):
            return load(underruns=int(concurrency > capacity), throughput=concurrency)

    run = Run("cpu", False, None, Path(), Path())
    run.figures["pcm"] = dict(formats.pcm(run, Server()))
    assert dict(formats.peak(run, Server()))["throughput"] == peak


def test_a_faster_voice_is_held_against_pcm_by_the_speech_that_the_model_made():
    class Server:
        def bench(self, kind, **options):
            return load(throughput=800)

    run = Run("cpu", False, None, Path(), Path(), figures={"pcm": {"busy": load(throughput=1000)}})
    assert dict(formats.faster(run, Server()))["busy"]["percent_of_pcm"] == 100
    assert dict(formats.narrowband(run, Server()))["busy"]["percent_of_pcm"] == 80


@pytest.mark.parametrize(("capacity", "most"), [(100, 0), (700, 650), (2000, 950)])
@pytest.mark.parametrize(
    "beyond", [load(underruns=1), load(turned_away=2), load(first_audio_ms={"p95": 5e3})]
)
def test_listeners_are_the_most_that_were_held(capacity, most, beyond):
    class Server:
        def bench(self, kind, rate, **options):
            return load() if 10 * rate <= capacity else beyond

    run = Run("cpu", False, None, Path(), Path(), figures={"sweep": {"peak": {"throughput": 1000}}})
    assert dict(speech.listeners(run, Server()))["most"] == most
    run.figures["listeners"] = {"most": 950}
    unspoiled = dict(speech.overload(run, Server()))["percent_unspoiled"]
    assert unspoiled == (90 if beyond["underruns"]["streams"] and capacity < 1900 else 100)
