"""Grammars and scored prompts on trained SmolLM2."""

import json
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import torch
import transformers

from omni_core.hub import fetch
from omni_entrypoints import Omni, SamplingParams, StructuredOutputsParams
from testing.harness.schemas import LEAVES, OPEN_LEAVES, assert_valid, random_schema
from testing.harness.serving import attached, events, refusal

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPLIES = int(os.environ.get("OMNI_TEST_SCHEMAS", "12"))
"""Each takes over half a second of CPU."""
TEMPLATE = (
    "{% if tools %}<|im_start|>system\nCall one of {{ tools | map(attribute='function.name') | join(', ') }} "
    "in <tool_call>.<|im_end|>\n{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
"""The tokenizer has no token for the tag."""
ASKED = [{"role": "user", "content": "Describe a person in JSON."}]
TEXT = "The capital of France is Paris, naïvely."


@pytest.fixture(scope="module")
def omni(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(Path(fetch(SMOL, [name]), name), folder / name)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with Omni(SMOL, tokenizer=str(folder), device="cpu", max_num_seqs=64, max_model_len=256) as omni:
        yield omni


@pytest.fixture(scope="module")
def http(omni):
    with attached(omni, "smol") as client:
        yield client


@pytest.fixture(scope="module")
def client(http):
    with openai.OpenAI(base_url=str(http.base_url.join("/v1")), api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def expected(omni):
    """`TEXT`'s ids, and Transformers' logprobs before each but the first."""
    ids = transformers.AutoTokenizer.from_pretrained(SMOL).encode(TEXT)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    return ids, model(torch.tensor([ids])).logits[0, :-1].detach().log_softmax(-1)


def schema_of(seed):
    return random_schema(random.Random(seed), LEAVES + OPEN_LEAVES)


def test_sampled_replies_are_valid_by_their_schemas_unless_cut(omni):
    forms = [
        StructuredOutputsParams(json=schema_of(n), disable_any_whitespace=n % 2 == 1) for n in range(REPLIES)
    ]
    prompts = [{"messages": ASKED, "structured_outputs": form, "seed": n} for n, form in enumerate(forms)]
    outputs = omni.generate(prompts, SamplingParams(temperature=1, max_tokens=64))
    whole = [
        (one.outputs[0].text, form.json)
        for one, form in zip(outputs, forms, strict=True)
        if one.outputs[0].finish_reason != "length"
    ]
    print(len(whole), "are whole")
    assert len(whole) > REPLIES / 2
    for text, schema in whole:
        assert_valid(text, schema)


def test_every_forced_call_is_valid_unless_cut(client):
    def ask(seed):
        schemas = {name: schema_of(f"{name}{seed}") for name in ("add_person", "find_city")}
        tools = [{"type": "function", "function": {"name": n, "parameters": s}} for n, s in schemas.items()]
        choice = tools[seed % 2] if seed % 3 else "required"
        options = {"tools": tools, "tool_choice": choice, "seed": seed, "temperature": 1, "max_tokens": 80}
        [reply] = client.chat.completions.create(model="smol", messages=ASKED, **options).choices
        if reply.finish_reason != "length":
            assert reply.finish_reason == "tool_calls" and reply.message.content is None
            for call in reply.message.tool_calls:
                assert choice == "required" or call.function.name == choice["function"]["name"]
                assert_valid(call.function.arguments, schemas[call.function.name])
        return reply.finish_reason

    with ThreadPoolExecutor(32) as pool:
        reasons = list(pool.map(ask, range(REPLIES // 2)))
    print(reasons.count("tool_calls"), "are whole")
    assert reasons.count("tool_calls") > REPLIES / 4


def test_json_mode_gives_an_object(client):
    asked = {"messages": ASKED, "response_format": {"type": "json_object"}, "temperature": 0}
    [choice] = client.chat.completions.create(model="smol", **asked, logit_bias={"109": 3}).choices
    assert isinstance(json.loads(choice.message.content), dict)


def test_prompt_logprobs_have_vllms_shape_in_python_and_over_http(omni, http, expected):
    ids, logprobs = expected
    [output] = omni.generate(TEXT, SamplingParams(prompt_logprobs=2, max_tokens=1, n=2))
    assert output.prompt_logprobs[0] is None and output.outputs[0].logprobs is None
    for token, row, step in zip(ids[1:], logprobs, output.prompt_logprobs[1:], strict=True):
        assert list(step) == list(dict.fromkeys([token, *row.topk(2).indices.tolist()]))
        for id, entry in step.items():
            assert entry.logprob == pytest.approx(row[id].item(), abs=1e-3)
            assert entry.rank == (row > row[id]).sum() + 1
    body = {"prompt": ids, "prompt_logprobs": 2, "max_tokens": 1}
    [choice] = http.post("/v1/completions", json=body).json()["choices"]
    assert choice["prompt_logprobs"][0] is None and choice["logprobs"] is None
    assert choice["prompt_logprobs"][5][str(ids[5])] == {
        "logprob": pytest.approx(logprobs[4, ids[5]].item(), abs=1e-3),
        "rank": output.prompt_logprobs[5][ids[5]].rank,
        "decoded_token": " Paris",
    }
    assert "needs stream: false" in refusal(http.post("/v1/completions", json=body | {"stream": True}))


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_gives_an_evaluation_harness_the_prompts_logprobs(client, http, expected, max_tokens):
    ids, logprobs = expected
    asked = {"model": "smol", "echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
    reply = client.completions.create(prompt=[ids, ids[:1]], **asked)
    own, short = reply.choices
    assert (
        own.text.startswith(TEXT) and (own.text == TEXT) == (not max_tokens) and own.finish_reason == "length"
    )
    assert reply.usage.completion_tokens == 2 * max_tokens and len(short.logprobs.tokens) == 1 + max_tokens
    values, tops = own.logprobs.token_logprobs, own.logprobs.top_logprobs
    assert len(values) == len(ids) + max_tokens and values[0] is None and tops[0] is None
    chosen = logprobs.gather(1, torch.tensor(ids)[1:, None])[:, 0]
    assert values[1 : len(ids)] == pytest.approx(chosen.tolist(), abs=1e-3)
    assert [max(top.values()) for top in tops[1 : len(ids)]] == pytest.approx(
        logprobs.amax(1).tolist(), abs=1e-3
    )
    assert own.logprobs.text_offset[5] == TEXT.index(" Paris")
    chunks = [
        one["choices"][0]
        for one in events(http.post("/v1/completions", json=asked | {"prompt": TEXT, "stream": True}))
    ]
    assert "".join(chunk["text"] for chunk in chunks) == own.text
    assert [n for chunk in chunks for n in chunk["logprobs"]["text_offset"]] == own.logprobs.text_offset
    assert client.completions.create(prompt=ids, **asked | {"logprobs": None}).choices[0].text == own.text


def test_characters_that_take_several_tokens_keep_their_bytes_and_offsets(client):
    text = "🙂 鼹鼠 is here"
    forced = {"model": "smol", "max_tokens": 40, "extra_body": {"structured_outputs": {"choice": [text]}}}
    steps = (
        client.chat.completions.create(messages=ASKED, logprobs=True, **forced).choices[0].logprobs.content
    )
    assert "\ufffd" in steps[0].token
    assert b"".join(bytes(step.bytes) for step in steps).decode().removesuffix("<|im_end|>") == text
    (own,) = client.completions.create(prompt=text, echo=True, logprobs=0, **forced).choices
    placed = zip(own.logprobs.tokens, own.logprobs.text_offset, strict=True)
    whole = [(token, at) for token, at in placed if "\ufffd" not in token and token != "<|im_end|>"]
    assert len(whole) >= 4 and all(own.text.startswith(token, at) for token, at in whole)
