"""The helpers that vLLM-Omni's scripts import: argument parsers and media readers. No engine starts."""

import argparse
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import omni_entrypoints
from omni_core import ConfigError
from omni_entrypoints import (
    AsyncOmni,
    FlexibleArgumentParser,
    Omni,
    TrackingArgumentParser,
    convert_image_mode,
    load_audio,
    nullify_stage_engine_defaults,
    video_to_ndarrays,
)
from omni_entrypoints.config.options import translate
from omni_models.qwen3_tts.config import read
from omni_models.qwen3_tts.speaker import SpeakerEncoder
from testing.checkpoints import tiny_tts
from testing.harness.serving import tones, wav_bytes
from testing.media.media_files import encoded


@pytest.fixture(autouse=True)
def no_parser_is_known(monkeypatch):
    monkeypatch.setattr("omni_entrypoints.config.cli_args._script_arguments", set())


@pytest.fixture(params=[Omni, AsyncOmni])
def engine(request):
    """The class, with a constructor that only keeps its arguments."""

    class Recorded(request.param):
        def __init__(self, **keywords):
            self.keywords = keywords

    return Recorded


def with_flags(parser):
    parser.add_argument("--model", default="tts")
    parser.add_argument("--query-type", "-q", default="text")
    parser.add_argument("--output_dir", default="out")
    parser.add_argument("--max-num-seqs", type=int, default=4)
    parser.add_argument("--init-timeout", type=int, default=30)
    parser.add_argument("--quantization-config")
    return parser


def test_every_exported_name_imports():
    assert all(getattr(omni_entrypoints, name) for name in (*omni_entrypoints.__all__, "__version__"))
    assert omni_entrypoints.OmniTokensPrompt(prompt_token_ids=[1]) == {"prompt_token_ids": [1]}


def test_dashes_and_underscores_are_alike_in_flags_but_not_in_values():
    args = with_flags(FlexibleArgumentParser()).parse_args(["--query_type=a_b", "--output-dir", "c_d"])
    assert (args.query_type, args.output_dir) == ("a_b", "c_d")


def test_from_cli_args_takes_the_engines_arguments_of_a_plain_namespace(engine):
    args = with_flags(argparse.ArgumentParser()).parse_args([])
    assert engine.from_cli_args(args).keywords == {"model": "tts", "max_num_seqs": 4, "init_timeout": 30}
    changed = engine.from_cli_args(args, model="other", max_num_seqs=2).keywords
    assert changed == {"model": "other", "max_num_seqs": 2, "init_timeout": 30}


@pytest.mark.parametrize(("words", "taken"), [([], None), (["--max-num-seqs=4"], 4), (["--max-num", "5"], 5)])
def test_a_default_does_not_override_a_file_but_a_typed_flag_does(engine, monkeypatch, words, taken):
    monkeypatch.setattr(sys, "argv", ["script.py", *words])
    plain, tracking, nullified = map(
        with_flags, (argparse.ArgumentParser(), TrackingArgumentParser(), argparse.ArgumentParser())
    )
    nullify_stage_engine_defaults(nullified)
    for started in (
        engine.from_cli_args(plain.parse_args(), parser=plain),
        engine.from_cli_args(tracking.parse_args()),
        engine.from_cli_args(nullified.parse_args()),
    ):
        assert (started.keywords["model"], started.keywords.get("max_num_seqs")) == ("tts", taken)


def test_all_arguments_of_a_known_parser_are_taken_and_nothing_else_is_let_through():
    parser = with_flags(argparse.ArgumentParser())
    with pytest.raises(ConfigError, match=r"'query_type', 'output_dir'.*from_cli_args"):
        translate(vars(parser.parse_args([])))
    nullify_stage_engine_defaults(parser)
    assert translate(vars(parser.parse_args([])))[0].init_timeout == 30
    with pytest.raises(ConfigError, match="'max_num_seq'"):
        translate(vars(parser.parse_args([])) | {"max_num_seq": 1})
    deployment, _ = translate(vars(parser.parse_args(["--quantization-config", "fp8"])))
    assert deployment.options("thinker", 0).quantization == "fp8"
    with pytest.raises(ConfigError, match="'output_dir'"):
        translate({"output_dir": "out"})


def test_audio_loads_at_the_rate_asked_for(tmp_path):
    (path := tmp_path / "clip.wav").write_bytes(wav_bytes(tones(1, 44100), 44100))
    for asked, rate in ((16000, 16000), (None, 44100)):
        samples, given = load_audio(path, sr=asked)
        assert (samples.shape, samples.dtype, given) == ((rate,), np.float32, rate)
        assert np.abs(np.fft.rfft(samples)).argmax() == 220
    path.write_bytes(b"no sound")
    with pytest.raises(ValueError, match=r"clip\.wav.*not readable"):
        load_audio(str(path))


def test_video_frames_are_evenly_spaced(tmp_path):
    (path := tmp_path / "clip.mp4").write_bytes(
        encoded([np.full((32, 48, 3), 25 * n, "u1") for n in range(10)])
    )
    for count, expected in ((4, [0, 3, 6, 9]), (-1, range(10)), (16, range(10))):
        frames = video_to_ndarrays(str(path), count)
        assert frames.shape[1:] == (32, 48, 3)
        assert (frames.mean((1, 2, 3)) / 25).round().tolist() == list(expected)


FORK_AFTER_READING = """
import multiprocessing, sys, threading
from omni_entrypoints import video_to_ndarrays

video_to_ndarrays(sys.argv[1])
child = multiprocessing.get_context("fork").Process(daemon=True)
(thread := threading.Thread(target=child.start)).start()
thread.join()
child.join(10)
child.kill()
sys.exit(child.exitcode != 0)
"""


def test_a_script_can_fork_after_reading_a_video(tmp_path):
    (path := tmp_path / "clip.mp4").write_bytes(encoded([np.zeros((32, 48, 3), "u1")] * 2))
    subprocess.run([sys.executable, "-c", FORK_AFTER_READING, path], check=True, timeout=120)


def test_a_transparent_image_turns_white():
    assert convert_image_mode(Image.new("RGBA", (1, 1)), "RGB").getpixel((0, 0)) == (255, 255, 255)


def test_a_diffusion_checkpoint_must_name_its_pipeline(tmp_path):
    (tmp_path / "model_index.json").write_text("{}")
    with pytest.raises(ConfigError, match="has no _class_name"):
        Omni(tmp_path)


def test_the_speaker_encoder_alone_gives_the_engines_embedding(tmp_path):
    folder = tiny_tts.write(tmp_path, "base")
    own = SpeakerEncoder(read(folder).model.speaker_encoder_config)
    own.derive()
    config = omni_entrypoints.Qwen3TTSConfig.from_pretrained(folder)
    alone = omni_entrypoints.Qwen3TTSSpeakerEncoder(config.speaker_encoder_config)
    alone.load_state_dict(own.state_dict())
    samples = torch.randn(24000, generator=torch.Generator().manual_seed(0))
    padded = torch.nn.functional.pad(samples[None], (384, 384), mode="reflect")
    spectrum = torch.stft(
        padded, 1024, 256, window=torch.hann_window(1024), center=False, return_complex=True
    )
    filters = omni_entrypoints.mel_filter_bank(sr=24000, n_fft=1024, n_mels=128, fmin=0, fmax=12000)
    torch.testing.assert_close(alone((filters @ spectrum.abs()).log().mT)[0], own(samples))
