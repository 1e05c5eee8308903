"""The routes, the load client and the command on small random Omni checkpoints."""

import base64
import json
import re
from contextlib import nullcontext

import numpy as np
import openai
import pytest
from typer.testing import CliRunner

from omni_entrypoints import Omni
from omni_entrypoints.bench.cli import app as bench
from omni_entrypoints.cli.speak import record
from omni_entrypoints.transcription.options import INSTRUCTION
from omni_models import qwen2_5_omni
from testing.checkpoints import tiny_qwen2_5_omni, tiny_qwen3_omni
from testing.checkpoints.tiny_caller import TOOLS
from testing.harness.realtime_client import talking
from testing.harness.serving import attached, data_url, events, read_wav, refusal, run, tones, wav_bytes
from testing.media.media_files import image_bytes, noise, video_bytes
from testing.media.utterances import hiss, pcm, utterance

FRAMES = 6
SAMPLES = {"qwen3_omni": 1920 * FRAMES - 555, "qwen2_5_omni": 480 * FRAMES}
THINKER, TALKER = 1024, 896
SHORT = [{"max_tokens": 4, "ignore_eos": True}, {"max_tokens": FRAMES, "ignore_eos": True}, {}]
FILES = {
    "audio": wav_bytes(tones(0.5, 16000), 16000),
    "image": image_bytes(noise()),
    "video": video_bytes(2, 2, sound=True),
}


@pytest.fixture(scope="module", params=list(SAMPLES))
def family(request):
    return request.param


@pytest.fixture(scope="module")
def folder(family, tmp_path_factory):
    tiny = tiny_qwen3_omni if family == "qwen3_omni" else tiny_qwen2_5_omni
    return tiny.write(tmp_path_factory.mktemp(family).resolve())


@pytest.fixture(scope="module")
def omni(folder):
    stages = {"thinker": {"max_model_len": THINKER}, "talker": {"max_model_len": TALKER}}
    with Omni(folder, device="cpu", stage_overrides=stages, limit_mm_per_prompt={"image": 3}) as omni:
        yield omni


@pytest.fixture(scope="module")
def http(omni, folder):
    with attached(omni, "tiny", folder) as client:
        yield client


@pytest.fixture(scope="module")
def client(http):
    with openai.OpenAI(base_url=str(http.base_url.join("/v1")), api_key="none", max_retries=0) as client:
        yield client


def part(kind, data=None):
    return {"type": f"{kind}_url", f"{kind}_url": {"url": data_url(FILES[kind] if data is None else data)}}


def user(*parts, text="What is this?"):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def post(http, messages, **fields):
    body = {"messages": messages, "sampling_params_list": SHORT, "return_token_ids": True, **fields}
    return http.post("/v1/chat/completions", json=body)


def count(http, messages, **fields):
    return http.post("/tokenize", json={"messages": messages, **fields}).raise_for_status().json()["count"]


def test_the_sdk_gets_what_python_gets_for_mixed_media_whole_and_streamed(omni, client, family):
    voice = omni._engine.pipeline.voices[-1]
    prompt = {"messages": user(), "multi_modal_data": FILES, "additional_information": {"speaker": [voice]}}
    text, audio = omni.generate(prompt, SHORT)
    expected = np.rint(audio.multimodal_output["audio"].numpy().clip(-1, 1) * 32767)
    assert len(expected) == SAMPLES[family] and expected.std() > 100

    asked = {"model": "tiny", "messages": user(*map(part, FILES)), "modalities": ["text", "audio"]}
    asked["extra_body"] = {"sampling_params_list": SHORT, "return_token_ids": True}
    reply = client.chat.completions.create(**asked, audio={"voice": voice, "format": "wav"})
    [choice] = reply.choices
    assert (reply.prompt_token_ids, choice.token_ids) == (text.prompt_token_ids, text.outputs[0].token_ids)
    assert (choice.message.content, choice.finish_reason) == (text.outputs[0].text, "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(text.prompt_token_ids), 4)
    np.testing.assert_allclose(read_wav(base64.b64decode(choice.message.audio.data))[0], expected, atol=4)

    chunks = client.chat.completions.create(**asked, audio={"voice": voice, "format": "pcm16"}, stream=True)
    deltas = [chunk.choices[0].delta.model_dump() for chunk in chunks]
    assert "".join(delta["content"] or "" for delta in deltas) == choice.message.content
    data = b"".join(base64.b64decode((delta.get("audio") or {}).get("data") or "") for delta in deltas)
    np.testing.assert_allclose(np.frombuffer(data, "<i2"), expected, atol=4)


def test_a_text_answer_never_reaches_the_talker_and_has_logprobs(http):
    reply = post(http, user(part("image")), modalities=["text"], logprobs=True, top_logprobs=2).json()
    [choice] = reply["choices"]
    assert list(reply["metrics"]["stages"]) == ["0"]
    assert [len(step["top_logprobs"]) for step in choice["logprobs"]["content"]] == [2] * 4


def test_a_videos_sound_is_heard_when_asked_for(http):
    messages, options = user(part("video")), {"mm_processor_kwargs": {"use_audio_in_video": True}}
    heard = post(http, messages, **options).json()["usage"]["prompt_tokens"]
    assert heard == count(http, messages, **options) > count(http, messages)


def test_the_thinker_is_given_only_speech_to_transcribe(omni, http, monkeypatch):
    def transcribed(*parts):
        files = {"file": wav_bytes(pcm(np.concatenate(parts)), 16000)}
        return http.post("/v1/audio/transcriptions", files=files, data={"max_completion_tokens": 4})

    def plan(request):
        clips.extend(request.audio)
        return real(request)

    for wordless in (np.zeros(48000), hiss(3)):
        reply = transcribed(wordless).raise_for_status()
        assert reply.json() == {"text": "", "usage": {"type": "duration", "seconds": 3}}
        assert reply.headers["x-omni-finish-reason"] == "stop"
    clips, real, word = [], omni._engine.orchestrator.plan, utterance("Yes.")
    monkeypatch.setattr(omni._engine.orchestrator, "plan", plan)
    assert transcribed(hiss(40), word).json()["usage"]["seconds"] == 41
    assert len(word) < len(clips[0].samples) < len(word) + 24000


def test_the_thinker_gives_every_format_but_word_times(client):
    speech = wav_bytes(pcm(np.concatenate([utterance("Hello."), hiss(5), utterance("Goodbye.")])), 16000)
    form = {"model": "whisper-1", "file": speech, "extra_body": {"max_completion_tokens": 4}}
    create = client.audio.transcriptions.create
    first, second = create(**form, response_format="verbose_json").segments
    assert first.end < 1.5 and 5 < second.start < second.end
    assert create(**form, response_format="srt").count("-->") == 2
    whole, (*deltas, done) = create(**form, include=["logprobs"]), create(**form, stream=True)
    assert "".join(one.delta for one in deltas) == done.text == whole.text and len(whole.logprobs) == 4
    with pytest.raises(openai.BadRequestError, match="timestamp_granularities cannot hold word"):
        create(**form, response_format="verbose_json", timestamp_granularities=["word"])


def test_the_thinker_transcribes_and_completes(http, client):
    speech = wav_bytes(pcm(utterance("Hello.")), 16000)
    asked = user(part("audio", speech), text=INSTRUCTION)
    chat = post(http, asked, modalities=["text"], ignore_eos=False).json()
    form = {"model": "tiny", "file": speech, "extra_body": {"max_completion_tokens": 4}}
    assert client.audio.transcriptions.create(**form).text == chat["choices"][0]["message"]["content"].strip()
    chat = post(http, user(), modalities=["text"]).json()
    prompt = http.post("/detokenize", json={"tokens": chat["prompt_token_ids"]}).json()["prompt"]
    body = {"prompt": prompt, "max_tokens": 4, "ignore_eos": True, "return_token_ids": True}
    [choice] = http.post("/v1/completions", json=body).json()["choices"]
    assert choice["token_ids"] == chat["choices"][0]["token_ids"]
    assert count(http, user(), add_generation_prompt=False) < count(http, user())


def test_a_file_url_must_lie_in_the_allowed_folder(http, folder, tmp_path):
    for place, status in ((folder, 200), (tmp_path, 400)):
        (place / "a.png").write_bytes(FILES["image"])
        picture = {"type": "image_url", "image_url": {"url": (place / "a.png").as_uri()}}
        assert post(http, user(picture), modalities=["text"]).status_code == status


@pytest.mark.parametrize("stream", [False, True])
def test_bad_media_get_a_400_that_names_the_item(http, stream):
    for kind, file in FILES.items():
        for data in (b"", file[:30]):
            message = refusal(post(http, user(part("image"), part(kind, data)), stream=stream))
            assert message.startswith("Cannot use messages[0].content[1]: ")
    message = refusal(post(http, user(part("audio"), *[part("image")] * 4), stream=stream))
    assert "messages[0].content[4] is image number 4, and the limit is 3" in message
    assert post(http, user(*[part("image")] * 3), stream=stream).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_past_either_context_is_refused_with_its_length_and_the_limit(http, stream):
    def sized(tokens):
        messages = user(text="1" * (tokens - count(http, user(text="1")) + 1))
        assert count(http, messages) == tokens
        return messages

    message = refusal(post(http, sized(THINKER + 1), stream=stream))
    assert str(THINKER + 1) in message and str(THINKER) in message
    message = refusal(post(http, sized(THINKER - 8), stream=stream))
    assert "positions in the talker" in message and f"max_model_len of {TALKER}" in message
    *_, last = events(post(http, sized(THINKER - 8), modalities=["text"], stream=True))
    assert last["choices"][0]["finish_reason"] == "length"


LARGE = {
    "image": image_bytes(noise().repeat(60, 0).repeat(80, 1), "JPEG"),
    "video": video_bytes(24, 2, sound=True),
}


@pytest.mark.parametrize("kinds", [["image"], ["video"], ["image", "video"]])
def test_large_media_are_fitted_to_both_contexts(http, family, kinds):
    messages = user(*(part(kind, LARGE[kind]) for kind in kinds))
    options = {"use_audio_in_video": True, "max_pixels": 10**7}
    reply = post(http, messages, mm_processor_kwargs=options).raise_for_status().json()
    assert TALKER / 2 < len(reply["prompt_token_ids"]) < TALKER
    audio = base64.b64decode(reply["choices"][-1]["message"]["audio"]["data"])
    assert len(read_wav(audio)[0]) == SAMPLES[family]


def test_tokenize_fits_media_as_the_chat_route_does(http):
    messages = user(part("image", LARGE["image"]))
    counted = http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    default_length = [{}, SHORT[1], {}]
    assert counted == post(http, messages, sampling_params_list=default_length).json()["prompt_token_ids"]


def test_the_thinker_is_constrained_and_scored_beside_media_and_the_talker_refuses_that(http):
    messages, lengths = user(part("image"), part("audio")), [{"max_tokens": 20}, *SHORT[1:]]
    asked = {"structured_outputs": {"regex": "[a-z]{3} [0-9]"}, "prompt_logprobs": 1}
    reply = post(http, messages, sampling_params_list=lengths, **asked).raise_for_status().json()
    text, speech = reply["choices"]
    assert re.fullmatch("[a-z]{3} [0-9]", text["message"]["content"]) and text["finish_reason"] == "stop"
    assert speech["audio_metadata"]["frame_count"]
    assert [int(next(iter(step))) for step in reply["prompt_logprobs"][1:]] == reply["prompt_token_ids"][1:]
    biased = post(http, messages, logit_bias={70: 100}).json()["choices"]
    masked = post(http, messages, structured_outputs={"regex": biased[0]["message"]["content"]}).json()[
        "choices"
    ]
    assert biased[0]["token_ids"] == masked[0]["token_ids"] == [70] * 4
    heard = (read_wav(base64.b64decode(one[1]["message"]["audio"]["data"]))[0] for one in (biased, masked))
    np.testing.assert_allclose(*heard, atol=3)
    for stage in (1, 2):
        settings = [one | {"logit_bias": {"1": 1}} if n == stage else one for n, one in enumerate(SHORT)]
        assert "no use for logit_bias" in refusal(post(http, messages, sampling_params_list=settings))


def test_tools_reach_the_prompt_or_are_refused(http, family):
    asked = {"tools": TOOLS, "tool_choice": "auto", "modalities": ["text"]}
    if family == "qwen3_omni":
        ids = post(http, user(), **asked).json()["prompt_token_ids"]
        assert '"name": "weather"' in (
            text := http.post("/detokenize", json={"tokens": ids}).json()["prompt"]
        )
        ids = post(http, user(), **asked | {"tool_choice": "required"}).json()["prompt_token_ids"]
        forced = http.post("/detokenize", json={"tokens": ids}).json()["prompt"]
        assert forced == text + '<tool_call>\n{"name": "weather", "arguments":'
        odd = {"z": 1.0, "function": {"strict": None, "name": "weather", "a": [10**30]}, "omni_forced": True}
        ids = post(http, user(), **asked | {"tools": [odd]}).json()["prompt_token_ids"]
        shown = http.post("/detokenize", json={"tokens": ids}).json()["prompt"]
        assert shown == text.replace(json.dumps(TOOLS[0]), json.dumps(odd)) != text
    else:
        assert "no tool format" in refusal(post(http, user(), **asked))


def test_the_load_client_measures_replies_of_a_fixed_length(http, family):
    def measure(options):
        words = (
            f"chat --base-url {http.base_url} --requests 2 --warmup 0 --tokens 3 --seed 1 {options}".split()
        )
        result = CliRunner().invoke(bench, words, catch_exceptions=False)
        assert result.exit_code == 0, result.output[-600:]
        return result.stdout

    report = json.loads(measure(f"--frames {FRAMES} --size 32 --seconds 1 --concurrency 2 --json"))
    assert (report["succeeded"], report["tokens"]) == (2, 6)
    assert report["audio_seconds"] == pytest.approx(2 * SAMPLES[family] / 24000)
    assert 0 < report["first_text_ms"]["median"] <= report["first_audio_ms"]["median"]
    table = measure("--media none --no-speech")
    assert "first text" in table and "RTF" not in table


def test_the_command_takes_a_model_an_image_and_a_video(tmp_path):
    folder = tiny_qwen3_omni.write(tmp_path / "model")
    for kind in ("image", "video"):
        (tmp_path / kind).write_bytes(FILES[kind])
    arguments = "chat Look. --image image --video video --max-tokens 3 --device cpu -o out.wav"
    talker = '{"talker": {"max_model_len": 200}}'
    result = run(*arguments.split(), "--model", folder, "--stage-overrides", talker, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert len(read_wav((tmp_path / "out.wav").read_bytes())[0]) > 1000


def test_every_frontend_adds_the_system_prompt_that_the_family_needs_to_speak(
    omni, http, family, tmp_path, monkeypatch
):
    orchestrator, systems = omni._engine.orchestrator, []
    needed = [qwen2_5_omni.SYSTEM_PROMPT] if family == "qwen2_5_omni" else []

    def plan(request, plan=orchestrator.plan):
        systems.append([message.content for message in request.messages if message.role == "system"])
        for sampling in request.sampling[:2]:
            sampling.max_tokens = 2
        return plan(request)

    assert http.get("/v1/omni/model").json().get("system_prompt") == (needed[0] if needed else None)
    monkeypatch.setattr(orchestrator, "plan", plan)
    ids = post(http, user()).json()["prompt_token_ids"]
    assert systems.pop() == needed and len(ids) == count(http, user())
    omni.generate({"messages": user()})
    assert systems.pop() == needed
    post(http, user(), modalities=["text"]).raise_for_status()
    assert systems.pop() == []
    monkeypatch.setattr(record, "speech_engine", lambda *_, **__: nullcontext(omni._engine))
    record.record("tiny", {}, {"messages": user()}, {}, tmp_path / "out.wav", "--max-tokens")
    assert systems.pop() == needed
    monkeypatch.setattr("omni_entrypoints.server.realtime.prefill.DELAY_SECONDS", 3600)  # It plans too.
    with talking(http) as talk:
        talk.write("Hello.")
        for options, expected in (
            ({}, needed),
            ({"instructions": "Help."}, ["Help."]),
            ({"output_modalities": ["text"]}, []),
        ):
            talk.respond(conversation="none", **options)
            assert systems.pop() == expected


def test_an_image_of_low_detail_counts_as_one_of_512_by_512(http):
    def count(height, width, detail):
        image = part("image", image_bytes(np.zeros((height, width, 3), np.uint8)))
        image["image_url"]["detail"] = detail
        return http.post("/tokenize", json={"messages": user(image)}).raise_for_status().json()["count"]

    assert count(2048, 2048, "low") == count(700, 700, "low") == count(512, 512, "auto")
    assert count(700, 700, "original") == count(700, 700, "auto") > count(512, 512, "auto")
    assert count(64, 64, "low") == count(64, 64, "auto")
