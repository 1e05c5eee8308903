"""The cascade with its trained weights, through each front."""

import asyncio

import pytest

from omni_entrypoints import Omni, SamplingParams
from testing.harness.inspection import as_async
from testing.harness.serving import read_wav, run
from testing.media.encoded import encoded
from testing.media.words import transcribe, word_error_rate

QUESTION = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}


@pytest.fixture(scope="module")
def omni():
    with Omni() as omni:
        yield omni


def test_the_first_command_answers_aloud(tmp_path):
    result = run("chat", "Why is the sky blue?", "-o", "answer.wav", cwd=tmp_path, timeout=580)
    assert result.returncode == 0, result.stderr
    samples, rate = read_wav((tmp_path / "answer.wav").read_bytes())
    assert len(result.stdout.split()) >= 5
    assert word_error_rate(result.stdout, transcribe(samples / 32768, rate)) < 0.15


@pytest.mark.full
def test_chat_answers_a_spoken_question(omni, tmp_path):
    [spoken] = omni.generate({"additional_information": {"text": "What is the capital of France?"}})
    assert spoken.outputs[0].finish_reason == "stop"
    question = tmp_path / "question.mp3"
    question.write_bytes(encoded("mp3", spoken.multimodal_output["audio"].numpy()))
    result = run("chat", "--audio", question, "-o", tmp_path / "answer.wav", timeout=580)
    assert "Paris" in result.stdout, result.stderr
    assert len(read_wav((tmp_path / "answer.wav").read_bytes())[0]) > 12000


@pytest.mark.full
def test_text_and_audio_are_separate_outputs(omni):
    text, audio, alone = omni.generate([QUESTION, QUESTION | {"modalities": ["text"]}])
    kinds = [(output.stage_id, output.final_output_type) for output in (text, audio, alone)]
    assert kinds == [(0, "text"), (1, "audio"), (0, "text")]
    assert text.request_id == audio.request_id != alone.request_id
    assert "Paris" in text.outputs[0].text == alone.outputs[0].text
    assert len(audio.multimodal_output["audio"]) > 12000
    assert text.metrics["stages"].keys() == {0, 1} and alone.metrics["stages"].keys() == {0}


@pytest.mark.full
def test_streamed_text_is_cumulative_unless_deltas_are_asked_for(omni):
    async def texts(kind):
        params = SamplingParams(max_tokens=6, output_kind=kind)
        outputs = as_async(omni).generate(QUESTION, params, output_modalities=["text"])
        return [output.outputs[0].text async for output in outputs]

    growing, deltas = asyncio.run(texts(None)), asyncio.run(texts("DELTA"))
    assert len(deltas) > 2 and "".join(deltas) == growing[-1]
    assert all(growing[-1].startswith(text) for text in growing)
