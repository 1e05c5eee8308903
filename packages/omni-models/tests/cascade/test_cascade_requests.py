"""Which stages a cascade request walks, with what prompt, and what is refused."""

import shutil
import sys
from functools import cache

import msgspec
import numpy as np
import pytest

from omni_core import ConfigError, Deployment, InvalidRequestError, SamplingParams, StageOptions
from omni_core.request import Clip, Message, Part, Request, RgbImage, Speech, Tool, Video
from omni_models.cascade import family, parts
from omni_models.piper.voices import fetch_voice

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = f"<|im_start|>system\n{parts.SYSTEM_PROMPT}<|im_end|>\n"
USER, ANSWER = "<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"
TONE = Clip(np.sin(np.arange(8000, dtype=np.float32)), 8000)


def pipeline(**models):
    stages = {name: StageOptions(model=model) for name, model in ({"thinker": SMOL} | models).items()}
    deployment = Deployment(stages=stages)
    return family.pipeline(family.fetch("cascade", deployment), deployment)


@pytest.fixture(scope="module")
def processor():
    return pipeline().processor()


described = cache(pipeline)


def plan(processor, **fields):
    request = Request(**{"sampling": [parts.SAMPLING, SamplingParams()], **fields})
    described().check(request)
    return processor.plan(request, {"listener": 448, "thinker": 128, "speaker": 0})


@pytest.mark.parametrize(
    ("fields", "legs"),
    [
        ({"prompt": "Hi"}, {"thinker": True, "speaker": True}),
        ({"prompt": "Hi", "modalities": ["text"]}, {"thinker": True}),
        ({"prompt": "Hi", "modalities": ["audio"]}, {"thinker": False, "speaker": True}),
        ({"audio": [TONE]}, {"listener": False, "thinker": True, "speaker": True}),
        ({"speech": Speech(text="a" * 4096, voice="default", language="auto")}, {"speaker": True}),
        ({"speech": Speech(text="Hi", voice="EN_us-ljspeech-medium", language="english")}, {"speaker": True}),
    ],
)
def test_a_request_walks_only_the_stages_it_needs(processor, fields, legs):
    assert [(leg.stage, leg.output) for leg in plan(processor, **fields).legs] == list(legs.items())


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"prompt": "Why?"}, f"{SYSTEM}{USER}Why?{ANSWER}"),
        ({"prompt": "What is <filename>?"}, f"{SYSTEM}{USER}What is <filename>?{ANSWER}"),
        ({"prompt": f"{USER}Why?{ANSWER}"}, f"{USER}Why?{ANSWER}"),
        ({"messages": [Message("user", "Why?")]}, f"{SYSTEM}{USER}Why?{ANSWER}"),
        (
            {"messages": [Message("system", "Shout."), Message("user", "Why?")]},
            f"<|im_start|>system\nShout.<|im_end|>\n{USER}Why?{ANSWER}",
        ),
    ],
)
def test_prompts(processor, fields, text):
    assert processor.tokenizer.decode(plan(processor, **fields).prompt_token_ids) == text


@pytest.mark.parametrize(
    ("fields", "before"),
    [
        ({}, USER),
        ({"prompt": "Translate:"}, f"{USER}Translate:\n"),
        ({"messages": [Message("user", "Translate:")]}, f"{USER}Translate:\n"),
        ({"messages": [Message("user", [Part("audio"), Part("text", "Translate:")])]}, f"{USER}Translate:\n"),
        (
            {"messages": [Message("user", "Hi"), Message("assistant", "Yes?")]},
            f"{USER}Hi{ANSWER}Yes?<|im_end|>\n{USER}",
        ),
    ],
)
def test_the_transcript_goes_at_the_end_of_the_users_turn(processor, fields, before):
    assert plan(processor, audio=[TONE], **fields).legs[1].input.around == (SYSTEM + before, ANSWER)


def test_each_turn_gets_the_transcripts_of_its_own_clips(processor):
    turns = [Message("user", [Part("audio")]), Message("assistant", "Yes?"), Message("user", [Part("audio")])]
    input = plan(processor, audio=[TONE] * 3, messages=turns).legs[1].input
    assert input.around == (SYSTEM + USER, f"{ANSWER}Yes?<|im_end|>\n{USER}", " ", ANSWER)
    assert input.question_clips == [1, 2]


def speech(**fields):
    return {"speech": Speech(**{"text": "Hello", **fields})}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({}, "prompt", "empty"),
        ({"prompt": "Hi", "images": [RgbImage(np.zeros((4, 4, 3), np.uint8))]}, "image", "takes no image"),
        ({"prompt": "Hi", "videos": [Video(np.zeros((2, 4, 4, 3), np.uint8))]}, "video", "takes no video"),
        ({"prompt": "Hi", "mm_processor_kwargs": {"fps": 1}}, "mm_processor_kwargs", "reads no"),
        ({"messages": [Message("user", "Hi")], "tools": [Tool("f", {})]}, "tools", "no tool format"),
        ({"messages": [Message("tool", "Sun")]}, "messages", "no tool format"),
        ({"prompt": "Hi", "voice": "ryan"}, "voice", "voice"),
        ({"messages": [Message("user", [Part("audio")] * 2)], "audio": [TONE]}, "messages", "2 audio parts"),
        ({"prompt": " \n"}, "prompt", "empty"),
        ({"messages": []}, "messages", "empty"),
        ({"prompt": " a" * 200}, "prompt", "context of 128"),
        ({"prompt": " a" * 200, "audio": [TONE]}, "prompt", "context of 128"),
        ({"prompt": f"{USER}Why?{ANSWER}", "audio": [TONE]}, "prompt", "no place for the audio"),
        ({"prompt_token_ids": [1], "audio": [TONE]}, "prompt_token_ids", "no place for the audio"),
        ({"prompt": "Hi", "modalities": []}, "modalities", "text"),
        ({"audio": [TONE] * 9}, "audio", "9 clips.*8"),
        ({"audio": [Clip(np.tile(TONE.samples, 301), 8000)]}, "audio", "301.0 s.*300 s"),
        (speech(text=""), "input", "empty"),
        (speech(text=" ** ... "), "input", "no letter"),
        (speech(text="a" * 4097), "input", "4097.*4096"),
        (speech(text="Hi", ref_codes=np.zeros((2, 16), int)), "ref_codes", "has no ref_codes"),
        (speech(text="a\ud800"), "input", "Unicode"),
        (speech(voice="ryan"), "voice", "ryan.*en_US-ljspeech-medium"),
        (speech(voice=""), "voice", "Unknown voice"),
        (speech(language="German"), "language", "German.*English"),
        (speech() | {"prompt": "Hi"}, "prompt", "not both"),
        (speech() | {"audio": [TONE]}, "audio", "not both"),
        (speech() | {"modalities": ["text"]}, "modalities", "audio"),
        (
            speech() | {"sampling": [SamplingParams(temperature=0.7), SamplingParams()]},
            "temperature",
            "skips the thinker",
        ),
        ({"prompt": "Hi", "sampling": [parts.SAMPLING, SamplingParams(top_k=5)]}, "top_k", "Piper"),
    ],
)
def test_refusals(processor, fields, param, words):
    with pytest.raises(InvalidRequestError, match=words) as caught:
        plan(processor, **fields)
    assert caught.value.param == param


@pytest.mark.parametrize(
    "name",
    [
        field.name
        for field in msgspec.structs.fields(Speech)
        if field.name not in ("text", "voice", "language")
    ],
)
def test_every_other_speech_field_is_refused_by_name(processor, name):
    with pytest.raises(InvalidRequestError, match=name):
        plan(processor, **speech(**{name: TONE if name == "ref_audio" else 1}))


@pytest.mark.parametrize(
    ("stage", "refused", "served"),
    [
        ("listener", {"audio": [TONE]}, {"prompt": "Hi"}),
        ("thinker", {"prompt": "Hi"}, speech()),
        ("speaker", speech(), {"audio": [TONE]}),
        ("speaker", {"prompt": "Hi", "modalities": ["audio"]}, {"prompt": "Hi"}),
    ],
)
def test_a_part_left_out_refuses_only_the_requests_that_need_it(stage, refused, served):
    processor = pipeline(**{stage: "none"}).processor()
    assert stage not in [leg.stage for leg in plan(processor, **served).legs]
    with pytest.raises(InvalidRequestError, match=f"needs the {stage}"):
        plan(processor, **refused)


def test_without_piper_the_error_comes_before_any_download(monkeypatch):
    monkeypatch.setitem(sys.modules, "piper", None)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail("downloaded"))
    with pytest.raises(ConfigError, match=r'GPL-3.*pip install .*"\./packages/omni-models\[piper\]"'):
        pipeline()


def test_a_voice_from_a_file_goes_by_the_files_name(tmp_path):
    source = fetch_voice()
    (tmp_path / "Mine.ONNX").symlink_to(source)
    with pytest.raises(ConfigError, match=r"Mine\.ONNX\.json"):
        pipeline(speaker=str(tmp_path / "Mine.ONNX"))
    shutil.copyfile(f"{source}.json", tmp_path / "Mine.ONNX.json")
    assert pipeline(speaker=str(tmp_path / "Mine.ONNX")).voices == ("Mine",)


@pytest.mark.parametrize(
    ("models", "words"),
    [
        ({"speaker": "en_US-john-medium,john"}, "'john' is not a Piper voice"),
        ({"speaker": "en_US-john-medium,en_US-john-medium"}, "same name"),
        ({"speaker": SMOL}, "must be a model that reads text aloud"),
        ({"speaker": "cascade"}, "must be a model that reads text aloud"),
        ({"speaker": "absent.onnx"}, "does not exist"),
        ({"listener": SMOL}, "must be a speech recogniser"),
        ({"thinker": parts.LISTENER}, "cannot run"),
    ],
)
def test_a_wrong_part_is_refused(models, words):
    with pytest.raises(ConfigError, match=words):
        pipeline(**models)
