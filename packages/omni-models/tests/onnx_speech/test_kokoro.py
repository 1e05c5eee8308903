"""Trained Kokoro, judged by a recogniser."""

import numpy as np
import pytest
import soxr

from omni_core import ConfigError, Deployment, SamplingParams
from omni_core.request import Request, Speech
from omni_models.kokoro import family
from omni_models.kokoro.voices import LANGUAGES
from testing.checkpoints import kokoro
from testing.harness import stages
from testing.media.words import transcribe, word_error_rate

VOICES = ["af_heart", "bm_george", "ef_dora", "ff_siwis", "hf_alpha", "if_sara", "pf_dora", "jf_alpha"]
RATE = 24000


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return stages.Chain(kokoro.assemble(tmp_path_factory.mktemp("kokoro"), VOICES), Deployment())


def speak(model, text, **fields):
    return model.answer(Request(sampling=[SamplingParams()], speech=Speech(text=text, **fields)))[2]


def pitch(samples):
    """The median, in Hz, over the louder half of the frames."""
    low = soxr.resample(samples, RATE, 8000)
    frames = low[: len(low) // 400 * 400].reshape(-1, 400)
    loud = frames[frames.std(1) > np.median(frames.std(1))]
    return np.median([8000 / (20 + np.correlate(one, one, "full")[419:520].argmax()) for one in loud])


def test_two_voices_are_understood_and_are_a_womans_and_a_mans(model):
    text = "Dr. Lee paid $12 for the **yellow** boat."
    woman, man = speak(model, text), speak(model, text, voice="BM_George")
    for sound in (woman, man):
        assert word_error_rate(text, transcribe(sound, RATE)) < 0.15
        assert np.abs(sound[: RATE // 8]).max() > 0.02, "it begins with silence"
    assert pitch(woman) > 1.2 * pitch(man)


def test_each_language_has_phonemes_of_its_own(model, monkeypatch):
    given = []
    speaker = model.stages["speaker"]._model
    monkeypatch.setattr(
        speaker, "_pass", lambda phonemes, _: given.append(phonemes) or np.ones(9, np.float32)
    )
    for _, names in LANGUAGES.values():
        speak(model, "14", language=names[1])
    assert len(set(given)) == len(LANGUAGES) and model.pipeline.voices == tuple(VOICES[:-1])


@pytest.mark.parametrize(
    ("size", "words"), [(None, "no Kokoro voice"), (1000, "not float32"), (1024, "no onnx")]
)
def test_a_folder_that_lacks_a_part_is_refused(tmp_path, size, words):
    (tmp_path / "voices").mkdir()
    if size:
        (tmp_path / "voices/af_heart.bin").write_bytes(bytes(size))
    with pytest.raises(ConfigError, match=words):
        family.fetch(str(tmp_path), Deployment())
