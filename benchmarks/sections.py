"""The sections, in the order in which they run. Neighbours that name the same server share one start."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from benchmarks.setting import (
    CASCADE,
    KLEIN,
    OMNI_FP8,
    OMNI_INT4,
    QWEN2_5_OMNI,
    QWEN3_ASR,
    QWEN3_OMNI,
    TTS,
    TTS_BASE,
    TTS_FP8,
    VOICE_AGENT,
    Quantized,
)


@dataclass(frozen=True)
class Section:
    name: str
    function: str
    """A function that takes the `Run`, and the `Server` if the section names one, and gives `Rows`."""
    about: str
    server: str | Quantized | None = None
    needs: tuple[str, ...] = ()
    """Earlier sections whose figures it reads."""
    imports: str | None = None
    """A module that a machine may lack, which is better found out before a server has started."""
    groups: tuple[str, ...] = ("gpu",)
    seconds: float = 240
    """Its deadline, which a shared server's start is not part of."""


def _headline(name: str, function: str, about: str, server: str, *needs: str, **more: Any) -> Section:
    return Section(name, function, about, server, needs, groups=("gpu", "headline"), **more)


def _asking(name: str, model: str) -> list[Section]:
    return [
        _headline(f"{name}-spoken", ".questions:spoken", "a spoken question; the server's first", model),
        _headline(f"{name}-text", ".questions:written", "a written question", model),
        _headline(f"{name}-spoken-16", ".questions:spoken_by_some", "spoken questions, 16 clients", model),
    ]


def _answering(name: str, model: str) -> list[Section]:
    return [
        Section(f"{name}-flatness", ".chat:flatness", "from 30 s of speech to 5 minutes", model),
        Section(name, ".chat:loads", "one client, 16 and 64", model),
        Section(f"{name}-crowd", ".chat:crowd", "640 clients", model, (name,)),
    ]


def _smaller(name: str, function: str, about: str, server: Quantized) -> Section:
    return Section(name, function, about, server, groups=("gpu", "quantized"))


# A server learns from its load how much to admit, so lighter loads come first.
SECTIONS = [
    _headline("single", ".speech:single", "Qwen3-TTS, one client", TTS),
    Section("flatness", ".speech:flatness", "time and host memory from 30 s of speech to 5 minutes", TTS),
    Section("rate", ".speech:rate", "20 requests a second", TTS),
    _headline("pcm", ".formats:pcm", "64 and 256 clients", TTS),
    _headline("mp3", ".formats:mp3", "the same as mp3", TTS, "pcm"),
    _headline("opus", ".formats:opus", "the same as opus", TTS, "pcm"),
    _headline("8khz", ".formats:narrowband", "64 clients at 8 kHz", TTS, "pcm"),
    _headline("speed", ".formats:faster", "64 clients at speed 1.25", TTS, "pcm"),
    _headline("peak", ".formats:peak", "the most throughput with no underrun", TTS, "pcm"),
    _headline("chapter", ".formats:chapter", "3,000 words in one request", TTS),
    _headline("chapter-mp3", ".formats:chapter_mp3", "the same as mp3", TTS),
    Section("sweep", ".speech:sweep", "1 to 640 clients", TTS, seconds=300),
    Section("front", ".speech:front", "a frame's time as served, and the front's part", TTS),
    Section("listeners", ".speech:listeners", "the most listeners with no underrun", TTS, ("sweep",)),
    Section("overload", ".speech:overload", "twice as many, for a minute", TTS, ("sweep", "listeners")),
    Section("start", ".speech:start", "start to ready, with warm caches"),
    Section("profile", ".frame:split", "a frame's parts against their limits; kernels", needs=("front",)),
    Section("faster-qwen3-tts", ".speech:faster_qwen3_tts", "a peer", imports="faster_qwen3_tts"),
    Section("small-card", ".speech:small_card", "8 clients within 8 GB"),
    Section("lora", ".lora:voices", "64 clients with 8 LoRA voices"),
    Section("lora-profile", ".lora:profile", "a frame's kernels, with and without them"),
    Section("voices", ".cloning:saved_voices", "200 saved voices", TTS_BASE, ("single",), "av"),
    _headline("clips", ".cloning:new_clips", "a new 10 s clip in each request", TTS_BASE, imports="av"),
    *_asking("qwen3-omni", QWEN3_OMNI),
    _headline("qwen3-omni-image", ".questions:image", "a 1280 x 720 image", QWEN3_OMNI),
    _headline("qwen3-omni-video", ".questions:video", "10 s of 720p video", QWEN3_OMNI),
    _headline(
        "qwen3-omni-spoken-64", ".questions:spoken_by_many", "spoken questions, 64 clients", QWEN3_OMNI
    ),
    _headline("qwen3-omni-clips", ".questions:long_clips", "30 s clips to 100 tokens of text", QWEN3_OMNI),
    _headline("live-1", ".questions:one_call", "a live call to Qwen3-Omni", QWEN3_OMNI),
    _headline("live-32", ".questions:some_calls", "32 live calls", QWEN3_OMNI),
    _headline("live-turns", ".turn_taking:by_meaning", "64 callers with semantic_vad", QWEN3_OMNI),
    _headline("live-128", ".questions:many_calls", "128 live calls", QWEN3_OMNI),
    _headline("qwen3-omni-context", ".questions:context", "its context and its KV cache", QWEN3_OMNI),
    Section("qwen3-omni-memory", ".questions:largest_images", "two of the largest images", QWEN3_OMNI),
    *_answering("qwen3-omni", QWEN3_OMNI),
    Section("qwen3-omni-peer", ".chat:qwen3_omni_transformers", "Transformers", needs=("qwen3-omni",)),
    Section("experts", ".experts:reached", "how evenly its experts are hit"),
    *_asking("qwen2.5-omni", QWEN2_5_OMNI),
    *_answering("qwen2.5-omni", QWEN2_5_OMNI),
    Section("qwen2.5-omni-peer", ".chat:qwen2_5_omni_transformers", "Transformers", needs=("qwen2.5-omni",)),
    Section(
        "qwen2.5-omni-attention", ".attention:subtracted", "its growth", needs=("qwen2.5-omni-flatness",)
    ),
    _smaller("int4-text", ".questions:written", "Qwen3-Omni in int4 and fp8, a written question", OMNI_INT4),
    _smaller("int4-32gb", ".quantized:omni_on_a_small_card", "16 live calls and its context", OMNI_INT4),
    _smaller("fp8-spoken-64", ".quantized:spoken_by_many", "Qwen3-Omni in fp8, 64 clients", OMNI_FP8),
    _smaller("fp8-live-128", ".questions:many_calls", "the same, 128 live calls", OMNI_FP8),
    _smaller("fp8-tts", ".quantized:tts_on_a_small_card", "Qwen3-TTS in fp8, 1 and 8 clients", TTS_FP8),
    _headline("live-cascade", ".turn_taking:by_meaning", "64 callers with semantic_vad", VOICE_AGENT),
    _headline("qwen3-asr", ".short_clips:heard", "clips of 5 s to 16 tokens each", QWEN3_ASR),
    Section("whisper", ".whisper:long_file", "large-v3-turbo on 30 minutes", groups=("gpu", "headline")),
    _headline(
        "images", ".images:against_direct_calls", "FLUX.2-klein 4B, and diffusers", KLEIN, imports="diffusers"
    ),
    Section("constrained", ".constrained:costs", "grammars and other sampling options on a 4B thinker"),
    Section("eager", ".speech:eager", "a seeded reply, against --enforce-eager's", needs=("single",)),
    Section("sleep", ".sleep:cycles", "what a sleep frees, and how fast Qwen3-TTS wakes", seconds=300),
    Section(
        "runner", ".runner:against_transformers", "SmolLM2, and Transformers", groups=("cpu",), seconds=900
    ),
    Section("perplexity", ".perplexity:by_option", "SmolLM2 in fp8 and int4", groups=("cpu",), seconds=900),
    Section(
        "faster-whisper",
        ".whisper:against_faster_whisper",
        "trained Whisper base, and a peer",
        imports="faster_whisper",
        groups=("peer",),
        seconds=1800,
    ),
    Section("cascade", ".chat:cascade", "first audio against the text's end", CASCADE, groups=("cpu",)),
    Section(
        "long-recording",
        ".long_recording:short_and_long",
        "Whisper base on 3 and 30 minutes of known sentences",
        groups=("cpu",),
        seconds=1800,
    ),
    Section(
        "cascade-turns",
        ".turn_taking:default_cascade",
        "last word to first audio, and an old commit's",
        imports="fastapi",
        groups=("peer",),
        seconds=900,
    ),
    Section("interruption", ".realtime:interruption", "speech stops a realtime answer", groups=("cpu",)),
]


def choose(names: Collection[str], done: Collection[str] = ()) -> list[Section]:
    """The sections or groups named, or all, with those that they need."""
    wanted = {s.name for s in SECTIONS if not names or {s.name, *s.groups} & set(names)}.difference(done)
    for section in reversed(SECTIONS):
        if section.name in wanted:
            wanted |= set(section.needs).difference(done)
    return [section for section in SECTIONS if section.name in wanted]
