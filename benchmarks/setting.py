"""What a run measures: the checkpoints, and the sizes of the workloads."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

TTS = "Qwen3-TTS-12Hz-1.7B-CustomVoice"
TTS_BASE = "Qwen3-TTS-12Hz-1.7B-Base"
QWEN3_OMNI = "Qwen3-Omni-30B-A3B-Instruct"
QWEN2_5_OMNI = "Qwen2.5-Omni-3B"
WHISPER_TURBO = "whisper-large-v3-turbo"
QWEN3_ASR = "Qwen3-ASR-1.7B"
KLEIN = "FLUX.2-klein-4B"
CASCADE = "cascade"
DEFAULT_CASCADE = "cascade with its default parts"
VOICE_AGENT = "cascade of Qwen3-ASR, a 4B thinker and Qwen3-TTS"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINED_WHISPER = "openai/whisper-base"
CASCADE_PARTS = {"thinker": {"model": SMOLLM2}, "listener": {"model": "openai/whisper-tiny"}}

FRAME_SECONDS, FRAME_SAMPLES = 0.08, 1920


@dataclass(frozen=True)
class Quantized:
    """A server with smaller weights, and otherwise default settings."""

    model: str
    quantization: str
    card_bytes: int | None = None
    """All the GPU memory that it finds free."""


OMNI_INT4 = Quantized(QWEN3_OMNI, "thinker=int4,talker=fp8", 32 * 10**9)
OMNI_FP8 = Quantized(QWEN3_OMNI, "fp8")
TTS_FP8 = Quantized(TTS, "fp8", 5 * 10**9)


@dataclass(frozen=True)
class Sizes:
    frames: int = 125
    """Frames in each reply, so ten seconds."""
    tokens: int = 32
    """Tokens in an Omni model's answer."""
    text_tokens: int = 64
    """Tokens in SmolLM2's answer."""
    requests: int = 16
    """Requests from a single client."""
    few: int = 6
    """The same, where a request is slow or its figure varies little."""
    busy: int = 64
    crowd: int = 256
    clients: tuple[int, ...] = (1, 8, 32, 64, 128, 256, 640)
    batches: tuple[int, ...] = (1, 64, 256)
    rate: float = 20
    seconds: float = 20
    """The length of an open loop. An overload lasts three times as long."""
    voices: int = 200
    clip_seconds: int = 10
    chapter_words: int = 3000
    recording_seconds: tuple[int, int] = (180, 1800)
    question_seconds: str = "3-7"
    picture: str = "1280x720"
    largest_picture: str = "4096x3072"
    turn_seconds: int = 4
    """How long a caller speaks, and then hears."""
    instruction_words: int = 300
    window: int = 375
    """Frames in one window of a long reply, so 30 s."""
    windows: int = 10
    small_cache: int = 4 << 30
    rounds: int = 10
    """Repeats of a measurement whose median is taken."""

    @property
    def turn_frames(self) -> int:
        return round(self.turn_seconds / FRAME_SECONDS)


FULL = Sizes()
QUICK = Sizes(
    frames=4,
    tokens=3,
    text_tokens=4,
    requests=2,
    few=2,
    busy=2,
    crowd=3,
    clients=(1, 2, 4),
    batches=(1, 3),
    rate=4,
    seconds=0.5,
    voices=3,
    clip_seconds=1,
    chapter_words=420,
    recording_seconds=(10, 20),
    question_seconds="1-2",
    picture="96x64",
    largest_picture="256x192",
    turn_seconds=1,
    instruction_words=10,
    window=36,
    windows=2,
    small_cache=1 << 24,
    rounds=2,
)


@dataclass(frozen=True)
class Run:
    device: str
    quick: bool
    checkpoints: Path | None
    scratch: Path
    log: Path
    serve_flags: tuple[str, ...] = ()
    speech: Path | None = None
    """A folder of WAV files, each of one turn of a caller."""
    figures: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The figures of the sections so far."""

    @property
    def sizes(self) -> Sizes:
        return QUICK if self.quick else FULL

    def folder(self, name: str) -> str:
        """A checkpoint's configs and tokenizer."""
        folder = self.scratch / name
        if folder.exists():
            return str(folder)
        if name == QWEN3_ASR:
            from testing.checkpoints import tiny_asr

            tiny_asr.describe(folder) if self.quick else tiny_asr.describe_full_size(folder, self.folder(TTS))
        elif name == KLEIN:
            from testing.checkpoints import tiny_diffusion

            if self.quick:
                tiny_diffusion.write(folder, "klein")
            else:
                tiny_diffusion.describe_klein_4b(folder, self.folder(TTS))
        elif name == WHISPER_TURBO:
            from testing.checkpoints import tiny_whisper

            tiny_whisper.write_configs(folder, *(() if self.quick else (tiny_whisper.TURBO, 50257, 100)))
        elif self.quick:
            _write_small(name, folder)
        elif self.checkpoints:
            if not (self.checkpoints / name).is_dir():
                raise FileNotFoundError(f"--checkpoints {self.checkpoints} has no folder {name}")
            for source in (self.checkpoints / "tokenizer", self.checkpoints / name):
                for file in filter(Path.is_file, source.rglob("*")):
                    _copy_unless_weights(file, folder / file.relative_to(source))
        else:
            from omni_core.hub import fetch

            folder.symlink_to(fetch(f"Qwen/{name}", ["*.json", "merges.txt"]))
        return str(folder)


def _copy_unless_weights(file: Path, target: Path) -> None:
    if file.suffix != ".safetensors":
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)


def _write_small(name: str, folder: Path) -> None:
    if name == QWEN3_OMNI:
        from testing.checkpoints import tiny_qwen3_omni

        tiny_qwen3_omni.write(folder, weights=False)
    elif name == QWEN2_5_OMNI:
        from testing.checkpoints import tiny_qwen2_5_omni

        tiny_qwen2_5_omni.describe(folder)
    else:
        from testing.checkpoints import tiny_tts

        tiny_tts.write(folder, "base" if name == TTS_BASE else "custom_voice")
