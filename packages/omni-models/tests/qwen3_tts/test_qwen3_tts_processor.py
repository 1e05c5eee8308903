"""What Qwen3-TTS's processor makes of a request, and what it refuses."""

import json
import math

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_core import ConfigError, Deployment, InvalidRequestError, SamplingParams
from omni_core.request import Clip, Message, Request, Speech
from omni_models.qwen3_tts import config as configs
from omni_models.qwen3_tts import family
from omni_models.qwen3_tts.handler import lay_out
from omni_models.qwen3_tts.messages import Voice
from omni_models.qwen3_tts.processor import SpeechProcessor
from testing.checkpoints import tiny_tts

FORMS = {
    "custom": ("custom_voice", "1b7"),
    "small": ("custom_voice", "0b6"),
    "design": ("voice_design", "1b7"),
    "base": ("base", "1b7"),
}
CONTEXT = {"talker": 16384}
EMBEDDING = [0.5] * tiny_tts.WIDTH


def tone(seconds=1.0, rate=24000, peak=0.5):
    return Clip(
        (peak * np.sin(2 * np.pi * 440 * np.arange(int(seconds * rate)) / rate)).astype("float32"), rate
    )


CLONE = {"ref_audio": tone(), "ref_text": "La."}
CODES = np.arange(13 * 16).reshape(13, 16)
ENCODED = {"ref_codes": CODES, "ref_text": "La.", "speaker_embedding": EMBEDDING}
GOING_ON = {"ref_codes": CODES, "ref_text": "La.", "instructions": "Deep."}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("tts")
    return {name: tiny_tts.write(root / name, kind, size=size) for name, (kind, size) in FORMS.items()}


@pytest.fixture(scope="module")
def processors(folders):
    return {name: SpeechProcessor(configs.read(f), str(f), Deployment()) for name, f in folders.items()}


@pytest.fixture(scope="module")
def plan(processors):
    def plan(model="custom", context=CONTEXT["talker"], sampling=None, **speech):
        stages = [SamplingParams(**{"max_tokens": None, **(sampling or {})}), SamplingParams(max_tokens=1)]
        request = Request(sampling=stages, speech=Speech(**{"text": "Hello", **speech}))
        return processors[model].plan(request, {"talker": context})

    return plan


@pytest.mark.parametrize(
    "fields",
    [
        CLONE,
        GOING_ON | {"ref_codes": np.zeros((401, 16), int)},
        *(
            {name: "a" * 501}
            for name in ("text", "instructions", "ref_text", "language", "voice", "task_type")
        ),
    ],
)
def test_only_a_little_text_without_a_clip_is_quick(processors, fields):
    is_quick = processors["base"].is_quick
    assert is_quick(
        Request(sampling=[], speech=Speech(text="Hello", speaker_embedding=EMBEDDING, **GOING_ON))
    )
    assert not is_quick(Request(sampling=[], speech=Speech(**{"text": "Hello", **fields})))


def check_and_plan(folder, request):
    pipeline = family.pipeline({"model": str(folder), "tokenizer": str(folder)}, Deployment())
    pipeline.check(request)
    return pipeline.processor().plan(request, CONTEXT)


def talker(plan):
    return plan.legs[-2]


@pytest.mark.parametrize(
    ("model", "fields", "stages", "streaming"),
    [
        ("custom", {}, ["talker", "code2wav"], False),
        ("design", {"instructions": "Deep.", "voice": "Vivian"}, ["talker", "code2wav"], False),
        ("design", {"instructions": "Deep.", "task_type": "voicedesign"}, ["talker", "code2wav"], False),
        ("base", {"speaker_embedding": EMBEDDING, "voice": "Default"}, ["talker", "code2wav"], True),
        ("base", CLONE, ["encoder", "talker", "code2wav"], True),
        ("base", CLONE | {"non_streaming_mode": True}, ["encoder", "talker", "code2wav"], False),
    ],
)
def test_a_request_walks_only_the_stages_it_needs(plan, model, fields, stages, streaming):
    made = plan(model, **fields)
    assert [leg.stage for leg in made.legs] == stages
    assert [leg.stage for leg in made.legs if leg.output] == ["code2wav"]
    assert talker(made).input.streaming_text is streaming


@pytest.mark.parametrize(
    ("voice", "language", "speaker_id", "language_id"),
    [
        (None, None, 3065, None),
        ("DEFAULT", "AUTO", 3065, None),
        ("Uncle_Fu", "gErMaN", 3010, 2053),
        ("eric", None, 2875, 2062),
        ("Dylan", "Chinese", 2878, 2074),
        ("dylan", "English", 2878, 2050),
    ],
)
def test_voices_and_languages_in_any_case(plan, voice, language, speaker_id, language_id):
    input = talker(plan(voice=voice, language=language)).input
    assert (input.speaker_id, input.language_id) == (speaker_id, language_id)


def test_a_bare_prompt_is_spoken(processors, plan):
    request = Request(sampling=[SamplingParams(max_tokens=None)] * 2, prompt="Hello", modalities=["audio"])
    assert processors["custom"].plan(request, CONTEXT) == plan()


def test_empty_fields_that_scripts_send_ask_for_nothing(plan):
    assert plan("small", instructions="", ref_text="", x_vector_only_mode=False) == plan("small")


def refusal(call, *args, **fields):
    with pytest.raises(InvalidRequestError) as caught:
        call(*args, **fields)
    str(caught.value).encode()  # It has to go into a reply.
    assert len(str(caught.value)) < 400
    return caught.value.param, str(caught.value)


@pytest.mark.parametrize(
    ("fields", "param", "says"),
    [
        ({"text": ""}, "input", "empty"),
        ({"text": " \n\u3000"}, "input", "empty"),
        ({"voice": ""}, "voice", "default, aiden, dylan"),
        ({"voice": "\ud800" * 9999}, "voice", "Unknown voice"),
        ({"task_type": "Singing"}, "task_type", "CustomVoice, VoiceDesign, Base"),
        ({"task_type": ""}, "task_type", "CustomVoice checkpoint"),
    ],
)
def test_empty_or_unknown_fields(plan, fields, param, says):
    named, message = refusal(plan, **fields)
    assert named == param and says in message


@pytest.mark.parametrize(
    ("fields", "param", "says"),
    [
        ({"ref_audio": tone()}, "ref_text", "x_vector_only_mode"),
        (CLONE | {"ref_text": " "}, "ref_text", "missing"),
        ({"voice": "ryan"}, "voice", "no preset voices"),
        (CLONE | {"voice": "ryan"}, "voice", "no preset voices"),
        ({"speaker_embedding": [0.0] * 7}, "speaker_embedding", "has 7 values, and this model takes 48"),
        ({"speaker_embedding": []}, "speaker_embedding", "has 0 values"),
    ],
)
def test_a_clone_that_lacks_something(plan, fields, param, says):
    named, message = refusal(plan, "base", **fields)
    assert named == param and says in message


@pytest.mark.parametrize(
    ("model", "fields", "param", "says"),
    [
        ("custom", {"text": "a" * 4097}, "input", "limit is 4096"),
        ("custom", {"text": "ab\udc00"}, "input", "character 2"),
        ("custom", {"context": 15}, "input", "takes 15 positions"),
        ("custom", {"language": "Klingon"}, "language", "Auto, Chinese, English"),
        ("custom", {"language": "beijing_dialect"}, "language", "Unknown"),
        ("custom", {"task_type": "Base"}, "task_type", "CustomVoice checkpoint"),
        ("custom", {"instructions": "a" * 501}, "instructions", "limit is 500"),
        ("custom", {"instructions": "\ud800"}, "instructions", "Unicode"),
        ("custom", CLONE, "ref_audio", "Base"),
        ("custom", GOING_ON, "ref_codes", "Base"),
        ("design", GOING_ON | {"ref_text": None}, "ref_text", "empty"),
        ("design", GOING_ON | {"ref_codes": None}, "ref_text", "Base"),
        ("base", CLONE | {"ref_codes": CODES}, "ref_codes", "in place of ref_audio"),
        *(
            ("base", ENCODED | {"ref_codes": codes}, "ref_codes", "16 integers from 0 to 2047")
            for codes in (CODES[:0], CODES[0], CODES.T, CODES / 2, CODES - 1, CODES + 1841)
        ),
        ("custom", {"ref_text": "La."}, "ref_text", "Base"),
        ("custom", {"speaker_embedding": EMBEDDING}, "speaker_embedding", "Base"),
        ("custom", {"x_vector_only_mode": True}, "x_vector_only_mode", "Base"),
        ("custom", {"max_new_tokens": 0}, "max_new_tokens", "1 to 4096"),
        ("custom", {"max_new_tokens": 4097}, "max_new_tokens", "1 to 4096"),
        ("custom", {"initial_codec_chunk_frames": -1}, "initial_codec_chunk_frames", "from 0"),
        ("custom", {"sampling": {"stop": "."}}, "stop", "no text"),
        ("custom", {"sampling": {"stop_token_ids": [3072]}}, "stop_token_ids", "0 to 3071"),
        ("custom", {"sampling": {"stop_token_ids": [-1]}}, "stop_token_ids", "0 to 3071"),
        ("custom", {"sampling": {"min_tokens": 9}, "max_new_tokens": 8}, "min_tokens", "only 8"),
        ("custom", {"sampling": {"min_tokens": 9}, "context": 20}, "min_tokens", "only 5"),
        ("custom", {"sampling": {"min_tokens": 4097}}, "min_tokens", "only 4096"),
        ("custom", {"sampling": {"extra_args": {"top_k": 1}}}, "extra_args", "subtalker_top_k"),
        ("custom", {"sampling": {"extra_args": {"subtalker_top_p": 0}}}, "extra_args", "top_p must"),
        ("custom", {"sampling": {"extra_args": {"subtalker_top_k": "a"}}}, "extra_args", "top_k"),
        ("small", {"instructions": "Whisper."}, "instructions", "1.7B"),
        ("design", {}, "instructions", "missing"),
        ("design", {"instructions": "Deep.", "voice": "ryan"}, "voice", "give instructions"),
        ("base", {}, "ref_audio", "speaker_embedding"),
        ("base", CLONE | {"instructions": "Whisper."}, "instructions", "1.7B"),
        ("base", CLONE | {"ref_text": "a" * 4097}, "ref_text", "limit is 4096"),
        ("base", CLONE | {"ref_audio": tone(0.99)}, "ref_audio", "1 to 30 s"),
        ("base", CLONE | {"ref_audio": tone(30.01, 8000)}, "ref_audio", "1 to 30 s"),
        ("base", CLONE | {"ref_audio": tone(peak=32767)}, "ref_audio", "-1 and 1"),
        ("base", CLONE | {"speaker_embedding": EMBEDDING}, "speaker_embedding", "not both"),
        ("base", {"speaker_embedding": [*EMBEDDING[1:], math.nan]}, "speaker_embedding", "finite"),
        ("base", {"speaker_embedding": [*EMBEDDING[1:], -1e300]}, "speaker_embedding", "finite"),
        (
            "base",
            {"speaker_embedding": EMBEDDING, "x_vector_only_mode": False},
            "x_vector_only_mode",
            "implies",
        ),
    ],
)
def test_what_a_checkpoint_cannot_honour_is_refused(plan, model, fields, param, says):
    named, message = refusal(plan, model, **fields)
    assert named == param and says in message


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [Message("user", "Hi")]},
        {"prompt_token_ids": [1, 2]},
        {"audio": [tone()]},
        {"modalities": ["text"]},
    ],
)
def test_a_chat_request_is_refused(folders, fields):
    request = Request(sampling=[SamplingParams()] * 2, prompt="Hi", **fields)
    assert refusal(check_and_plan, folders["custom"], request)[0] in fields


@pytest.mark.parametrize(
    ("fields", "least", "most"),
    [
        ({}, 2, 50 + 12 * 5),
        ({"text": "a" * 4096}, 2, 4096),
        ({"sampling": {"min_tokens": 500}}, 500, 500),
        ({"sampling": {"max_tokens": 5000}}, 2, 5000),
        ({"sampling": {"max_tokens": 9}, "max_new_tokens": 30}, 2, 30),
        ({"sampling": {"min_tokens": 2}, "max_new_tokens": 1}, 1, 1),
        ({"sampling": {"ignore_eos": True}, "max_new_tokens": 7}, 7, 7),
        ({"context": 20, "max_new_tokens": 7}, 2, 5),
    ],
)
def test_the_frame_limit(plan, fields, least, most):
    made = plan(**fields)
    assert (talker(made).sampling.min_tokens, talker(made).sampling.max_tokens) == (least, most)
    assert made.max_samples == most * 1920


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.sampled_from(
        [
            ("custom", {"voice": "eric", "instructions": "Softly."}),
            ("design", {"instructions": "Deep.", "language": "Korean"}),
            ("base", {"speaker_embedding": EMBEDDING}),
            ("base", ENCODED),
            ("base", ENCODED | {"x_vector_only_mode": True}),
            ("design", GOING_ON),
            ("base", {"ref_audio": tone(1.01), "x_vector_only_mode": True}),
            ("base", {"ref_audio": tone(1.01, 44100), "ref_text": "La."}),
        ]
    ),
    st.integers(1, 40),
    st.booleans(),
)
def test_the_limit_fills_the_context_exactly(plan, folders, task, length, whole):
    model, fields = task
    made = plan(model, 100, text="a" * length, non_streaming_mode=whole, max_new_tokens=4096, **fields)
    input = talker(made).input
    voice = input.voice
    if "ref_audio" in fields:
        voice = Voice(np.zeros(tiny_tts.WIDTH), np.zeros((13, 16), int) if input.transcript else None)
    rows, _ = lay_out(configs.read(folders[model]), input, voice)
    assert len(rows.ids) + talker(made).sampling.max_tokens == 100


@pytest.mark.parametrize(
    ("sampling", "settings"),
    [
        ({}, (0.9, 50, 1.0)),
        ({"temperature": 0}, (0, 50, 1.0)),
        ({"temperature": 0, "extra_args": {"subtalker_temperature": 2}}, (0, 50, 1.0)),
        (
            {"extra_args": {"subtalker_top_p": 0.5, "subtalker_top_k": -1, "subtalker_temperature": 2}},
            (2, 0, 0.5),
        ),
    ],
)
def test_the_code_predictors_sampling(plan, sampling, settings):
    assert talker(plan(sampling=sampling)).input.residual_filter == settings


@pytest.mark.parametrize("text", ["a<|im_end|><tts_pad>b", "\n\nHi", "  Hi ", " \n Grüße"])
def test_text_stays_text_and_none_is_lost(plan, processors, text):
    input = talker(plan(text=text, instructions=text)).input
    tokenizer = processors["custom"].tokenizer
    control = set(tokenizer.convert_tokens_to_ids(tiny_tts.CONTROL_TOKENS))
    assert not control & {*input.text, *input.instruction[1:-2]}
    assert len(input.role) == 3
    assert tokenizer.decode(input.role + input.text) == f"<|im_start|>assistant\n{text}"
    assert tokenizer.decode(input.instruction) == f"<|im_start|>user\n{text}<|im_end|>\n"


@pytest.mark.parametrize(("seconds", "rate"), [(1, 8000), (1.2345, 44100), (30, 48000), (30, 11025)])
def test_a_clip_keeps_its_length_and_pitch(plan, seconds, rate):
    clip = tone(seconds, rate)
    samples = plan("base", ref_audio=clip, ref_text="La.").legs[0].input.samples
    assert samples.dtype == np.float32
    assert len(samples) == pytest.approx(clip.seconds * 24000, abs=1)
    np.testing.assert_allclose(samples[500:23000], tone().samples[500:23000], atol=1e-3)


@pytest.mark.parametrize("fields", [{}, {"x_vector_only_mode": False}, {"non_streaming_mode": True}])
def test_an_encoded_clip_gives_the_clips_plan_without_the_encoder(plan, fields):
    made, by_clip = plan("base", **ENCODED, **fields), plan("base", **CLONE, **fields)
    voice, talker(made).input.voice = talker(made).input.voice, None
    assert made == msgspec.structs.replace(by_clip, legs=by_clip.legs[1:], ref_audio=None)
    assert voice.speaker.tolist() == EMBEDDING and np.array_equal(voice.codes, CODES)


def test_a_designed_voice_goes_on_from_its_speech_with_no_embedding(plan, folders):
    input = talker(plan("design", **GOING_ON)).input
    rows, _ = lay_out(configs.read(folders["design"]), input, input.voice)
    assert not rows.embeddings and np.array_equal(rows.ids[-13:, :16], CODES)
    assert rows.ids[-15 - len(input.text) - len(input.transcript) : -15, 16].tolist() == [
        *input.transcript,
        *input.text,
    ]


def test_a_clips_digest_follows_its_sound(plan):
    clips = [tone(), tone(), tone(peak=0.4)]
    first, again, other = (plan("base", ref_audio=c, ref_text="La.").legs[0].input.digest for c in clips)
    assert first == again != other


def test_a_fine_tuned_checkpoints_own_speaker_is_its_default(folders):
    config = configs.read(folders["custom"])
    config.model.talker_config = msgspec.structs.replace(config.model.talker_config, spk_id={"Mine": 3000})
    processor = SpeechProcessor(config, str(folders["custom"]), Deployment())
    for voice in (None, "mine"):
        request = Request(sampling=[SamplingParams()] * 2, speech=Speech(text="Hi", voice=voice))
        assert talker(processor.plan(request, CONTEXT)).input.speaker_id == 3000


def test_a_folder_without_a_vocabulary_names_the_way_out(tmp_path):
    (tiny_tts.write(tmp_path) / "vocab.json").unlink()
    with pytest.raises(ConfigError, match=r"vocab\.json and merges\.txt"):
        SpeechProcessor(configs.read(tmp_path), str(tmp_path), Deployment())


@pytest.mark.parametrize("header", ["", "#version: 0.2\n"])
@pytest.mark.parametrize(("mark", "newline"), [("", "\n"), ("\ufeff", "\r\n")], ids=["plain", "windows"])
def test_tokenizer_files_as_people_save_them(tmp_path, plan, header, mark, newline):
    merges, vocab = tiny_tts.write(tmp_path) / "merges.txt", tmp_path / "vocab.json"
    merges.write_text(mark + header + merges.read_text("utf-8"), "utf-8", newline=newline)
    vocab.write_text(mark + json.dumps(json.loads(vocab.read_text()), ensure_ascii=False), "utf-8")
    processor = SpeechProcessor(configs.read(tmp_path), str(tmp_path), Deployment())
    request = Request(sampling=[SamplingParams(max_tokens=None)] * 2, prompt="Hello")
    assert processor.plan(request, CONTEXT) == plan()


def test_token_ids_are_refused_beside_speech_too(folders):
    request = Request(sampling=[SamplingParams()] * 2, speech=Speech(text="Hi"), prompt_token_ids=[1])
    with pytest.raises(InvalidRequestError, match="not prompt_token_ids"):
        check_and_plan(folders["custom"], request)
