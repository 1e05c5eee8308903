"""A request chooses among the voices of the cascade's speaker, on each route."""

import base64
import json
from pathlib import Path

import numpy as np
import pytest

from omni_core import ConfigError
from omni_entrypoints import Omni
from omni_models.piper.voices import fetch_voice
from testing.checkpoints import tiny_tts
from testing.harness.realtime_client import connected, said, sound
from testing.harness.serving import attached, wav_bytes
from testing.media.babble import RATE, babble

WHISPER, SMOL = "openai/whisper-tiny", "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
WOMAN, MAN = "en_US-ljspeech-medium", "en_US-john-medium"
TOKENS = 3


def samples(pcm):
    return np.frombuffer(pcm, "<i2") / 32768


def read(http, text, **fields):
    reply = http.post("/v1/audio/speech", json={"input": text, "response_format": "pcm", **fields})
    assert reply.is_success, reply.text
    return samples(reply.content)


def chat(http, **audio):
    body = {"messages": QUESTION, "max_tokens": TOKENS, "audio": {"format": "pcm16", **audio}}
    return http.post("/v1/chat/completions", json=body)


def answer(http, **audio):
    reply = chat(http, **audio)
    assert reply.is_success, reply.text
    spoken = reply.json()["choices"][0]["message"]["audio"]
    return spoken["transcript"], samples(base64.b64decode(spoken["data"]))


def live(http, voice):
    with connected(http) as talk:
        talk.update(audio={"output": {"voice": voice}})
        talk.write(QUESTION[0]["content"])
        events = talk.respond(max_output_tokens=TOKENS)
    return said(events), samples(sound(events))


def save(http, name, seconds, **fields):
    clip = wav_bytes((32767 * babble(seconds)).astype(np.int16)[:, None], RATE)
    form = {"name": name, "consent": "yes", **fields}
    assert http.post("/v1/audio/voices", data=form, files={"audio_sample": ("a.wav", clip)}).is_success


def contents(folder):
    """Another fingerprint of the encoder would add a file."""
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def same(one, other):
    return one.shape == other.shape and np.abs(one - other).max() < 1e-3


@pytest.fixture(scope="module")
def piper(tmp_path_factory):
    """Two English voices, and one whose config says that it is German."""
    german, source = tmp_path_factory.mktemp("voice") / "anna.onnx", fetch_voice(WOMAN)
    german.symlink_to(source)
    changes = {"language": {"code": "de_DE", "name_english": "German"}, "espeak": {"voice": "de"}}
    Path(f"{german}.json").write_text(json.dumps(json.loads(Path(f"{source}.json").read_text()) | changes))
    parts = {"listener": WHISPER, "thinker": SMOL, "speaker": [WOMAN, german, MAN]}
    with Omni(**parts, device="cpu") as omni, attached(omni, "cascade") as http:
        yield http


def test_a_name_or_a_language_chooses_a_piper_voice(piper):
    woman, man, german = (read(piper, "14", voice=voice) for voice in (WOMAN, MAN, "Anna"))
    assert len({len(woman), len(man), len(german)}) == 3
    for fields, expected in [
        ({}, woman),
        ({"voice": "alloy"}, woman),
        ({"voice": "ash"}, man),
        ({"language": "de"}, german),
        ({"voice": "ash", "language": "en-US"}, man),
        ({"voice": "ash", "language": "German"}, german),
    ]:
        assert same(read(piper, "14", **fields), expected), fields
    assert {WOMAN, MAN, "anna"} < set(piper.get("/v1/audio/voices").json()["voices"])


def test_an_answer_is_in_the_voice_that_was_chosen(piper):
    for (text, heard), voice in [
        (answer(piper, voice="ash"), MAN),
        (answer(piper, voice="alloy", language="German"), "anna"),
        (live(piper, MAN), MAN),
    ]:
        assert same(heard, read(piper, text, voice=voice)), (text, voice)


@pytest.mark.parametrize(
    ("audio", "param", "words"),
    [
        ({"voice": "ryan"}, "voice", f"default, {WOMAN}, anna, {MAN}"),
        ({"voice": MAN, "language": "German"}, "language", "does not speak"),
        ({"voice": "alloy", "language": "Thai"}, "language", "English.*German"),
        ({"voice": "alloy", "instructions": "Whisper."}, "instructions", "Piper has no"),
    ],
)
def test_what_no_voice_can_do_is_refused(piper, audio, param, words):
    error = chat(piper, **audio).json()["error"]
    assert error["param"] == param and all(word in error["message"] for word in words.split(".*"))


def test_qwen3_tts_answers_in_a_voice_that_it_saved_alone_as_it_reads_that_text(tmp_path):
    greedy = {"temperature": 0.0, "max_tokens": 20, "ignore_eos": True}
    random = {"load_format": "dummy"}
    overrides = {"1": random | {"default_sampling_params": greedy}, "2": random, "speaker_encoder": random}
    overrides["thinker"] = {"process": True}  # Its text crosses to another worker, past the encoder.
    model, voices = tiny_tts.write(tmp_path / "model", "base"), tmp_path / "voices"
    settings = {"custom_voice_dir": str(voices), "device": "cpu"}
    with (
        Omni(model, stage_overrides={"0": overrides["1"]}, **random, **settings) as omni,
        attached(omni, "tts") as http,
    ):
        save(http, "anna", 1, ref_text="Hi.")
        alone, files = read(http, "Good day.", voice="anna"), contents(voices)
    parts = {"listener": WHISPER, "thinker": SMOL, "speaker": model}
    with Omni(**parts, stage_overrides=overrides, **settings) as omni, attached(omni, "cascade") as http:
        assert [spec.name for spec in omni._engine.pipeline.numbered] == ["thinker", "speaker", "code2wav"]
        assert same(read(http, "Good day.", voice="anna"), alone) and contents(voices) == files
        assert "saved voices are 'anna'" in chat(http, voice="alloy").json()["error"]["message"]
        text, heard = live(http, "anna")
        assert same(heard, read(http, text, voice="anna"))
        save(http, "default", 2)
        (text, anna), (_, default) = answer(http, voice="anna"), answer(http, voice="alloy")
        assert same(anna, read(http, text, voice="anna")) and not same(anna, default)
        assert not same(anna, read(http, text, voice="anna", extra_params={"temperature": 1.0}))
        written, spoken = omni.generate("What is the capital of France?", {"max_tokens": TOKENS})
        assert written.outputs[0].text and same(spoken.multimodal_output["audio"].numpy(), default)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"model": SMOL, "speaker": "ryan"}, "part of the model 'cascade'.*`voice`"),
        ({"speaker": MAN, "stage_overrides": {"1": {"model": WOMAN}}}, "both name the model"),
        ({"thinker": ""}, "thinker must be a model's name"),
    ],
)
def test_a_part_that_is_named_in_vain_is_refused(keywords, words):
    with pytest.raises(ConfigError, match=words):
        Omni(**keywords)
