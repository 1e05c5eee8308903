"""The sections, in the order in which they run. Neighbours that name the same server share one start."""

from collections.abc import Collection
from dataclasses import dataclass

from benchmarks.setting import CASCADE, QWEN2_5_OMNI, QWEN3_OMNI, TTS, TTS_BASE


@dataclass(frozen=True)
class Section:
    name: str
    function: str
    """A function that takes the `Run`, and the `Server` if the section names one, and gives `Rows`."""
    about: str
    server: str | None = None
    needs: tuple[str, ...] = ()
    """Earlier sections whose figures it reads."""
    imports: str | None = None
    """A module that a machine may lack, which is better found out before a server has started."""
    group: str = "gpu"
    seconds: float = 240
    """Its deadline, which a shared server's start is not part of."""


def _answering(name: str, model: str) -> list[Section]:
    return [
        Section(f"{name}-flatness", ".chat:flatness", "from 30 s of speech to 5 minutes", model),
        Section(name, ".chat:loads", "one client, 16 and 64", model),
        Section(f"{name}-crowd", ".chat:crowd", "640 clients", model, (name,)),
    ]


# A server learns from its load how much to admit, so lighter loads come first.
SECTIONS = [
    Section("single", ".speech:single", "Qwen3-TTS, one client", TTS),
    Section("flatness", ".speech:flatness", "time and host memory from 30 s of speech to 5 minutes", TTS),
    Section("rate", ".speech:rate", "20 requests a second", TTS),
    Section("sweep", ".speech:sweep", "1 to 640 clients", TTS, seconds=300),
    Section("front", ".speech:front", "a frame's time as served, and the front's part", TTS),
    Section("listeners", ".speech:listeners", "the most listeners with no underrun", TTS, ("sweep",)),
    Section("overload", ".speech:overload", "twice as many, for a minute", TTS, ("sweep", "listeners")),
    Section("start", ".speech:start", "start to ready, with warm caches"),
    Section("profile", ".frame:split", "a frame's parts against their limits; kernels", needs=("front",)),
    Section("faster-qwen3-tts", ".speech:faster_qwen3_tts", "a peer", imports="faster_qwen3_tts"),
    Section("small-card", ".speech:small_card", "8 clients within 8 GB"),
    Section("voices", ".cloning:saved_voices", "200 saved voices", TTS_BASE, ("single",), "av"),
    Section("clips", ".cloning:new_clips", "a new 10 s clip in each request", TTS_BASE, imports="av"),
    *_answering("qwen3-omni", QWEN3_OMNI),
    Section("qwen3-omni-peer", ".chat:qwen3_omni_transformers", "Transformers", needs=("qwen3-omni",)),
    Section("experts", ".experts:reached", "how evenly its experts are hit"),
    *_answering("qwen2.5-omni", QWEN2_5_OMNI),
    Section("qwen2.5-omni-peer", ".chat:qwen2_5_omni_transformers", "Transformers", needs=("qwen2.5-omni",)),
    Section(
        "qwen2.5-omni-attention", ".attention:subtracted", "its growth", needs=("qwen2.5-omni-flatness",)
    ),
    Section("eager", ".speech:eager", "a seeded reply, against --enforce-eager's", needs=("single",)),
    Section("sleep", ".sleep:cycles", "what a sleep frees, and how fast Qwen3-TTS wakes", seconds=300),
    Section("runner", ".runner:against_transformers", "SmolLM2, and Transformers", group="cpu", seconds=900),
    Section("cascade", ".chat:cascade", "first audio against the text's end", CASCADE, group="cpu"),
    Section("interruption", ".realtime:interruption", "speech stops a realtime answer", group="cpu"),
]


def choose(names: Collection[str], done: Collection[str] = ()) -> list[Section]:
    """The sections or groups named, or all, with those that they need."""
    wanted = {s.name for s in SECTIONS if not names or s.name in names or s.group in names}.difference(done)
    for section in reversed(SECTIONS):
        if section.name in wanted:
            wanted |= set(section.needs).difference(done)
    return [section for section in SECTIONS if section.name in wanted]
