import json
from itertools import groupby, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_core.request import Tool, ToolCall
from omni_models.processing.reply import (
    CALL,
    END_CALL,
    END_THINK,
    TAGS,
    THINK,
    Prose,
    RawCall,
    Reasoning,
    ReplyParser,
    forced_call,
)

seeded = settings(max_examples=300, deadline=None, derandomize=True, database=None)
BODY = '{"name": "f", "arguments": {"a": 1}}'
F = ToolCall("f", '{"a": 1}')
WRITTEN = f"{CALL}\n{BODY}\n{END_CALL}"
awkward = st.lists(st.sampled_from([*TAGS, BODY, WRITTEN, "<tool", "</", "<th", *'<>"\\{}[ \né'])).map(
    "".join
)
cuts = st.lists(st.integers(0, 300))
words = st.lists(st.sampled_from(["Yes", "no.", "é", "a < b", "{", "\n\n-"]), min_size=1).map(" ".join)


def parts(text, cuts=(), **options):
    parser = ReplyParser(**options)
    found = [part for a, b in pairwise([0, *sorted(cuts), None]) for part in parser.add(text[a:b])]
    return [*found, *parser.finish()]


def parse(text, cuts=(), **options):
    """With neighbouring text of one kind joined, and prose as bare strings."""
    joined = []
    for kind, group in groupby(parts(text, cuts, **options), type):
        run = list(group)
        whole = None if kind is ToolCall else "".join(part.text for part in run)
        joined += run if kind is ToolCall else [whole if kind is Prose else kind(whole)]
    return joined


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"\n{WRITTEN}\n{CALL}{BODY}{END_CALL}\n", [F, F]),
        (f"Wait. \n{WRITTEN} Done.", ["Wait.", F, "\nDone."]),
        (f"{CALL}{BODY}\n</tool", [F]),
        (f"{CALL}[{BODY}, {BODY}]{END_CALL}{CALL}[]{END_CALL} Done.", [F, F, "Done."]),
        (f"{CALL}[{BODY}, 1]{END_CALL}", [RawCall(f"{CALL}[{BODY}, 1]{END_CALL}")]),
        (f'{CALL}{{"name": "f", "arguments": {{"a": 1e999}}}}', [ToolCall("f", '{"a": 1e999}')]),
        (f'{CALL} {{"name": "f"}}{END_CALL}', [ToolCall("f", "{}")]),
        (CALL + json.dumps({"name": "f", "arguments": F.arguments}) + END_CALL, [F]),
        (f"{CALL}oops{END_CALL}{WRITTEN}", [f"{CALL}oops{END_CALL}", F]),
        (f"Wait.\n{CALL}{BODY[:-3]}", ["Wait.", RawCall(f"\n{CALL}{BODY[:-3]}")]),
        (f"Wait.\n{CALL}", ["Wait.", RawCall(f"\n{CALL}")]),
        (
            f'{CALL}\n{{"name": "f}}\n{END_CALL} Done.',
            [RawCall(f'{CALL}\n{{"name": "f}}\n{END_CALL}'), " Done."],
        ),
        (f"{THINK}\nHm.\n\nSo.\n{END_THINK}\n\nYes.", [Reasoning("Hm.\n\nSo."), "Yes."]),
        (f"\n{THINK}\n\n{END_THINK}\n\nYes.", ["Yes."]),
        (f"{THINK}Hm, a < b </th", [Reasoning("Hm, a < b </th")]),
        (f"{THINK}Like {WRITTEN}?{END_THINK}{WRITTEN}", [Reasoning(f"Like {WRITTEN}?"), F]),
        (f"{THINK}A{END_THINK}{WRITTEN}{THINK}B{END_THINK} C", [Reasoning("A"), F, Reasoning("\nB"), "C"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_reasoning_calls_and_prose_are_told_apart(text, expected):
    assert parse(text) == expected


@pytest.mark.parametrize(
    "text",
    [" a < b <tool ", f"Use the {CALL} tag and carry on", f"Put it in {THINK} and {END_THINK}.", " \n"],
)
def test_prose_may_mention_a_tag(text):
    assert parse(text) == [text]


@pytest.mark.parametrize("rest", ["[1]}</tool_call>", "[" * 100_000], ids=["list", "deep"])
def test_a_malformed_call_is_kept_but_is_no_prose(rest):
    text = f'{CALL}{{"name": "f", "arguments": {rest}'
    assert parse(text) == [RawCall(text)]


def test_a_reply_goes_on_from_what_the_prompt_opened():
    assert parse(f"Hm.\n{END_THINK}\n\nYes.", prefix=f"{THINK}\n") == [Reasoning("Hm."), "Yes."]
    opening = forced_call([Tool("f", {}, forced=True)])
    assert parse(f' {{"a": 1}}}}\n{END_CALL}\nYes.', prefix=opening) == [F, "Yes."]


@seeded
@given(awkward, cuts, st.sampled_from(["", THINK, CALL + "\n"]), st.booleans())
def test_the_result_does_not_depend_on_the_chunks(text, cuts, prefix, parse_calls):
    options = {"prefix": prefix, "parse_calls": parse_calls}
    assert parse(text, cuts, **options) == parse(text, range(len(text)), **options) == parse(text, **options)


@seeded
@given(awkward, cuts)
def test_no_text_is_lost_and_prose_knows_its_place(text, cuts):
    if not text.lstrip().startswith(THINK):
        assert "".join(part.text for part in parts(text, cuts, parse_calls=False)) == text
    for part in parts(text, cuts):
        if isinstance(part, Prose):  # Its first character may be the line break that stands for a call.
            assert text[part.start + 1 :].startswith(part.text[1:]) and part.text[0] in (
                text[part.start],
                "\n",
            )


@seeded
@given(words, words, st.lists(st.tuples(awkward, st.dictionaries(awkward, awkward, max_size=2))), cuts)
def test_a_whole_reply_comes_back_even_with_tags_in_its_calls(reasoning, prose, calls, cuts):
    written = [json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls]
    reply = f"{THINK}{reasoning}\n{END_THINK}{prose}" + "".join(f"\n{CALL}\n{c}\n{END_CALL}" for c in written)
    thought, said, *found = parse(reply, cuts)
    assert (thought, said) == (Reasoning(reasoning.strip()), prose.strip())
    assert [(call.name, json.loads(call.arguments)) for call in found] == calls


def test_each_part_is_given_as_soon_as_it_is_certain():
    parser = ReplyParser()
    chunks = ["<th", "ink>Hm <", "/think>One <to", "y <tool_call>", BODY, END_CALL]
    expected = [[], [Reasoning("Hm")], [Prose("One", 18)], [Prose(" <toy", 21)], [], [F]]
    assert [parser.add(chunk) for chunk in chunks] == expected
