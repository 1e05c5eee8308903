"""Measure faster-qwen3-tts 0.5.4 on the workload of `omni bench speech`, with random bf16 weights.

    pip install --no-deps faster-qwen3-tts==0.5.4 qwen-tts-hf==0.1.1.post1
    python benchmarks/peer_faster_qwen3_tts.py FOLDER

It also needs a CUDA GPU, torch, torchaudio, transformers 5.17, einops and onnxruntime. FOLDER holds a
CustomVoice checkpoint's configs, vocab.json and merges.txt; weights are not read. The peer runs in this
process, so its figures include no HTTP. The last line printed is one JSON object.
"""

import argparse
import importlib.metadata
import inspect
import json
import os
import runpy
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

TEXTS = Path(__file__).resolve().parents[1] / "packages/omni-entrypoints/src/omni_entrypoints/bench/texts.py"
SAMPLE_RATE = 24000
FRAME_SAMPLES = 1920
STARTED = time.monotonic()


def log(message: str) -> None:
    print(f"[{time.monotonic() - STARTED:5.1f} s] {message}", file=sys.stderr, flush=True)


def import_peer() -> None:
    os.environ |= {"HF_HUB_OFFLINE": "1", "ORT_DISABLE_TELEMETRY": "1"}
    # Transformers must look for the audio libraries before the stubs are there, or it would use them.
    from transformers import AutoProcessor, MimiModel  # noqa: F401

    # Only reading and analysing reference audio uses these, and a preset voice has none.
    stubs = ("librosa", "librosa.filters", "soundfile", "sox")
    sys.modules.update({name: mock.MagicMock(__spec__=None) for name in stubs})
    import faster_qwen3_tts  # noqa: F401
    import qwen_tts  # noqa: F401

    for name in stubs:
        del sys.modules[name]


def random_model(folder: Path, device: str) -> Any:
    """What `Qwen3TTSModel.from_pretrained` gives the peer, without reading weights."""
    import torch
    from qwen_tts import Qwen3TTSModel, Qwen3TTSTokenizer
    from qwen_tts.core import Qwen3TTSTokenizerV2Config, Qwen3TTSTokenizerV2Model
    from qwen_tts.core.models import Qwen3TTSConfig, Qwen3TTSForConditionalGeneration, Qwen3TTSProcessor
    from transformers import AutoConfig

    AutoConfig.register("qwen3_tts", Qwen3TTSConfig)
    config = Qwen3TTSConfig.from_pretrained(folder)
    codec_config = Qwen3TTSTokenizerV2Config.from_pretrained(folder / "speech_tokenizer")
    # The peer's RoPE initialiser reads the attribute that Transformers 5 moved.
    codec_config.encoder_config.rope_theta = codec_config.encoder_config.rope_parameters["rope_theta"]
    torch.manual_seed(0)
    options = {"dtype": torch.bfloat16, "attn_implementation": "sdpa"}
    with torch.device(device):
        model = Qwen3TTSForConditionalGeneration._from_config(config, **options)
        codec = Qwen3TTSTokenizerV2Model._from_config(codec_config, **options)
    tokenizer = Qwen3TTSTokenizer()
    # `to` moves what a constructor made on the CPU in spite of the default device.
    tokenizer.model, tokenizer.config = codec.to(device).eval(), codec.config
    tokenizer.device = torch.device(device)
    model.to(device).eval().load_speech_tokenizer(tokenizer)
    model.load_generate_config(json.loads((folder / "generation_config.json").read_bytes()))
    return Qwen3TTSModel(model, Qwen3TTSProcessor.from_pretrained(folder), model.generate_config)


def load(folder: Path) -> Any:
    from faster_qwen3_tts import FasterQwen3TTS
    from qwen_tts import Qwen3TTSModel

    with mock.patch.object(Qwen3TTSModel, "from_pretrained", return_value=random_model(folder, "cuda")):
        peer = FasterQwen3TTS.from_pretrained(str(folder))
    log("built the model")
    peer.warmup()
    log("captured the graphs")
    return peer


def speak(peer: Any, text: str, frames: int, chunk_frames: int) -> dict[str, float]:
    """Time one request. Chunks arrive as NumPy arrays, so the GPU has finished each by then."""
    sent = time.perf_counter()
    stream = peer.generate_custom_voice_streaming(
        text, "vivian", "Auto", max_new_tokens=frames, min_new_tokens=frames, chunk_size=chunk_frames
    )
    chunks = [(time.perf_counter() - sent, len(audio)) for audio, _, _ in stream]
    samples = sum(size for _, size in chunks)
    if samples != frames * FRAME_SAMPLES:
        raise RuntimeError(f"Expected {frames * FRAME_SAMPLES} samples, got {samples}")
    return {
        "first_audio_ms": 1000 * chunks[0][0],
        "first_chunk_ms": 1000 * chunks[0][1] / SAMPLE_RATE,
        "rtf": chunks[-1][0] * SAMPLE_RATE / samples,
    }


def measure(
    peer: Any, texts: Iterator[str], frames: int, chunk_frames: int, requests: int, until: float
) -> Any:
    """Medians over `requests` requests; over fewer, but at least one, if the clock passes `until`."""
    # The vocoder's first call at each length is slow, so the request to discard is a whole one.
    log(f"{chunk_frames}-frame chunks, discarded: {speak(peer, next(texts), frames, chunk_frames)}")
    runs: list[dict[str, float]] = []
    while not runs or (len(runs) < requests and time.monotonic() < until):
        runs.append(speak(peer, next(texts), frames, chunk_frames))
        log(f"{chunk_frames}-frame chunks: {runs[-1]}")
    medians = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
    return {"chunk_frames": chunk_frames, "requests": len(runs), **medians}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--frames", type=int, default=125, help="frames in each request (125)")
    parser.add_argument("--requests", type=int, default=5, help="timed requests for each chunk size (5)")
    parser.add_argument("--seconds", type=float, default=90, help="time fewer requests to end by then (90)")
    arguments = parser.parse_args()
    if min(arguments.frames, arguments.requests) < 1:
        parser.error("--frames and --requests must be at least 1")
    needed = ("config.json", "generation_config.json", "speech_tokenizer/config.json")
    needed += ("tokenizer_config.json", "vocab.json", "merges.txt")
    if missing := [name for name in needed if not (arguments.folder / name).is_file()]:
        parser.error(f"{arguments.folder} lacks {', '.join(missing)}")

    import torch

    if not torch.cuda.is_available():
        parser.error("faster-qwen3-tts needs a CUDA GPU")
    import_peer()
    log("imported the peer")
    peer = load(arguments.folder)
    text = runpy.run_path(str(TEXTS))["text"]
    texts = (text(0, index) for index in range(sys.maxsize))
    default = inspect.signature(peer.generate_custom_voice_streaming).parameters["chunk_size"].default
    end = STARTED + arguments.seconds
    # One-frame chunks decode far more often, so they get the larger part of the time that is left.
    switch = time.monotonic() + (end - time.monotonic()) * 0.4
    report = {
        "system": f"faster-qwen3-tts {importlib.metadata.version('faster-qwen3-tts')}",
        "device": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "weights": "random, bf16",
        "frames": arguments.frames,
        "default_chunks": measure(peer, texts, arguments.frames, default, arguments.requests, switch),
        "one_frame_chunks": measure(peer, texts, arguments.frames, 1, arguments.requests, end),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
