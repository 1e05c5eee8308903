"""Constrained replies through the `openai` SDK, on the cascade with a thinker that knows a few by heart."""

import json
import re
from typing import Literal

import openai
import pydantic
import pytest

from omni_entrypoints import Omni
from testing.checkpoints import tiny_caller
from testing.checkpoints.tiny_caller import HELLO, ONE, REASONING, WHY
from testing.harness.realtime_client import talking
from testing.harness.serving import attached, data_url, refusal

TEXT = {"model": "tiny", "modalities": ["text"]}


class Weather(pydantic.BaseModel):
    """The thinker has learnt to ask for Paris."""

    city: Literal["Oslo", "Rome"]
    is_wet: bool


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    folder = tiny_caller.write(tmp_path_factory.mktemp("caller"))
    thinker = {"model": str(folder), "default_sampling_params": {"repetition_penalty": 1, "max_tokens": 300}}
    parts = {"thinker": thinker, "listener": {"model": "openai/whisper-tiny"}}
    with Omni(stage_overrides=parts, device="cpu") as omni, attached(omni, "tiny") as client:
        yield client


@pytest.fixture(scope="module")
def client(http):
    with openai.OpenAI(base_url=str(http.base_url.join("/v1")), api_key="none", max_retries=0) as client:
        yield client


def test_the_sdk_parses_a_reply_after_its_reasoning(client):
    asked = {"messages": WHY, "response_format": Weather, **TEXT}
    with client.chat.completions.stream(**asked) as stream:
        streamed = stream.get_final_completion()
    for reply in (client.chat.completions.parse(**asked), streamed):
        message = reply.choices[0].message
        assert isinstance(message.parsed, Weather) and message.reasoning == REASONING
    response = client.responses.parse(model="tiny", instructions="Help.", input="Why?", text_format=Weather)
    assert response.output_parsed == message.parsed
    assert [item.type for item in response.output] == ["reasoning", "message"]


def test_the_sdk_parses_a_strict_call_that_the_model_chose_to_make(client):
    tool = openai.pydantic_function_tool(Weather, name="weather")
    [choice] = client.chat.completions.parse(
        messages=ONE, tools=[tool], parallel_tool_calls=False, **TEXT
    ).choices
    [call] = choice.message.tool_calls
    assert isinstance(call.function.parsed_arguments, Weather) and choice.finish_reason == "tool_calls"
    response = client.responses.parse(model="tiny", instructions="Help.", input="Paris?", tools=[tool])
    assert response.output[0].parsed_arguments == call.function.parsed_arguments


def test_a_live_call_keeps_a_forced_call_to_its_parameters(http):
    tool = {"type": "function", "name": "weather", "parameters": Weather.model_json_schema()}
    with talking(http, instructions="Help.", tools=[tool]) as talk:
        talk.write("Paris?")
        [call] = talk.respond(tool_choice={"type": "function", "name": "weather"})[-1]["response"]["output"]
    assert Weather(**json.loads(call["arguments"]))


def test_a_spoken_question_gets_a_constrained_spoken_answer_and_its_prompt_scored(http):
    question = http.post("/v1/audio/speech", json={"input": "Is it wet?"}).content
    messages = [{"role": "user", "content": [{"type": "audio_url", "audio_url": data_url(question)}]}]
    asked = {"structured_outputs": {"choice": ["Yes.", "No."]}, "prompt_logprobs": 0, "bad_words": ["Y"]}
    asked |= {"audio": {"voice": "default"}, "chat_template_kwargs": {"enable_thinking": False}}
    reply = http.post("/v1/chat/completions", json={"messages": messages, **asked}).raise_for_status().json()
    assert reply["choices"][0]["message"]["audio"]["transcript"] == "No."
    scored = "".join(
        entry["decoded_token"] for step in reply["prompt_logprobs"][1:] for entry in step.values()
    )
    assert "wet" in scored and len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]


def test_completions_take_vllms_forms_for_each_sample(client):
    form = {"structured_outputs": {"regex": r"\d{3}"}}
    reply = client.completions.create(model="tiny", prompt=["a", "b"], n=2, temperature=2, extra_body=form)
    assert [bool(re.fullmatch(r"\d{3}", choice.text)) for choice in reply.choices] == [True] * 4


@pytest.mark.parametrize("stream", [False, True])
def test_a_schema_that_cannot_be_enforced_gets_a_400_that_names_its_field(http, stream):
    for schema, cause in (({"not": {}}, "cannot be enforced"), ({"const": "a" * 200_000}, "the limit is")):
        form, function = {"name": "x", "schema": schema}, {"name": "f", "parameters": schema, "strict": True}
        for route, body, param in [
            (
                "chat/completions",
                {"response_format": {"type": "json_schema", "json_schema": form}},
                "response_format",
            ),
            ("chat/completions", {"tools": [{"function": function}]}, "tools"),
            ("completions", {"prompt": "a", "structured_outputs": {"json": schema}}, "structured_outputs"),
            ("responses", {"input": "a", "text": {"format": {"type": "json_schema", **form}}}, "text.format"),
        ]:
            body |= {"messages": HELLO} if route == "chat/completions" else {}
            response = http.post(f"/v1/{route}", json=body | {"stream": stream})
            assert cause in refusal(response) and response.json()["error"]["param"] == param


def test_stages_that_write_no_text_refuse_the_options(http):
    for options in ({"logit_bias": {"1": 1}}, {"structured_outputs": {"regex": "a"}}, {"prompt_logprobs": 0}):
        body = {"messages": HELLO, "sampling_params_list": [{}, options]}
        assert next(iter(options)) in refusal(http.post("/v1/chat/completions", json=body))
    body = {"messages": HELLO, "modalities": ["audio"], "prompt_logprobs": 0}
    assert "Add 'text' to modalities" in refusal(http.post("/v1/chat/completions", json=body))
