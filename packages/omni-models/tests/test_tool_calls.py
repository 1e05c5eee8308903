import json
from itertools import groupby, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_core.request import ToolCall
from omni_models.text.tools import CLOSE, OPEN, ToolParser

seeded = settings(max_examples=200, deadline=None, derandomize=True, database=None)
CALL = '{"name": "f", "arguments": {"a": 1}}'
F = ToolCall("f", '{"a": 1}')
awkward = st.lists(st.sampled_from([OPEN, CLOSE, CALL, "<tool", "</", *'<>"\\{} \né'])).map("".join)
cuts = st.lists(st.integers(0, 300))


def parse(text, cuts=()):
    """With neighbouring pieces of content joined."""
    parser = ToolParser()
    found = [item for a, b in pairwise([0, *sorted(cuts), None]) for item in parser.add(text[a:b])]
    runs = groupby([*found, *parser.finish()], type)
    return [item for kind, run in runs for item in (["".join(run)] if kind is str else run)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"\n{OPEN}\n{CALL}\n{CLOSE}\n{OPEN}{CALL}{CLOSE}\n", [F, F]),
        (f"Wait. \n{OPEN}{CALL}{CLOSE} Done.", ["Wait.", F, "\nDone."]),
        (f"{OPEN}{CALL}\n</tool", [F]),
        (f'{OPEN}{{"name": "f"}}{CLOSE}', [ToolCall("f", "{}")]),
        (OPEN + json.dumps({"name": "f", "arguments": F.arguments}) + CLOSE, [F]),
        (f"{OPEN}oops{CLOSE}{OPEN}{CALL}{CLOSE}", [f"{OPEN}oops{CLOSE}", F]),
        (f'{OPEN}{{"name": "f", "arguments": [1]}}{CLOSE}', None),
        (f'{OPEN}{{"name": "f", "arguments": {"[" * 100_000}', None),
        (OPEN + CALL[:-3], None),
        (" a < b <tool ", None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_calls_are_found_and_all_else_stays_content(text, expected):
    assert parse(text) == (expected or [text])


@seeded
@given(awkward, cuts)
def test_the_result_does_not_depend_on_the_cuts_and_no_text_is_lost(text, cuts):
    whole = parse(text)
    assert parse(text, cuts) == parse(text, range(len(text))) == whole
    if not any(isinstance(item, ToolCall) for item in whole):
        assert "".join(whole) == text


@seeded
@given(st.lists(st.tuples(awkward, st.dictionaries(awkward, awkward, max_size=2)), max_size=3), cuts)
def test_any_calls_come_back_even_with_tags_in_their_strings(calls, cuts):
    written = [json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls]
    found = parse("\n".join(f"{OPEN}\n{call}\n{CLOSE}" for call in written), cuts)
    assert [(call.name, json.loads(call.arguments)) for call in found] == calls


def test_content_and_calls_are_given_as_soon_as_they_are_certain():
    parser = ToolParser()
    pieces = ["One <to", "y <tool_call>", CALL, CLOSE]
    assert [parser.add(piece) for piece in pieces] == [["One"], [" <toy"], [], [F]]
