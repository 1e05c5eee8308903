"""The text routes on the cascade, whose thinker here has learnt a few replies and tool calls by heart."""

import base64
import io
import json
import math
import re

import numpy as np
import openai
import pytest
import torch
import transformers
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from omni_entrypoints import Omni
from omni_entrypoints.inputs.media.audio import decode
from omni_entrypoints.telemetry.observer import RequestObserver
from testing.checkpoints import tiny_caller
from testing.checkpoints.tiny_caller import BECAUSE, GREETING, HELLO, ONE, REASONING, SYSTEM, TOOLS, TWO, WHY
from testing.harness.inspection import open_requests
from testing.harness.serving import attached, data_url, events, read_wav, refusal, until, wav_bytes
from testing.media.media_files import image_bytes, noise
from testing.media.words import word_error_rate

PLAIN = {"repetition_penalty": 1}
SPOKEN = {"modalities": ["text", "audio"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_caller.write(tmp_path_factory.mktemp("caller"))


@pytest.fixture(scope="module")
def omni(folder):
    parts = {"thinker": {"model": str(folder)}, "listener": {"model": "openai/whisper-tiny"}}
    with Omni(stage_overrides=parts, device="cpu") as omni:
        yield omni


@pytest.fixture(scope="module")
def http(omni):
    with attached(omni, "tiny") as client:
        yield client


@pytest.fixture(scope="module")
def client(http):
    with openai.OpenAI(base_url=str(http.base_url.join("/v1")), api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def tokenizer(folder):
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


@pytest.fixture(scope="module")
def greeting(http):
    """The reply to `HELLO` as the speech route reads it."""
    return http.post("/v1/audio/speech", json={"input": GREETING}).raise_for_status().content


def post(http, messages=HELLO, **fields):
    return http.post("/v1/chat/completions", json={"messages": messages, **PLAIN, **fields})


def ask(client, messages, stream, **fields):
    """The one choice, as the SDK puts it together."""
    arguments = {"model": "tiny", "messages": messages, "extra_body": PLAIN, **fields}
    if stream:
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(**arguments, stream=True):
            state.handle_chunk(chunk)
        [choice] = state.current_completion_snapshot.choices
    else:
        [choice] = client.chat.completions.create(**arguments).choices
    return choice


@pytest.mark.parametrize(("stream", "format"), [(False, "wav"), (True, "pcm16"), (True, "mp3")])
def test_the_sdk_gets_text_and_playable_audio_in_one_choice(client, greeting, stream, format):
    arguments = {"audio": {"voice": "default", "format": format}, **SPOKEN, "extra_body": PLAIN}
    reply = client.chat.completions.create(model="tiny", messages=HELLO, stream=stream, **arguments)
    if stream:
        choices = [choice.model_dump() for chunk in reply for choice in chunk.choices]
        sounds = [choice["delta"].get("audio") or {} for choice in choices]
        text = "".join(choice["delta"]["content"] or "" for choice in choices)
        transcript = "".join(sound.get("transcript") or "" for sound in sounds)
        data = b"".join(base64.b64decode(sound.get("data") or "") for sound in sounds)
        assert [choice["finish_reason"] for choice in choices] == [None] * (len(choices) - 1) + ["stop"]
        assert sounds[-2]["expires_at"]
    else:
        [choice] = reply.choices
        text, transcript = choice.message.content, choice.message.audio.transcript
        data = base64.b64decode(choice.message.audio.data)
        assert (choice.index, choice.finish_reason) == (0, "stop")
    assert text == transcript == GREETING
    samples, rate = read_wav(greeting)
    if format == "mp3":
        assert decode(io.BytesIO(data), 30).seconds == pytest.approx(len(samples) / rate, abs=0.1)
    else:
        assert data == (greeting if format == "wav" else samples.tobytes())


def test_vllm_omnis_shape_has_two_choices(http, greeting):
    reply = post(http).json()
    text, audio = reply["choices"]
    assert (text["index"], text["message"]["content"], audio["index"]) == (0, GREETING, 0)
    assert base64.b64decode(audio["message"]["audio"]["data"]) == greeting
    assert audio["audio_metadata"]["frame_count"] == len(read_wav(greeting)[0])
    assert reply["usage"]["completion_tokens"] == len(GREETING) + 1 and "0" in reply["metrics"]["stages"]
    assert [c["message"].keys() - {"role"} for c in post(http, modalities=["text"]).json()["choices"]] == [
        {"content"}
    ]
    assert [c["message"]["content"] for c in post(http, modalities=["audio"]).json()["choices"]] == [None]


def test_vllm_omnis_stream_has_a_file_in_each_audio_chunk(http, greeting):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last, usage = events(post(http, stream=True, stream_options=options))
    contents = {
        kind: [c["choices"][0]["delta"]["content"] for c in chunks if c["modality"] == kind]
        for kind in ("text", "audio")
    }
    assert "".join(contents["text"]) == GREETING and len(contents["audio"]) == 2
    samples = np.concatenate([read_wav(base64.b64decode(file))[0] for file in contents["audio"]])
    np.testing.assert_array_equal(samples, read_wav(greeting)[0])
    assert {c["choices"][0]["finish_reason"] for c in chunks} == {None}
    assert last["choices"][0]["finish_reason"] == "stop" and chunks[0]["usage"]["completion_tokens"] == 1
    assert (usage["choices"], usage["usage"]) == ([], post(http, modalities=["text"]).json()["usage"])


@pytest.mark.parametrize("stream", [False, True])
def test_the_sdk_completes_a_tool_call_round_trip(client, stream):
    spoken = {"tools": TOOLS, "audio": {"voice": "default", "format": "pcm16"}, **SPOKEN}
    choice = ask(client, ONE, stream, **spoken)
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, choice.message.audio) == ("tool_calls", None, None)
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Paris"})
    for result, expected in (("sun", "It is sunny."), ("rain", "Take an umbrella.")):
        messages = [*ONE, choice.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
        answer = ask(client, messages, stream, **spoken)
        assert (answer.message.content, answer.finish_reason) == (expected, "stop")
        assert answer.message.audio.data and not answer.message.tool_calls


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("parallel", "cities"), [(True, ["Rome", "Oslo"]), (False, ["Rome"])])
def test_several_calls_follow_text(client, stream, parallel, cities):
    message = ask(client, TWO, stream, tools=TOOLS, parallel_tool_calls=parallel, modalities=["text"]).message
    assert message.content == "One moment." and len({call.id for call in message.tool_calls}) == len(cities)
    assert [json.loads(call.function.arguments)["city"] for call in message.tool_calls] == cities


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("forced", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_forced_call_goes_on_from_its_opening(client, stream, forced):
    choice = ask(client, ONE, stream, tools=TOOLS, tool_choice=forced)
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Paris"})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("messages", "fields", "prose"),
    [(TWO, {"tools": TOOLS}, "One moment."), (WHY, {}, BECAUSE), (HELLO, {"stop": "re. H"}, "Hello the")],
    ids=["calls", "reasoning", "stop"],
)
def test_only_the_prose_is_spoken(client, http, stream, messages, fields, prose):
    audio = ask(client, messages, stream, audio={"voice": "default", "format": "pcm16"}, **SPOKEN, **fields)
    read_aloud = http.post("/v1/audio/speech", json={"input": prose, "response_format": "pcm"}).content
    assert audio.message.content == audio.message.audio.transcript == prose
    data = audio.message.audio.data
    assert b"".join(map(base64.b64decode, re.findall("[^=]+=*", data))) == read_aloud


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("opened", [False, True], ids=["by the model", "by the template"])
def test_reasoning_has_a_field_of_its_own_and_may_come_back(client, stream, opened):
    def reply(messages, max_tokens=None, **fields):
        body = PLAIN | {"chat_template_kwargs": {"enable_thinking": opened}, **fields}
        return ask(client, messages, stream, modalities=["text"], max_tokens=max_tokens, extra_body=body)

    message = reply(WHY).message
    assert (message.reasoning, message.content) == (REASONING, BECAUSE)
    assert reply([*WHY, message, *HELLO[1:]], max_tokens=1).finish_reason
    hidden = reply(WHY, include_reasoning=False).message
    assert (hidden.model_extra, hidden.content) == ({}, BECAUSE)
    cut = reply(WHY, max_tokens=5 - opened)
    assert (cut.message.reasoning, cut.message.content or "", cut.finish_reason) == ("Hm.", "", "length")


def test_template_variables_come_from_the_request_over_the_engines_defaults(folder):
    thinking = {"enable_thinking": True}
    with (
        Omni(folder, device="cpu", default_chat_template_kwargs=thinking) as omni,
        attached(omni, "x") as http,
    ):
        plain = {"messages": WHY, "chat_template_kwargs": {"enable_thinking": False}}
        opened, unopened = omni.generate([{"messages": WHY}, plain], {"temperature": 0})
        assert f"<think>{opened.outputs[0].text}" == unopened.outputs[0].text
        for body, output in (({"messages": WHY}, opened), (plain, unopened)):
            assert http.post("/tokenize", json=body).json()["tokens"] == output.prompt_token_ids
        assert "cannot set chat_template" in refusal(
            post(http, chat_template_kwargs={"chat_template": "{{ 1 }}"})
        )


@pytest.mark.parametrize("format", ["flac", "opus", "aac"])
def test_each_streamed_chunk_of_the_peers_shape_is_a_file(http, greeting, format):
    chunks = events(post(http, audio={"format": format}, stream=True))
    files = [chunk["choices"][0]["delta"].get("content") for chunk in chunks if chunk["modality"] == "audio"]
    seconds = [decode(io.BytesIO(base64.b64decode(file)), 30).seconds for file in files if file]
    assert sum(seconds) == pytest.approx(len(read_wav(greeting)[0]) / 24000, rel=0.3)


def test_the_opening_names_a_function_only_if_there_is_no_choice(http, tokenizer):
    def ending(choice):
        tools = [*TOOLS, {"type": "function", "function": {"name": "time"}}]
        body = post(http, tools=tools, tool_choice=choice, max_tokens=1, return_token_ids=True).json()
        return tokenizer.decode(body["prompt_token_ids"]).rpartition("<|im_start|>a")[2]

    assert (ending("auto"), ending("required")) == ("", '<tool_call>\n{"name": "')
    assert ending({"function": {"name": "time"}}) == '<tool_call>\n{"name": "time", "arguments":'


def test_stop_limits_and_ignore_eos(http):
    def reply(**fields):
        body = post(http, modalities=["text"], **fields).json()
        [choice] = body["choices"]
        return choice["message"]["content"], choice["finish_reason"], body["usage"]["completion_tokens"]

    assert reply(stop=["re. H"]) == ("Hello the", "stop", 14)
    assert reply(max_completion_tokens=5, tools=TOOLS, tool_choice="none") == ("Hello", "length", 5)
    assert reply(sampling_params_list=[{"max_tokens": 4}, {}]) == ("Hell", "length", 4)
    assert reply(sampling_params_list=[{"max_tokens": 4}, {}], max_tokens=2) == ("He", "length", 2)
    assert reply(max_tokens=50, ignore_eos=True)[1:] == ("length", 50)


def test_logprobs_are_transformers_in_every_front(client, omni, folder, tokenizer):
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    ids = tokenizer.encode("Hel")
    with torch.no_grad():
        logits = transformers.Qwen2ForCausalLM.from_pretrained(folder)(torch.tensor([prompt + ids])).logits
    top = logits[0, -4:-1].log_softmax(1).topk(2)
    values = pytest.approx(top.values.flatten().tolist(), abs=1e-4)
    for stream in (False, True):
        asked = {"logprobs": True, "top_logprobs": 2, "max_tokens": 3, "modalities": ["text"]}
        steps = ask(client, HELLO, stream, **asked).logprobs.content
        assert [(step.token, step.bytes) for step in steps] == [(c, [ord(c)]) for c in "Hel"]
        assert [entry.logprob for step in steps for entry in step.top_logprobs] == values
    [choice] = client.completions.create(model="tiny", prompt=prompt, logprobs=2, max_tokens=3).choices
    assert (choice.logprobs.tokens, choice.logprobs.text_offset) == (list("Hel"), [0, 1, 2])
    assert [v for step in choice.logprobs.top_logprobs for v in sorted(step.values(), reverse=True)] == values
    [output] = omni.generate({"messages": HELLO, "logprobs": 2, "max_tokens": 3, "modalities": ["text"]})
    steps = output.outputs[0].logprobs
    assert [list(step) for step in steps] == top.indices.tolist()
    assert [entry.logprob for step in steps for entry in step.values()] == values
    assert (steps[0][ids[0]].rank, steps[0][ids[0]].decoded_token) == (1, "H")
    assert output.outputs[0].cumulative_logprob == pytest.approx(top.values[:, 0].sum().item(), abs=1e-4)


def test_completions_go_on_from_texts_or_ids_as_they_stand(http, tokenizer):
    start = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, tokenize=False)
    body = {"prompt": [start, tokenizer.encode(f"{start}Hello"), "Hi"], **PLAIN}
    reply = http.post("/v1/completions", json=body | {"return_token_ids": True}).json()
    texts = [choice["text"] for choice in reply["choices"]]
    assert texts[:2] == [GREETING[:16], GREETING[5:21]]
    assert reply["choices"][2]["prompt_token_ids"] == tokenizer.encode("Hi")
    streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = events(http.post("/v1/completions", json=streamed))
    choices = [chunk["choices"][0] for chunk in chunks]
    assert ["".join(c["text"] for c in choices if c["index"] == index) for index in range(3)] == texts
    assert sum(choice["finish_reason"] is not None for choice in choices) == 3
    assert last["usage"] == reply["usage"]
    assert reply["usage"]["completion_tokens"] == sum(len(choice["token_ids"]) for choice in reply["choices"])


def test_tokenize_and_detokenize(http, tokenizer):
    def tokenize(**body):
        return http.post("/tokenize", json=body).raise_for_status().json()

    ids = tokenizer.encode("né")
    expected = {"count": 3, "max_model_len": 512, "tokens": ids, "token_strs": ["n", "Ã", "©"]}
    assert tokenize(prompt="né", return_token_strs=True) == expected
    assert http.post("/detokenize", json={"tokens": ids}).json() == {"prompt": "né"}
    long = [SYSTEM, {"role": "user", "content": "a" * 600}]
    for opens in (True, False):
        ids = tokenizer.apply_chat_template(long, TOOLS, add_generation_prompt=opens, return_dict=False)
        assert tokenize(messages=long, tools=TOOLS, add_generation_prompt=opens)["tokens"] == ids


def test_the_listener_transcribes_and_hears_a_question(client, http, greeting):
    heard = client.audio.transcriptions.create(model="whisper-1", file=("a.bin", greeting))
    assert word_error_rate(GREETING, heard.text) == 0
    assert heard.usage.seconds == math.ceil(len(read_wav(greeting)[0]) / 24000)
    form = {"model": "tiny", "file": greeting, "language": "en", "response_format": "text"}
    assert client.audio.transcriptions.create(**form) == f"{heard.text}\n"
    with pytest.raises(openai.BadRequestError, match="no language 'zz'"):
        client.audio.transcriptions.create(**form | {"language": "zz"})
    silence = {"model": "tiny", "file": wav_bytes(np.zeros((48000, 1), np.int16), 16000)}
    assert client.audio.transcriptions.create(**silence).text == ""
    with pytest.raises(openai.BadRequestError, match="no language 'zz'"):
        client.audio.transcriptions.create(**silence, language="zz")
    sound = {
        "type": "input_audio",
        "input_audio": {"data": base64.b64encode(greeting).decode(), "format": "mp3"},
    }
    spoken, typed = (
        post(http, [{"role": "user", "content": content}], modalities=["text"], max_tokens=4).json()
        for content in ([sound], heard.text)
    )
    assert (spoken["choices"], spoken["usage"]) == (typed["choices"], typed["usage"])


def test_every_turn_may_be_spoken_and_a_silent_clip_leaves_the_typed_text(client, http, greeting):
    def answer(first, last):
        turns = zip(["user", "assistant", "user"], [first, "Yes?", last], strict=True)
        messages = [{"role": role, "content": content} for role, content in turns]
        return post(http, messages, modalities=["text"], max_tokens=4)

    def clip(data):
        return {"type": "audio_url", "audio_url": {"url": data_url(data)}}

    second = http.post("/v1/audio/speech", json={"input": "What time is it?"}).content
    silence = clip(wav_bytes(np.zeros((16000, 1), np.int16), 16000))
    words = [client.audio.transcriptions.create(model="tiny", file=f).text for f in (greeting, second)]
    for spoken, typed in (
        (answer([clip(greeting)], [clip(second)]), answer(*words)),
        (answer([clip(greeting)], [silence, {"type": "text", "text": "Why?"}]), answer(words[0], "Why?\n")),
    ):
        assert all(spoken.json()[key] == typed.json()[key] for key in ("choices", "usage"))
    assert "No speech" in refusal(answer([clip(greeting)], [silence]))


def user(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


def nested(depth):
    return {"a": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize("stream", [False, True])
def test_bad_chat_requests_get_a_400_that_names_the_cause(http, stream):
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}
    cases = [
        ({"messages": []}, "messages is empty"),
        ({"messages": [{"role": "user"}]}, "messages[0] has no content"),
        ({"messages": [called]}, "messages[0].tool_calls[0]"),
        (user({"type": "sheet"}), "messages[0].content[0].type"),
        (user({"type": "image_url", "image_url": {"url": data_url(image_bytes(noise()))}}), "takes no image"),
        (user({"type": "audio_url", "audio_url": {"url": "clip.wav"}}), "must be an http(s) URL"),
        (user({"type": "text", "text": "a" * 600}), "context of 512"),
        ({"modalities": ["video"]}, "modalities"),
        ({"audio": {"format": "wma"}}, "audio.format must be one of"),
        ({"voice": "nobody"}, "Unknown voice 'nobody'"),
        ({"voice": "default", "additional_information": {"speaker": ["other"]}}, "given twice"),
        ({"tool_choice": "required"}, "tool_choice asks for a function that is not among tools"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "time"}}}, "not among tools"),
        ({"tools": [{"type": "function"}]}, "tools[0] must look like"),
        ({"tools": [TOOLS[0] | nested(70)]}, "tools is nested over 64"),
        ({"additional_information": nested(70)}, "additional_information is nested over 64"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"n": 129}, "n must be from 1 to 128"),
        ({"logit_bias": {"9999": 1}}, "logit_bias"),
        ({"response_format": {"type": "json_schema"}}, "response_format needs a schema"),
        ({"sampling_params_list": [{}]}, "each of 2 stages"),
        ({"sampling_params_list": [{}, {"logprobs": 1}]}, "has no logprobs"),
        ({"mm_processor_kwargs": {"fps": 1}}, "mm_processor_kwargs"),
        ({"temprature": 1}, "unknown field `temprature`"),
    ]
    for fields, cause in cases:
        assert cause in refusal(post(http, stream=stream, **fields))
    assert post(http, model="other").status_code == 404
    assert post(http, modalities=["text"]).json()["choices"][0]["message"]["content"] == GREETING


def test_bad_requests_to_the_other_routes(http, greeting):
    for path, body, cause in [
        ("/v1/completions", {"prompt": ""}, "prompt is empty"),
        ("/v1/completions", {"prompt": [1, "a"]}, "prompt must be"),
        ("/v1/completions", {"prompt": [9999]}, "9999"),
        ("/v1/completions", {"prompt": ["a", "a" * 600], "stream": True}, "600 tokens"),
        ("/v1/completions", {"prompt": "a", "suffix": "b"}, "suffix"),
        ("/tokenize", {}, "prompt or messages"),
        ("/detokenize", {"tokens": [-1]}, "-1"),
        ("/v1/audio/transcriptions", {}, "multipart/form-data"),
    ]:
        assert cause in refusal(http.post(path, json=body))
    for files, form, cause in [
        ({"file": b"words"}, {}, "Cannot use file"),
        ({"file": b""}, {}, "Cannot use file: it is empty"),
        ({"prompt": b"a"}, {}, "file is missing"),
        ({"file": greeting}, {"langauge": "en"}, "'language'"),
        ({"file": greeting}, {"response_format": "xml"}, "one of json, text"),
        ({"file": greeting}, {"temperature": "hot"}, "temperature"),
    ]:
        assert cause in refusal(http.post("/v1/audio/transcriptions", files=files, data=form))


def test_a_fault_while_completions_are_read_ends_the_request(omni, monkeypatch):
    def saw(*arguments):
        raise RuntimeError("A fault of the front's own.")

    monkeypatch.setattr(RequestObserver, "saw", saw)
    with attached(omni, "tiny") as http:  # Of its own, since the fault closes the connection.
        assert http.post("/v1/completions", json={"prompt": ["Hi", "Ho"]}, timeout=30).status_code == 500
    until(lambda: not open_requests(omni))


@pytest.mark.parametrize("path", ["/v1/realtime", "/v1/audio/speech/stream"])
def test_a_browser_gives_a_socket_its_key_as_a_subprotocol(omni, path):
    with attached(omni, "tiny", api_keys=("sesame",)) as http:

        def offer(*keys):
            names = ["realtime", *(f"openai-insecure-api-key.{key}" for key in keys)]
            return connect(
                str(http.base_url.copy_with(scheme="ws", path=path)), subprotocols=names, proxy=None
            )

        with offer("sesame") as socket:
            assert socket.subprotocol == "realtime"
        for keys in ([], ["sesam"], [""], ["other", "sesame"]):
            with pytest.raises(InvalidStatus, match="401"), offer(*keys):
                pass
        header = {"sec-websocket-protocol": "openai-insecure-api-key.sesame"}
        assert http.get("/v1/models", headers=header).status_code == 401
