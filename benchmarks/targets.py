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
FIRST_AUDIO_MS, RTF, BUSY, PEAK = 8, 0.035, 600, 1500


@dataclass(frozen=True)
class Target:
    label: str
    path: str
    """A section, and the keys of its figure."""
    at_most: float | None = None
    at_least: float | None = None
    load: str | None = None
    """The path of a load that must be served whole, with no underrun, for the figure to count."""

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


def _of_load(label: str, load: str, keys: str, **bound: float) -> Target:
    return Target(label, f"{load}/{keys}", load=load, **bound)


def _flat(model: str, section: str, most: float | None = 1.1) -> list[Target]:
    return [
        Target(f"{model}, frame's time, 5 minutes / 30 s", f"{section}/time_growth", at_most=most),
        Target(f"{model}, host memory, 5 minutes / 30 s", f"{section}/memory_growth", at_most=1.05),
    ]


TARGETS = [
    _of_load(
        "Qwen3-TTS, first audio, ms", "single/1 client", "first_audio_ms/median", at_most=FIRST_AUDIO_MS
    ),
    Target("Qwen3-TTS, sound in the first chunk, ms", "single/1 client/first_chunk_ms/median"),
    _of_load("Qwen3-TTS, RTF", "single/1 client", "rtf/median", at_most=RTF),
    _of_load("Qwen3-TTS, audio s/s, 64 clients", "sweep/busy", "throughput", at_least=BUSY),
    Target("Qwen3-TTS, audio s/s, peak", "sweep/peak/throughput", at_least=PEAK),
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
    _of_load("Qwen3-TTS, underruns beside new clips", "clips/open loop", "underruns/streams", at_most=0),
    Target("faster-qwen3-tts, first audio, ms", "faster-qwen3-tts/one_frame_chunks/first_audio_ms"),
    Target("faster-qwen3-tts, RTF", "faster-qwen3-tts/default_chunks/rtf"),
    _of_load("Qwen3-Omni, first audio, ms", "qwen3-omni/1 client", "first_audio_ms/median", at_most=60),
    _of_load("Qwen3-Omni, RTF", "qwen3-omni/1 client", "rtf/median", at_most=0.06),
    _of_load("Qwen3-Omni, audio s/s, 64 clients", "qwen3-omni/busy", "throughput", at_least=200),
    Target("Qwen3-Omni, at 640 clients / at 64", "qwen3-omni-crowd/against_busy", at_least=1),
    *_flat("Qwen3-Omni", "qwen3-omni-flatness"),
    Target("Qwen3-Omni, thinker's experts hit / if even", "experts/thinker/evenness"),
    Target("Qwen3-Omni, talker's experts hit / if even", "experts/talker/evenness"),
    Target("Qwen3-Omni, speed / Transformers'", "qwen3-omni-peer/speedup"),
    Target("Qwen2.5-Omni, speed / Transformers'", "qwen2.5-omni-peer/speedup", at_least=8),
    Target("Qwen2.5-Omni, at 640 clients / at 64", "qwen2.5-omni-crowd/against_busy", at_least=1),
    *_flat("Qwen2.5-Omni", "qwen2.5-omni-flatness", most=None),
    Target("Qwen2.5-Omni, frame's time less attention", "qwen2.5-omni-attention/time_growth", at_most=1.1),
    Target("CPU runner, speed / Transformers'", "runner/ratio", at_least=1),
    Target("Cascade, first audio / end of text", "cascade/audio_against_text", at_most=1),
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
