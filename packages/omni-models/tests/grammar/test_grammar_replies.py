"""What grammars let through, with a model that has random weights and so tries everything."""

import json
import random
import re
from datetime import date, datetime, time
from enum import StrEnum
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import pydantic
import pytest

from omni_core import InvalidRequestError
from omni_core.request import Message, Tool, ToolCall
from omni_models.processing.reply import Prose, RawCall, Reasoning, ReplyParser, forced_call
from testing.harness.schemas import assert_valid, random_schema
from testing.harness.text_stage import END, TextStage, reason_of, text_of, tokens_of, write_babbler

CALL, END_CALL, THINK, END_THINK = range(258, 262)
ASKED = {"messages": [Message("user", "Go")]}
LONG = {"max_tokens": 400, "temperature": 1.5}
YES_OR_NO = {"choice": ["yes", "no"]}


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    write_babbler(folder := tmp_path_factory.mktemp("babbler"))
    return TextStage(folder, max_num_seqs=32)


def tool(name, schema, forced=False, strict=None):
    return Tool(name, {"function": {"name": name, "parameters": schema, "strict": strict}}, forced)


def parsed(job, prefix=""):
    parser = ReplyParser(prefix)
    parts = [*parser.add(text_of(job)), *parser.finish()]
    return {
        kind: [one for one in parts if type(one) is kind] for kind in (Reasoning, Prose, ToolCall, RawCall)
    }


def ended(jobs):
    """The jobs that were not cut by their token limit, which most are."""
    whole = [job for job in jobs if reason_of(job) == "stop"]
    assert len(whole) > len(jobs) / 2
    return whole


def test_json_is_valid_by_its_schema(stage):
    schemas = [random_schema(random.Random(seed)) for seed in range(32)]
    jobs = {stage.job(structured_outputs={"json": one}, seed=1, **LONG): one for one in schemas}
    for job in ended(stage.run(*jobs)):
        assert_valid(text_of(job), jobs[job])


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": r"\d{2}/(é|\.)+x"}, r"[0-9]{2}/(é|\.)+x"),
        ({"choice": ["a", "a b", '"ü"\n', "<|im_end|>"]}, r'a|a b|"ü"\n|<\|im_end\|>'),
        ({"grammar": 'root ::= "(" item ("," item)? ")"\nitem ::= [a-c]'}, r"\([a-c](,[a-c])?\)"),
        ({"grammar": 'start: "x" | "[" start "]"'}, r"\[*x\]*"),
        ({"json": '{"const": {"a": [1, 2]}}', "disable_any_whitespace": True}, r'\{"a": \[1, 2\]\}'),
        ({"json": {"const": [1]}, "whitespace_pattern": "\t"}, r"\t?\[\t?1\t?\]\t?"),
        ({"json": {"const": [1]}}, r"\s{0,21}\[\s{0,21}1\s{0,21}\]"),
    ],
    ids=str,
)
def test_the_other_forms(stage, form, pattern):
    if "json" in form and "disable_any_whitespace" not in form and version("llguidance").startswith("1.7."):
        pytest.skip("The pattern for whitespace may repeat.")
    for job in ended(stage.run(*(stage.job(structured_outputs=form, seed=n, **LONG) for n in range(8)))):
        assert re.fullmatch(pattern, text_of(job))


@pytest.mark.parametrize(("format", "kind"), [("date", date), ("date-time", datetime), ("time", time)])
@pytest.mark.parametrize("liked", ["0", "02", "29", "6"])
def test_dates_and_times_are_ones_that_exist(stage, format, kind, liked):
    start = {"pattern": r"^\d{4}-02-29"} if liked == "29" and format != "time" else {}
    schema = {"properties": {"enum": {"type": "string", "format": format, **start}}, "required": ["enum"]}
    form = {
        "json": schema | {"type": "object", "additionalProperties": False},
        "disable_any_whitespace": True,
    }
    biases = dict.fromkeys(stage.processor.tokenizer.encode(liked + "Z"), 8.0)
    jobs = (stage.job(structured_outputs=form, logit_bias=biases, seed=n, **LONG) for n in range(8))
    for job in ended(stage.run(*jobs)):
        kind.fromisoformat(json.loads(text_of(job))["enum"].upper())


def test_pydantics_own_formats(stage):
    kind = pydantic.TypeAdapter(tuple[pydantic.UUID4, Path, pydantic.SecretStr])
    form = {"structured_outputs": {"json": kind.json_schema()}}
    quotes = dict.fromkeys(stage.processor.tokenizer.encode('"'), 6.0)
    for job in ended(stage.run(*(stage.job(**form, logit_bias=quotes, seed=n, **LONG) for n in range(4)))):
        assert kind.validate_json(text_of(job))[0].version == 4


@pytest.mark.parametrize(
    "keys", [StrEnum("Size", ["small", "large"]), Literal["a.b (c)", '5" é'], Literal["small"]], ids=str
)
def test_a_dict_with_listed_keys(stage, keys):
    kind = pydantic.TypeAdapter(dict[keys, bool])
    form = {"structured_outputs": {"json": kind.json_schema()}}
    jobs = ended(stage.run(*(stage.job(**form, seed=n, **LONG) for n in range(8))))
    assert any([kind.validate_json(text_of(job), strict=True) for job in jobs])


def test_a_json_object_is_any_object(stage):
    ends = dict.fromkeys(stage.processor.tokenizer.encode('"}:1'), 4.0)
    form = {"structured_outputs": {"json_object": True}, "logit_bias": ends}
    texts = list(map(text_of, ended(stage.run(*(stage.job(**form, seed=n, **LONG) for n in range(16))))))
    assert all(isinstance(json.loads(text), dict) for text in texts) and any(map(json.loads, texts))


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("parallel", [False, True])
def test_forced_calls_are_all_that_a_reply_holds(stage, count, parallel):
    names = ["get", "get_all", 'ü "x"'][:count]
    schemas = {name: random_schema(random.Random(name)) for name in names}
    tools = [*(tool(name, schema, forced=True) for name, schema in schemas.items()), tool("other", {})]
    request = ASKED | {"tools": tools, "parallel_tool_calls": parallel}
    calls = []
    for job in ended(stage.run(*(stage.job(request, seed=n, **LONG) for n in range(12)))):
        parts = parsed(job, forced_call(tools))
        assert parts[ToolCall] and not (parts[Prose] or parts[RawCall])
        calls.append(parts[ToolCall])
    assert (max(map(len, calls)) > 1) == parallel
    for call in (call for own in calls for call in own):
        assert_valid(call.arguments, schemas[call.name])


@pytest.mark.parametrize("output", [None, YES_OR_NO])
@pytest.mark.parametrize("thinks", [False, True])
def test_strict_calls_are_valid_beside_reasoning_and_an_answer(stage, output, thinks):
    schemas = {"get": {"properties": {"a": {"enum": [1, 2]}}, "additionalProperties": False}, "bare": None}
    tools = [tool(name, schema, strict=True) for name, schema in schemas.items()]
    request = ASKED | {"tools": tools, "chat_template_kwargs": {"enable_thinking": thinks}}
    biases = {CALL: 4.0, THINK: 5.0 if output is None else 0.0, END_THINK: 5.0, END: 4.0}
    options = {"structured_outputs": output, "logit_bias": biases, **LONG}
    jobs = ended(stage.run(*(stage.job(request, seed=n, **options) for n in range(32))))
    replies = [parsed(job, "<think>" * thinks) for job in jobs]
    assert not any(parts[RawCall] for parts in replies)
    assert all(any(parts[kind] for parts in replies) for kind in (Reasoning, Prose, ToolCall))
    for parts in replies:
        for call in parts[ToolCall]:
            assert_valid(call.arguments, schemas[call.name] or {"const": {}})
        if output:
            assert [part.text for part in parts[Prose]] in ([[]] if parts[ToolCall] else [["yes"], ["no"]])


@pytest.mark.parametrize(
    ("request_", "pattern"),
    [
        (ASKED, "<think></think>\n*(yes|no)"),
        (ASKED | {"chat_template_kwargs": {"enable_thinking": True}}, "</think>\n*(yes|no)"),
        ({"prompt": "<|im_start|>a<think>So"}, "</think>\n*(yes|no)"),
        ({"prompt": "<|im_start|>a<think></think>"}, "yes|no"),
        ({"prompt": "Go"}, "yes|no"),
    ],
)
def test_the_form_holds_after_the_reasoning(stage, request_, pattern):
    eager = {THINK: 50.0, END_THINK: 100.0, 27: -100.0}  # The last is "<".
    assert re.fullmatch(
        pattern, text_of(stage.answer(request_, structured_outputs=YES_OR_NO, logit_bias=eager))
    )


def test_a_grammar_goes_together_with_bad_words_and_ignore_eos(stage):
    form = {"structured_outputs": {"regex": "a(b|c)"}, "bad_words": ["ab"], "ignore_eos": True}
    jobs = stage.run(*(stage.job(**form, seed=n) for n in range(8)))
    assert {(text_of(job), reason_of(job)) for job in jobs} == {("ac", "length")}
    with pytest.raises(InvalidRequestError, match="min_tokens and the grammar"):
        stage.answer(structured_outputs=YES_OR_NO, min_tokens=5)


def test_a_forced_call_that_is_not_strict_keeps_to_as_much_as_can_be_enforced(stage):
    listed = {"type": "array", "items": {"const": 1}, "maxItems": 1}
    partly = {
        "properties": {"a": listed | {"uniqueItems": True}},
        "required": ["a"],
        "additionalProperties": False,
    }
    closing = dict.fromkeys(stage.processor.tokenizer.encode("}"), 100.0)
    for schema, kept in (
        (partly, partly),
        ({"$ref": "#/nowhere"}, {}),
        ({"type": "string"}, {}),
        ("text", {}),
    ):
        tools = [tool("f", schema, forced=True)]
        job = stage.answer(ASKED | {"tools": tools, "parallel_tool_calls": False}, logit_bias=closing, **LONG)
        [call] = parsed(job, forced_call(tools))[ToolCall]
        assert_valid(call.arguments, kept)
        with pytest.raises(InvalidRequestError, match="the parameters of 'f'") as refusal:
            stage.answer(ASKED | {"tools": [tool("f", schema, strict=True)]})
        assert refusal.value.param == "tools"


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json": {"type": "word"}}, "Invalid type: word"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json": {"$ref": "other.json"}}, "other.json"),
        ({"json": {"$ref": "#"}}, ""),
        (
            {"json": {"allOf": [{"anyOf": [{"required": [f"{x}{n}"]} for x in "ab"]} for n in range(40)]}},
            "large",
        ),
        ({"regex": "(a"}, "unclosed group"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "root ::= ("}, ""),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_enforced_is_refused_with_its_cause(stage, form, cause):
    with pytest.raises(InvalidRequestError, match=f"^structured_outputs cannot be enforced: .*{cause}"):
        stage.answer(structured_outputs=form)


def test_the_longest_chains_that_the_size_limit_allows_do_not_overflow_the_stack(stage):
    rules = "start: a0\n" + "".join(f"a{n:x}:a{n + 1:x}\n" for n in range(11_000)) + f'a{11_000:x}: "x"'
    assert text_of(stage.answer(structured_outputs={"grammar": rules})) == "x"
    links = {f"{n}": {"items": {"$ref": f"#/d/{n + 1}"}} for n in range(3600)} | {"3600": {}}
    assert tokens_of(stage.answer(structured_outputs={"json": {"$ref": "#/d/0", "d": links}}))
