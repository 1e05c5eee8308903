"""The one rule for request fields and model names, held against the `openai` SDK's own types."""

import asyncio
import base64
import io
import json
from typing import get_args, get_type_hints

import jsonschema
import openai
import pytest
from openai.types import AudioModel, completion_create_params
from openai.types import chat as chat_types
from openai.types.audio import SpeechModel, speech_create_params, transcription_create_params
from openai.types.chat import chat_completion_content_part_image_param as image_types
from openai.types.realtime import RealtimeSessionCreateRequest
from openai.types.responses import ResponseTextConfigParam, response_create_params
from openai.types.shared import ChatModel
from openai.types.shared_params import Reasoning
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from omni_entrypoints import Omni
from omni_entrypoints.inputs.media.audio import decode
from omni_entrypoints.server.context import LIFETIME_SECONDS, Transcripts
from omni_entrypoints.server.http.body import is_openai_model
from testing.checkpoints import tiny_caller
from testing.checkpoints.tiny_caller import BECAUSE, GREETING, HELLO, ONE, REASONING, SYSTEM, TOOLS, TWO, WHY
from testing.harness.serving import attached, events, refusal, strict_sdk
from testing.media.words import word_error_rate

PLAIN = {"repetition_penalty": 1}
CACHE = {"prompt_cache_key": "k", "prompt_cache_options": {"ttl": "30m"}, "prompt_cache_retention": "24h"}
LABELS = {
    "store": True,
    "metadata": {"a": "b"},
    "service_tier": "flex",
    "safety_identifier": "s",
    "user": "u",
}
SAMPLING = "frequency_penalty presence_penalty seed stop stream stream_options temperature top_p max_tokens"
FUNCTION = {"type": "function", **TOOLS[0]["function"]}

CHAT = {
    "taken": {**CACHE, **LABELS, "prediction": {"type": "content", "content": "Goodbye."}},
    "refused": {
        "functions": [{"name": "weather"}],
        "function_call": {"name": "weather"},
        "moderation": {"model": "omni-moderation-latest"},
        "web_search_options": {},
    },
    "honoured": f"{SAMPLING} n messages model audio modalities logprobs top_logprobs max_completion_tokens "
    "tools tool_choice parallel_tool_calls reasoning_effort verbosity logit_bias response_format",
}
COMPLETIONS = {
    "taken": {"user": "u"},
    "refused": {"best_of": 2, "suffix": "end"},
    "honoured": f"{SAMPLING} n model prompt logprobs logit_bias echo",
}
RESPONSES = {
    "taken": {
        **CACHE,
        **LABELS,
        "include": ["reasoning.encrypted_content"],
        "max_tool_calls": 1,
        **{
            name: {}
            for name in ("stream_options", "storage_routing", "access_programs", "background_options")
        },
    },
    "refused": {
        "previous_response_id": "resp_1",
        "conversation": "conv_1",
        "prompt": {"id": "p"},
        "background": True,
        "context_management": [{"type": "compaction"}],
        "truncation": "auto",
        "top_logprobs": 2,
        "moderation": {"model": "omni-moderation-latest"},
        "image": {},
    },
    "honoured": "input instructions model stream max_output_tokens temperature top_p tools tool_choice "
    "parallel_tool_calls text reasoning",
}
TRANSCRIPTIONS = {
    "taken": {"chunking_strategy": "auto"},
    "refused": {
        "timestamp_granularities": ["word", "segment"],  # Unless the format is verbose_json.
        "known_speaker_names": ["agent"],
        "known_speaker_references": ["data:;base64,AAAA"],
    },
    "honoured": "file model language languages response_format stream include keywords prompt temperature",
}
SPEECH = {
    "taken": {},
    "refused": {"instructions": "Whisper."},  # Qwen3-TTS honours it.
    "honoured": "input model voice response_format speed stream_format",
}


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    folder = tiny_caller.write(tmp_path_factory.mktemp("caller"))
    parts = {"thinker": {"model": str(folder)}, "listener": {"model": "openai/whisper-tiny"}}
    with Omni(stage_overrides=parts, device="cpu") as omni, attached(omni, "org/tiny") as client:
        yield client


@pytest.fixture(scope="module")
def client(http):
    with strict_sdk(http) as client:
        yield client


@pytest.fixture(scope="module")
def greeting(client):
    return client.audio.speech.create(model="gpt-4o-mini-tts-2025-12-15", voice="ash", input=GREETING).content


def chat(client, messages=HELLO, **fields):
    return client.chat.completions.create(model="gpt-audio", messages=messages, extra_body=PLAIN, **fields)


def respond(client, text="Hi", **fields):
    fields = {"input": text, "instructions": SYSTEM["content"], **fields}
    return client.responses.create(model="gpt-5", extra_body=PLAIN, **fields)


def prompt(http, messages, **fields):
    body = {"model": "gpt-4o", "messages": messages, "max_tokens": 1, "return_token_ids": True, **fields}
    ids = http.post("/v1/chat/completions", json=body).raise_for_status().json()["prompt_token_ids"]
    return http.post("/detokenize", json={"tokens": ids}).json()["prompt"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("route", ["chat", "completions", "responses", "transcriptions", "speech"])
def test_each_field_of_the_sdk_is_taken_honoured_or_refused_by_name(client, greeting, route):
    def complete(**fields):
        return client.completions.create(model="davinci-002", prompt="Hi", temperature=0, **fields).choices

    def transcribe(**fields):
        return client.audio.transcriptions.create(model="gpt-transcribe", file=greeting, **fields).text

    def speak(**fields):
        return client.audio.speech.create(model="tts-1", voice="alloy", input="Hi.", **fields).content

    fields, types, answer = {
        "chat": (
            CHAT,
            chat_types.completion_create_params.CompletionCreateParamsStreaming,
            lambda **fields: chat(client, **fields).choices,
        ),
        "completions": (COMPLETIONS, completion_create_params.CompletionCreateParamsStreaming, complete),
        "responses": (
            RESPONSES,
            response_create_params.ResponseCreateParamsStreaming,
            lambda **fields: respond(client, **fields).output_text,
        ),
        "transcriptions": (
            TRANSCRIPTIONS,
            transcription_create_params.TranscriptionCreateParamsStreaming,
            transcribe,
        ),
        "speech": (SPEECH, speech_create_params.SpeechCreateParams, speak),
    }[route]
    known = [*fields["taken"], *fields["refused"], *fields["honoured"].split()]
    assert sorted(known) == sorted(get_type_hints(types))
    if route == "completions":  # The SDK's type forbids the nulls that OpenAI's own replies hold.
        client = client.with_options()
        client._strict_response_validation = False
    assert answer(**fields["taken"]) == answer()
    for name, value in fields["refused"].items():
        with pytest.raises(openai.BadRequestError) as caught:
            answer(**{name: value})
        assert caught.value.param.split(".")[0] == name and name in caught.value.body["message"]
        assert "nknown" not in caught.value.body["message"]


def test_the_schema_names_each_field_of_the_sdk_and_fits_real_requests(http):
    document = http.get("/openapi.json").raise_for_status().json()
    schemas = document["components"]["schemas"]

    def body(path, media_type="application/json"):
        return document["paths"][path]["post"]["requestBody"]["content"][media_type]["schema"]

    def properties(schema):
        return schemas[schema["$ref"].rpartition("/")[2]]["properties"].keys()

    for schema, fields in [
        (body("/v1/chat/completions"), CHAT),
        (body("/v1/completions"), COMPLETIONS),
        (body("/v1/responses"), RESPONSES),
        (body("/v1/audio/speech"), SPEECH),
        (body("/v1/audio/transcriptions", "multipart/form-data"), TRANSCRIPTIONS),
    ]:
        assert properties(schema) >= {*fields["taken"], *fields["refused"], *fields["honoured"].split()}
    for name, nested in [
        ("StreamOptions", chat_types.ChatCompletionStreamOptionsParam),
        ("AudioOptions", chat_types.ChatCompletionAudioParam),
        ("TextOptions", ResponseTextConfigParam),
        ("ReasoningOptions", Reasoning),
        ("_Url", image_types.ImageURL),
        *(("Turn", kind) for kind in get_args(chat_types.ChatCompletionMessageParam)),
    ]:
        assert schemas[name]["properties"].keys() >= get_type_hints(nested).keys(), name
    parts = {one["properties"].get("type", {}).get("enum", [""])[0]: one for one in schemas.values()}
    for kind in (
        *get_args(chat_types.ChatCompletionContentPartParam),
        chat_types.ChatCompletionContentPartRefusalParam,
    ):
        hints = get_type_hints(kind)
        assert parts[get_args(hints["type"])[0]]["properties"].keys() >= hints.keys()
    validator = jsonschema.Draft202012Validator(body("/v1/chat/completions") | document)
    assert validator.is_valid({"messages": ONE, "tools": TOOLS, "store": False})
    assert not validator.is_valid({"messages": ONE, "tols": TOOLS}) and not validator.is_valid(
        {"messages": 1}
    )
    assert {"get"} == document["paths"]["/v1/models/{id}"].keys()


def test_values_that_change_nothing_are_taken(http):
    neutral = {"n": 1, "logit_bias": {}, "response_format": {"type": "text"}, "verbosity": "medium"}
    vllms = {"echo": False, "use_beam_search": False, "length_penalty": 1.0, "bad_words": [], "priority": 0}
    options = {"stream": True, "stream_options": {"include_obfuscation": False}}
    hinted = [
        SYSTEM,
        {"role": "user", "content": [{"type": "text", "text": "Hi", "prompt_cache_breakpoint": {}}]},
    ]
    body = {"model": "gpt-4.1", "messages": hinted, **PLAIN, **neutral, **vllms, **options}
    chunks = events(http.post("/v1/chat/completions", json=body))
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == GREETING


def test_effort_verbosity_refusals_and_allowed_tools_reach_the_prompt(http):
    plain = prompt(http, HELLO)
    assert prompt(http, HELLO, reasoning_effort="high") == f"{plain}<think>"
    assert prompt(http, HELLO, reasoning_effort="none") == plain
    assert prompt(http, HELLO, verbosity="low") == plain.replace("Help.", "Help.\n\nKeep your answers brief.")
    for refused in ({"refusal": "No way."}, {"content": [{"type": "refusal", "refusal": "No way."}]}):
        assert "aNo way." in prompt(http, [*HELLO, {"role": "assistant", **refused}, HELLO[1]])
    other = {"type": "function", "function": {"name": "time"}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS}}
    assert prompt(http, ONE, tools=[other, *TOOLS], tool_choice=choice) == prompt(http, ONE, tools=TOOLS)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "file", "file": {}}]}]}, "content[0] is a file"),
        (
            {"messages": [{"role": "function", "name": "f", "content": "1"}]},
            "'function' - at `messages[0].role",
        ),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0] has the type 'custom'"),
        ({"tools": TOOLS, "tool_choice": {"type": "custom"}}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "allowed_tools"}}, "lacks its field allowed_tools"),
        ({"use_beam_search": True}, "use_beam_search is not supported"),
    ],
)
def test_what_chat_lacks_is_named(http, fields, cause):
    assert cause in refusal(http.post("/v1/chat/completions", json={"messages": HELLO, **fields}))


def test_openais_names_mean_the_served_model_on_every_route(client, http):
    def names(kind):
        return [kind] if isinstance(kind, str) else [name for one in get_args(kind) for name in names(one)]

    realtime = RealtimeSessionCreateRequest.model_fields["model"].annotation
    listed = [*names(ChatModel), *names(AudioModel), *names(SpeechModel), *names(realtime)]
    assert len(listed) > 100 and all(map(is_openai_model, listed))
    assert chat(client).model == "org/tiny"
    assert http.post("/tokenize", json={"model": "gpt-4o", "prompt": "Hi"}).json()["count"] == 2
    assert [client.models.retrieve(name).id for name in ("org/tiny", "tts-1")] == ["org/tiny", "tts-1"]
    for name in ("gpt-oss-20b", "openai/whisper-large-v3", "whisper-small", "tiny", "org/other"):
        with pytest.raises(openai.NotFoundError, match="org/tiny"):
            client.models.retrieve(name)


def test_transcription_takes_one_language_in_either_field(client, greeting):
    def transcribe(**fields):
        return client.audio.transcriptions.create(model="gpt-transcribe", file=greeting, **fields).text

    heard = transcribe(languages=["en"], chunking_strategy={"type": "server_vad"})
    assert word_error_rate(GREETING, heard) == 0
    assert transcribe(languages=["ja"]) == transcribe(language="ja") != heard
    with pytest.raises(openai.BadRequestError, match="languages may name one"):
        transcribe(languages=["en", "de"])
    assert transcribe(chunking_strategy={"type": "server_vad", "threshold": 1}) == ""


def test_the_agents_sdks_default_instructions_count_as_none(client, greeting):
    default = "You will receive partial sentences. Do not complete the sentence just read out the text."
    spoken = client.audio.speech.create(model="tts-1", voice="ash", input=GREETING, instructions=default)
    assert spoken.content == greeting


@pytest.mark.parametrize("stream", [False, True])
def test_a_spoken_reply_may_come_back_as_its_id(client, http, stream):
    spoken = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}}
    reply = chat(client, stream=stream, **spoken)
    if stream:
        deltas = [chunk.choices[0].delta.model_dump().get("audio") or {} for chunk in reply]
        [audio_id] = {delta["id"] for delta in deltas if delta.get("id")}
    else:
        audio_id = reply.choices[0].message.audio.id
        assert reply.choices[0].message.audio.expires_at == reply.created + 3600

    def history(**fields):
        return [*HELLO, {"role": "assistant", **fields}, HELLO[1]]

    assert prompt(http, history(audio={"id": audio_id})) == prompt(http, history(content=GREETING))
    assert prompt(http, history(audio={"id": "gone"}, content="Hm.")) == prompt(http, history(content="Hm."))
    counted = [
        http.post("/tokenize", json={"messages": history(**one)}).json()["count"]
        for one in ({"audio": {"id": audio_id}}, {"content": GREETING})
    ]
    assert counted[0] == counted[1]
    gone = http.post("/v1/chat/completions", json={"messages": history(audio={"id": "gone"})})
    assert "messages[2].audio.id names no recent reply" in refusal(gone)


def test_replies_are_kept_for_a_time_and_up_to_a_size():
    now = [0]
    store = Transcripts(4000, lambda: now[0])

    def kept(audio_id):
        return asyncio.run(store.find([audio_id])).get(audio_id)

    for name in "abc":
        store.keep(name, name * 1000)
    assert [kept(name) for name in "abc"] == [None, "b" * 1000, "c" * 1000]
    now[0] = LIFETIME_SECONDS + 1
    assert kept("c") is None


def test_a_batch_gives_one_choice_for_each_conversation(http, greeting):
    def post(**fields):
        return http.post("/v1/chat/completions/batch", json={"messages": [HELLO, WHY], **PLAIN, **fields})

    reply = post().raise_for_status().json()
    first, second = reply["choices"]
    assert [(one["index"], one["message"]["content"]) for one in (first, second)] == [
        (0, GREETING),
        (1, BECAUSE),
    ]
    assert base64.b64decode(first["message"]["audio"]["data"]) == greeting
    assert decode(io.BytesIO(base64.b64decode(second["message"]["audio"]["data"])), 30).seconds > 0.3
    alone = [
        http.post("/v1/chat/completions", json={"messages": one, **PLAIN}).json() for one in (HELLO, WHY)
    ]
    assert reply["usage"]["total_tokens"] == sum(one["usage"]["total_tokens"] for one in alone)
    assert "audio" not in post(modalities=["text"]).json()["choices"][1]["message"]
    assert refusal(post(messages=[HELLO, []])).startswith("Conversation 1: messages is empty")
    assert "stream is not supported" in refusal(post(stream=True))
    assert "length <= 64" in refusal(post(messages=[HELLO] * 65))


def test_a_socket_that_is_not_served_says_so(http):
    base = f"ws://127.0.0.1:{http.base_url.port}"
    with connect(f"{base}/v1/video/chat/stream", proxy=None) as socket:
        socket.send('{"type": "session.config"}')
        assert "video is not supported" in json.loads(socket.recv(30))["message"]
    with pytest.raises(InvalidStatus) as caught:
        connect(f"{base}/v1/realtme", proxy=None)
    assert caught.value.response.status_code == 404 and b"WS /v1/realtime" in caught.value.response.body


def response(client, stream, **fields):
    """As the SDK builds it from the events, which must agree with their last."""
    if not stream:
        return respond(client, **fields)
    fields = {"input": fields.pop("text", "Hi"), "instructions": SYSTEM["content"], **fields}
    with client.responses.stream(model="gpt-5", extra_body=PLAIN, **fields) as steps:
        steps = list(steps)
    final = steps[-1].response
    assert [step.sequence_number for step in steps] == list(range(len(steps)))
    assert (
        "".join(step.delta for step in steps if step.type == "response.output_text.delta")
        == final.output_text
    )
    done = [step.item.id for step in steps if step.type == "response.output_item.done"]
    assert done == [item.id for item in final.output]
    return final


@pytest.mark.parametrize("stream", [False, True])
def test_responses_give_text_reasoning_and_calls(client, stream):
    plain = response(client, stream)
    assert (plain.status, plain.output_text) == ("completed", GREETING)
    assert plain.usage.total_tokens == chat(client).usage.total_tokens
    reasoned = response(client, stream, text="Why?")
    assert (reasoned.output[0].content[0].text, reasoned.output_text) == (REASONING, BECAUSE)
    assert 0 < reasoned.usage.output_tokens_details.reasoning_tokens < reasoned.usage.output_tokens
    cut = response(client, stream, max_output_tokens=5)
    assert (cut.status, cut.incomplete_details.reason, cut.output_text) == (
        "incomplete",
        "max_output_tokens",
        "Hello",
    )
    both = response(client, stream, text=TWO[1]["content"], tools=[FUNCTION | {"strict": False}])
    assert [item.type for item in both.output] == ["message", "function_call", "function_call"]
    assert [json.loads(call.arguments)["city"] for call in both.output[1:]] == ["Rome", "Oslo"]


def test_responses_take_their_own_output_back(client):
    tools = [FUNCTION]
    [call] = respond(client, ONE[1]["content"], tools=tools).output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}
    assert respond(client, [ONE[1], call, result], tools=tools).output_text == "Take an umbrella."
    forced = respond(
        client, ONE[1]["content"], tools=tools, tool_choice={"type": "function", "name": "weather"}
    )
    assert [item.name for item in forced.output] == ["weather"]
    earlier = respond(client, "Why?")
    history = [*WHY, {"role": "assistant", "content": BECAUSE}, HELLO[1]]
    again = respond(client, [WHY[1], *earlier.output, HELLO[1]], max_output_tokens=1)
    assert again.usage.input_tokens == chat(client, history, max_tokens=1).usage.prompt_tokens


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": []}, "input is empty"),
        (
            {"input": [{"type": "item_reference", "id": "a"}]},
            "input[0].type 'item_reference' is not supported",
        ),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "input[0].content[0] of the type",
        ),
        ({"input": [{"role": "captain", "content": "Hi"}]}, "Bad input[0]"),
        ({"input": [{"type": "function_call", "name": "f", "arguments": "{"}]}, "input[0].tool_calls[0]"),
        ({"tools": [{"type": "web_search"}]}, "tools[0] has the type 'web_search'"),
        ({"tool_choice": {"type": "web_search"}}, "Bad tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format needs a schema"),
        ({"reasoning": {"summary": "concise"}}, "reasoning.summary is not supported"),
        ({"include": ["message.output_text.logprobs"]}, "include cannot give logprobs"),
    ],
)
def test_what_responses_lack_is_named(http, fields, cause):
    assert cause in refusal(http.post("/v1/responses", json={"input": "Hi", **fields}))
