"""Run by `nox -s family`, which installs the example and names its folder in PYTHONPATH."""

import os
import re
import tomllib
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
import wav2vec2_family
from packaging.requirements import Requirement

from omni_core import ConfigError
from omni_core.hub import fetch
from omni_entrypoints import Omni
from testing.harness import serving

MODEL = "facebook/wav2vec2-base-960h"
SENTENCE = "The children walked home through the rain."
HEARD = "THE CHILDREN WALKED HOME THROUGH THE RAIN"
EXAMPLE = Path(__file__).parents[1]
GUIDE = EXAMPLE.parents[1] / "docs/guide/new-family.md"


@pytest.fixture(scope="module")
def question(tmp_path_factory):
    """A WAV file at 22,050 Hz, which is not the model's rate."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(Path(fetch("rhasspy/piper-voices", [name, f"{name}.json"]), name))
    [chunk] = voice.synthesize(SENTENCE, SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0))
    path = tmp_path_factory.mktemp("sound") / "question.wav"
    path.write_bytes(serving.wav_bytes(chunk.audio_int16_array[:, None], chunk.sample_rate))
    return path


def block(kind, number=0):
    return re.findall(rf"```{kind}\n(.*?)```", GUIDE.read_text(), re.S)[number]


def test_the_guides_script(question, monkeypatch, capsys):
    monkeypatch.chdir(question.parent)
    exec(block("python", 1), {})
    assert capsys.readouterr().out.splitlines()[-1] == HEARD


def test_a_chat_template_is_refused():
    with pytest.raises(ConfigError, match="does not chat"):
        Omni(MODEL, chat_template="{{ messages }}", load_format="dummy")


def test_python_refuses_bad_requests_and_wakes_from_sleep(question):
    heard = {"multi_modal_data": {"audio": str(question)}}
    with Omni(MODEL) as omni:
        for prompt, cause in [
            (heard | {"prompt": "Who speaks?"}, "no use for prompt"),
            (heard | {"temperature": 0.7}, "no use for temperature"),
            (heard | {"modalities": ["audio"]}, "only writes text"),
            ({"multi_modal_data": {"audio": (np.zeros(61 * 8000, np.float32), 8000)}}, "to 60 seconds"),
            ({"multi_modal_data": {"audio": [str(question)] * 2}}, "one clip"),
        ]:
            assert cause in omni.generate(prompt)[0].error
        omni.sleep(level=2)
        omni.wake_up()
        assert [output.outputs[0].text for output in omni.generate([heard] * 2)] == [HEARD] * 2


def test_the_server(question, tmp_path):
    with serving.launched(tmp_path, MODEL) as server:
        http, files = server.wait_ready().http, {"file": question.read_bytes()}
        assert http.post("/v1/audio/transcriptions", files=files).raise_for_status().json()["text"] == HEARD
        refused = http.post("/v1/audio/transcriptions", files=files, data={"language": "fr"})
        assert "no use for language" in serving.refusal(refused)
        chat = {"messages": [{"role": "user", "content": "Hello."}]}
        assert "no use for messages" in serving.refusal(http.post("/v1/chat/completions", json=chat))
        assert serving.refusal(server.speak({"input": "Hello."}))
        assert "no tokenizer" in serving.refusal(http.post("/tokenize", json={"prompt": "Hello."}))
        assert [card["id"] for card in http.get("/v1/models").json()["data"]] == [MODEL]


def test_without_the_package_the_architecture_is_refused():
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = serving.run("serve", MODEL, "--port", 0, env=environment, timeout=120)
    assert result.returncode and "wav2vec2" in result.stderr and "no installed family" in result.stderr


def test_it_is_short_and_is_the_guides():
    installed = Path(wav2vec2_family.__file__)
    assert installed.parent != EXAMPLE
    assert [str(f) for f in metadata.files("wav2vec2-family") if f.suffix == ".py"] == [installed.name]
    assert len(installed.read_text().splitlines()) < 100
    assert block("python") == installed.read_text()
    assert block("toml") in (EXAMPLE / "pyproject.toml").read_text()


def test_its_requirements_are_met_and_omnis_come_from_this_source():
    sources = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["tool"]["uv"]["sources"]
    for wanted in map(Requirement, metadata.requires("wav2vec2-family")):
        assert metadata.version(wanted.name) in wanted.specifier
        if wanted.name.startswith("omni-"):
            assert (EXAMPLE / sources[wanted.name]["path"] / "pyproject.toml").is_file()
