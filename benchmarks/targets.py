"""The targets, and the figures that peers' authors have published."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class Quoted(NamedTuple):
    """Qwen3-TTS 1.7B on one H100, with trained weights."""

    system: str
    first_audio_ms: float
    rtf: float
    peak: float


QUOTED = [
    Quoted("SGLang-Omni", 20, 0.047, 278),
    Quoted("vLLM-Omni 0.32", 16, 0.053, 649),
    Quoted("ultra-qwen3-tts", 9, 0.046, 965),
]
FIRST_AUDIO_MS, RTF, BUSY, PEAK = 5, 0.028, 1050, 2400


@dataclass(frozen=True)
class Target:
    label: str
    path: str
    """A section, and the keys of its figure."""
    at_most: float | None = None
    at_least: float | None = None
    load: str | None = None
    """The path of a load that must be served whole, with no underrun, for the figure to count."""
    quoted: str = ""
    """The best that others have published. It is their authors' own figure."""

    def is_met(self, sections: dict[str, Any]) -> bool:
        figure = find(sections, self.path)
        if self.load and (report := find(sections, self.load)) and is_spoiled(report):
            return False
        return figure <= self.at_most if self.at_least is None else figure >= self.at_least


def find(sections: dict[str, Any], path: str) -> Any:
    """The figure at `path`, or None if it was not measured."""
    section, *keys = path.split("/")
    found = sections.get(section, {}).get("figures")
    for key in keys:
        found = (found or {}).get(key)
    return found


def is_spoiled(report: dict[str, Any]) -> bool:
    return report["succeeded"] < report["requests"] or report["underruns"]["streams"] > 0


def _of_load(label: str, load: str, keys: str, **bound: Any) -> Target:
    return Target(label, f"{load}/{keys}", load=load, **bound)


def _first_audio(label: str, load: str, most: float, rank: str = "median", quoted: str = "") -> Target:
    return _of_load(f"{label}, ms", load, f"first_audio_ms/{rank}", at_most=most, quoted=quoted)


def _of_pcm(label: str, load: str, least: float) -> list[Target]:
    return [
        _of_load(f"Qwen3-TTS, {label}, % of pcm's", load, "percent_of_pcm", at_least=least),
        Target("  in audio s/s", f"{load}/throughput"),
    ]


def _by_meaning(model: str, section: str) -> list[Target]:
    return [
        _first_audio(f"{model}, 64 callers, last word to audio, p95", f"{section}/calls", 300, "p95"),
        Target("  to the end of the turn", f"{section}/calls/turn_end_ms/p95"),
    ]


def _flat(model: str, section: str, most: float | None = 1.1) -> list[Target]:
    return [
        Target(f"{model}, frame's time, 5 minutes / 30 s", f"{section}/time_growth", at_most=most),
        Target(f"{model}, host memory, 5 minutes / 30 s", f"{section}/memory_growth", at_most=1.05),
    ]


TARGETS = [
    _first_audio(
        "Qwen3-TTS, first audio",
        "single/1 client",
        FIRST_AUDIO_MS,
        quoted="9 over HTTP, ultra-qwen3-tts; 6.3 inside the server, qwen-tts-turbo",
    ),
    Target("Qwen3-TTS, sound in the first chunk, ms", "single/1 client/first_chunk_ms/median"),
    _of_load("Qwen3-TTS, RTF", "single/1 client", "rtf/median", at_most=RTF, quoted="0.046"),
    _of_load("Qwen3-TTS, pcm, 64 clients, audio s/s", "pcm/busy", "throughput", at_least=BUSY, quoted="369"),
    _of_load("Qwen3-TTS, pcm, 256 clients, audio s/s", "pcm/crowd", "throughput"),
    Target("Qwen3-TTS, pcm, peak with no underrun", "peak/throughput", at_least=PEAK, quoted="965"),
    *_of_pcm("mp3, 64 clients", "mp3/busy", 90),
    *_of_pcm("mp3, 256 clients", "mp3/crowd", 80),
    *_of_pcm("opus, 64 clients", "opus/busy", 90),
    *_of_pcm("opus, 256 clients", "opus/crowd", 80),
    *_of_pcm("8 kHz, 64 clients", "8khz/busy", 90),
    *_of_pcm("speed 1.25, 64 clients", "speed/busy", 90),
    Target("Qwen3-TTS, 3,000 words, times real time", "chapter/times_real_time", at_least=500),
    Target("Qwen3-TTS, the same as mp3", "chapter-mp3/times_real_time", at_least=500),
    Target("Qwen3-TTS, least beyond 64 clients / at 64", "sweep/least_beyond_busy", at_least=1),
    _of_load(
        "Qwen3-TTS, p95 first audio at 20 a second, ms", "rate/open loop", "first_audio_ms/p95", at_most=50
    ),
    Target("Qwen3-TTS, live listeners", "listeners/most"),
    Target("Qwen3-TTS, overload: % admitted, no underrun", "overload/percent_unspoiled", at_least=99),
    Target("Qwen3-TTS, overload: 429s", "overload/open loop/refusals"),
    Target("Qwen3-TTS, start to ready, s", "start/ready_seconds", at_most=20),
    *_flat("Qwen3-TTS", "flatness"),
    Target("Qwen3-TTS, GB for 8 clients", "small-card/peak_gb", at_most=8, load="small-card/clients"),
    Target("Qwen3-TTS, first audio, saved voice / preset", "voices/later use/against_preset", at_most=1.25),
    Target("Qwen3-TTS, the same at a voice's first use", "voices/first use/against_preset"),
    _first_audio("Qwen3-TTS, 20 new clips a second, p95", "clips/open loop", 100, "p95"),
    Target("faster-qwen3-tts, first audio, ms", "faster-qwen3-tts/one_frame_chunks/first_audio_ms"),
    Target("faster-qwen3-tts, RTF", "faster-qwen3-tts/default_chunks/rtf"),
    _first_audio(
        "Qwen3-Omni, text, first audio",
        "qwen3-omni-text/1 client",
        25,
        quoted="23, a fork of vLLM-Omni with 4-bit experts on an RTX 5090",
    ),
    _of_load("Qwen3-Omni, text, RTF", "qwen3-omni-text/1 client", "rtf/median", at_most=0.06),
    _first_audio(
        "Qwen3-Omni, spoken, first audio", "qwen3-omni-spoken/1 client", 40, quoted="about 480, vLLM-Omni"
    ),
    _first_audio("Qwen3-Omni, spoken, a server's first", "qwen3-omni-spoken/first", 80),
    _first_audio(
        "Qwen3-Omni, spoken, 16 clients, median",
        "qwen3-omni-spoken-16/load",
        150,
        quoted="1,700, SGLang-Omni, workload unknown",
    ),
    _first_audio("Qwen3-Omni, spoken, 16 clients, p95", "qwen3-omni-spoken-16/load", 250, "p95"),
    _of_load(
        "Qwen3-Omni, spoken, 64 clients, audio s/s",
        "qwen3-omni-spoken-64/load",
        "throughput",
        at_least=260,
        quoted="108 for text, on an H200",
    ),
    _first_audio("Qwen3-Omni, 1280 x 720 image, first audio", "qwen3-omni-image/1 client", 100),
    _first_audio("Qwen3-Omni, 10 s of 720p, first audio", "qwen3-omni-video/1 client", 650),
    _of_load("Qwen3-Omni, 30 s clips, 64 clients, heard s/s", "qwen3-omni-clips/load", "heard", at_least=550),
    _first_audio("Qwen3-Omni, 1 live call, first audio", "live-1/calls", 35),
    _first_audio("Qwen3-Omni, 32 live calls, p95", "live-32/calls", 100, "p95"),
    _first_audio("Qwen3-Omni, 128 live calls, p95", "live-128/calls", 400, "p95"),
    *_by_meaning("Qwen3-Omni", "live-turns"),
    *_by_meaning("Qwen3-ASR, 4B and Qwen3-TTS", "live-cascade"),
    Target("Qwen3-Omni, context, tokens", "qwen3-omni-context/tokens", at_least=32768),
    Target("Qwen3-Omni, thinker's KV cache, tokens", "qwen3-omni-context/cache_tokens", at_least=48000),
    Target("Qwen3-Omni, MiB used after the largest images", "qwen3-omni-memory/used_mib"),
    _of_load("Qwen3-Omni, text, 64 clients, audio s/s", "qwen3-omni/busy", "throughput", at_least=200),
    Target("Qwen3-Omni, at 640 clients / at 64", "qwen3-omni-crowd/against_busy", at_least=1),
    *_flat("Qwen3-Omni", "qwen3-omni-flatness"),
    Target("Qwen3-Omni, thinker's experts hit / if even", "experts/thinker/evenness"),
    Target("Qwen3-Omni, talker's experts hit / if even", "experts/talker/evenness"),
    Target("Qwen3-Omni, speed / Transformers'", "qwen3-omni-peer/speedup"),
    _first_audio("Qwen2.5-Omni, text, first audio", "qwen2.5-omni-text/1 client", 100),
    _first_audio("Qwen2.5-Omni, spoken, first audio", "qwen2.5-omni-spoken/1 client", 115),
    _first_audio("Qwen2.5-Omni, spoken, 16 clients, median", "qwen2.5-omni-spoken-16/load", 600),
    _of_load(
        "Qwen2.5-Omni, spoken, 16 clients, audio s/s",
        "qwen2.5-omni-spoken-16/load",
        "throughput",
        at_least=80,
    ),
    Target("Qwen2.5-Omni, speed / Transformers'", "qwen2.5-omni-peer/speedup", at_least=8),
    Target("Qwen2.5-Omni, at 640 clients / at 64", "qwen2.5-omni-crowd/against_busy", at_least=1),
    *_flat("Qwen2.5-Omni", "qwen2.5-omni-flatness", most=None),
    Target("Qwen2.5-Omni, frame's time less attention", "qwen2.5-omni-attention/time_growth", at_most=1.1),
    _first_audio("Qwen3-Omni int4, text, first audio", "int4-text/1 client", 20, quoted="23, RTX 5090"),
    _of_load("Qwen3-Omni int4, text, RTF", "int4-text/1 client", "rtf/median", at_most=0.026, quoted="0.052"),
    Target("Qwen3-Omni int4, GB for 16 live calls", "int4-32gb/used_gb", at_most=32, load="int4-32gb/calls"),
    Target("Qwen3-Omni int4, context in that, tokens", "int4-32gb/tokens", at_least=32768),
    Target("Qwen3-Omni int4, those calls' p95, ms", "int4-32gb/calls/first_audio_ms/p95"),
    _of_load(
        "Qwen3-Omni fp8, spoken, 64 clients, audio s/s", "fp8-spoken-64/load", "throughput", at_least=400
    ),
    _first_audio("Qwen3-Omni fp8, 128 live calls, p95", "fp8-live-128/calls", 150, "p95"),
    _of_load("Qwen3-TTS, 8 adapters, 64 clients, % kept", "lora/adapters", "percent_of_preset", at_least=85),
    _of_load("  12 adapters in 8 slots", "lora/in turns", "percent_of_preset"),
    _of_load("  7 adapters, while one is being replaced", "lora/replacing", "percent_of_preset"),
    _of_load("  one client with an adapter, RTF", "lora/1 client", "rtf/median"),
    _of_load("Qwen3-TTS fp8, RTF", "fp8-tts/1 client", "rtf/median", at_most=0.022),
    Target("Qwen3-TTS fp8, GB for 8 clients", "fp8-tts/used_gb", at_most=5, load="fp8-tts/clients"),
    Target("SmolLM2, perplexity added by fp8, %", "perplexity/fp8, all/percent", at_most=2),
    Target("SmolLM2, perplexity added by int4, %", "perplexity/int4/percent"),
    Target("SmolLM2, perplexity added by an fp8 cache, %", "perplexity/fp8 cache/percent"),
    _of_load("Qwen3-ASR, 5 s clips, 1 client, ms", "qwen3-asr/1 client", "first_audio_ms/median"),
    _of_load("Qwen3-ASR, 5 s clips, 64 clients, heard s/s", "qwen3-asr/busy", "throughput"),
    _of_load(
        "Qwen3-ASR, 5 s clips, 256 clients, heard s/s",
        "qwen3-asr/crowd",
        "throughput",
        at_least=2500,
        quoted="about 1,240, derived from SGLang-Omni's CI",
    ),
    Target(
        "Whisper turbo, 30 minutes, times real time",
        "whisper/text/times_real_time",
        at_least=1500,
        quoted="597",
    ),
    Target("Whisper turbo, the same with word times", "whisper/words/times_real_time"),
    Target("Whisper base on a CPU, speed / faster-whisper's", "faster-whisper/ratio", at_least=1),
    Target("  by CPU time", "faster-whisper/ratio_by_cpu_time"),
    Target("FLUX.2-klein 4B, 1024 x 1024, s", "images/large/omni/median", quoted="0.37, M*"),
    Target("  speed / a direct call's", "images/large/ratio", at_least=1.3),
    Target("  512 x 512, 8 clients, speed / direct calls'", "images/clients/ratio", at_least=2),
    Target("  the same / direct batches of 8", "images/direct batches/ratio"),
    Target("  PSNR against a direct call, dB", "images/psnr"),
    Target("CPU runner, speed / Transformers'", "runner/ratio", at_least=1),
    Target("Cascade, first audio / end of text", "cascade/audio_against_text", at_most=1),
    Target("Default cascade, last word to first audio, ms", "cascade-turns/now/median_ms"),
    Target("  / that of commit 749b480", "cascade-turns/ratio", at_most=0.6),
    Target("Whisper base, 30 minutes, word errors, %", "long-recording/long/word_errors_percent", at_most=5),
    Target("  words in gaps", "long-recording/long/words_in_gaps", at_most=0),
    Target("  sentences begun within 200 ms, %", "long-recording/long/starts_on_time_percent", at_least=95),
    Target("  time for each second / that of 3 minutes", "long-recording/time_growth", at_most=1.2),
    Target("  peak memory / that of 3 minutes", "long-recording/memory_growth", at_most=1.2),
    Target("Interruption, ms", "interruption/speech_started/median_ms"),
    Target("Sleep, share freed at level 1", "sleep/sleep mode/level 1/least_share_freed"),
    *(
        Target(
            f"Sleep, share of equal replies at level {n}",
            f"sleep/sleep mode/level {n}/share_equal",
            at_least=1,
        )
        for n in (1, 2)
    ),
    Target("Graphs give eager's samples", "eager/equals_graphs", at_least=1),
]
