"""Writes a `Grammar` in llguidance's dialect of Lark, in the format that `processing/reply.py` parses."""

import json
import re
from typing import Any

from llguidance import LLMatcher, LLParserLimits, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from omni_core.errors import InvalidRequestError
from omni_core.structured_outputs import StructuredOutputsParams
from omni_models.processing.constraints import Function, Grammar
from omni_models.processing.reply import CALL, END_CALL, END_THINK, THINK

LIMITS = LLParserLimits(verbose_errors=False)
WHITESPACE = r" ?|\n[ \t]{0,20}"
"""The whitespace between JSON's tokens. With no bound, a model that wants to write something else may write
blanks until its token limit."""
COMPACT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANY_OBJECT = '{"type": "object"}'
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"([1-9]\d\d\d|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DATE = rf"({_LEAP_YEAR}-02-29|{_YEAR}-(02-([01]\d|2[0-8])|(0[13-9]|1\d)-\d\d))"
_TIME = r"\d\d:\d\d:[0-5]"
FORMATS = {"date": f"^{_DATE}", "date-time": f"^{_DATE}.{_TIME}", "time": f"^{_TIME}"}
"""Patterns beside llguidance's own, which let through what Python cannot parse: the year 0, a 29 February in
any year, and leap seconds."""
_HEX = "[0-9a-f]"
OWN_FORMATS = dict.fromkeys(("path", "password"), "") | {
    f"uuid{n}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}$"
    for n in range(1, 9)
}
"""Pydantic's formats, which llguidance would refuse, with the patterns that replace them."""
_DATA = ("const", "enum", "default", "examples")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
# Without no_forcing, only one spelling in tokens would be allowed wherever the grammar fixes the text, which
# bad_words may ban.
HEAD = rf"""%llguidance {{"no_forcing": true}}
ANY: /(?s:.*)/
REASONING: ((ANY "{END_THINK}") & ~(ANY "{END_THINK}" /(?s:.+)/)) /\n{{0,2}}/
THOUGHT: "{THINK}" REASONING
PROSE: ANY & ~(ANY "{CALL}" ANY)
TO_CALL: (ANY "{CALL}") & ~(ANY "{CALL}" /(?s:.+)/)
UNREASONED: ~(/\s*/ "{THINK}" ANY)
FIRST_PROSE: PROSE & UNREASONED
FIRST_TO_CALL: TO_CALL & UNREASONED
"""
Part = dict[str, Any]
"""A grammar in llguidance's list of them."""


def write(grammar: Grammar) -> str:
    """Raises `InvalidRequestError` for a part that cannot be enforced."""
    parts = {f"arguments{n}": _arguments(function) for n, function in enumerate(grammar.functions)}
    if grammar.output:
        parts["output"] = _output(grammar.output)
    rules = HEAD + f"start: {_start(grammar)}\n" + (_calls(grammar.functions) if grammar.functions else "")
    named = [{"name": name, **part} for name, part in parts.items()]
    return json.dumps({"grammars": [{"lark_grammar": rules}, *named]})


def _start(grammar: Grammar) -> str:
    more = "next_call*" if grammar.parallel else ""
    if grammar.forced:
        return f"{'rest0' if len(grammar.functions) == 1 else 'named'} {more}"
    reasoning = {"none": "", "optional": "THOUGHT?", "open": "REASONING"}[grammar.reasoning]
    if grammar.output:
        return (
            f'{reasoning} (@output | "{CALL}" call {more})' if grammar.functions else f"{reasoning} @output"
        )
    after_call = "(TO_CALL call)* PROSE?" if grammar.parallel else "PROSE?"
    free = f"(PROSE? | TO_CALL call {after_call})"
    if grammar.reasoning == "optional":
        return f"THOUGHT {free} | FIRST_PROSE? | FIRST_TO_CALL call {after_call}"
    return f"{reasoning} {free}"


def _calls(functions: list[Function]) -> str:
    """`named` and `rest0` go on from the two forms of `forced_call`."""
    names = [json.dumps(function.name, ensure_ascii=False)[1:] + ', "arguments":' for function in functions]
    opening, closing = _literal('\n{"name": "'), _literal("}\n" + END_CALL)
    rules = [
        f'next_call: "\\n{CALL}" call',
        f"call: {opening} named",
        "named: " + " | ".join(f"{_literal(name)} rest{n}" for n, name in enumerate(names)),
        *(f'rest{n}: " " @arguments{n} {closing}' for n in range(len(names))),
    ]
    return "\n".join(rules)


def _arguments(function: Function) -> Part:
    if function.schema is not None:
        if not (fault := _fault(part := _json(function.schema, COMPACT))):
            return part
        if function.strict:
            raise InvalidRequestError(
                f"In tools, the parameters of {function.name!r:.80} cannot be enforced: {fault}. Change "
                "them, or leave strict out.",
                "tools",
            )
        if not _fault(part := _json(function.schema, COMPACT | {"lenient": True, "coerce_one_of": True})):
            return part
    return _json(ANY_OBJECT, COMPACT)


def _output(output: StructuredOutputsParams) -> Part:
    try:
        fault = _fault(part := _output_part(output))
    except Exception as error:  # The converter for GBNF raises nothing narrower.
        fault = shortened(str(error))
    if fault:
        raise InvalidRequestError(f"{output.field} cannot be enforced: {fault}. Change it.", output.field)
    return part


def _output_part(output: StructuredOutputsParams) -> Part:
    if output.regex is not None:
        return {"lark_grammar": f"start: /{regex_to_lark(output.regex, 'dw')}/"}
    if output.choice is not None:
        return {"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(_literal, output.choice))}
    if output.grammar is not None:
        return {"lark_grammar": any_to_lark(output.grammar)}
    pattern = WHITESPACE if output.whitespace_pattern is None else output.whitespace_pattern
    spacing = COMPACT if output.disable_any_whitespace else {"whitespace_pattern": pattern}
    return _json(str(output.json or ANY_OBJECT), spacing)


def _json(schema: str, options: dict[str, Any]) -> Part:
    root = json.loads(schema)
    return {"json_schema": _for_llguidance(root, root) | {"x-guidance": options}}


def _for_llguidance(schema: Any, root: dict[str, Any]) -> Any:
    if isinstance(schema, list):
        return [_for_llguidance(one, root) for one in schema]
    if not isinstance(schema, dict):
        return schema
    for key, value in schema.items():
        if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
            schema[key] = {name: _for_llguidance(one, root) for name, one in value.items()}
        elif key not in _DATA:
            schema[key] = _for_llguidance(value, root)
    name = str(schema.get("format"))
    if name in OWN_FORMATS:
        del schema["format"]
    pattern = FORMATS.get(name) or OWN_FORMATS.get(name)
    if pattern and isinstance(others := schema.get("allOf", []), list):
        schema["allOf"] = [*others, {"pattern": pattern}]
    if keys := _listed_keys(schema, root):
        del schema["propertyNames"]
        # One pattern, since a copy of the values' schema for each key would multiply with each level.
        by_key = {f"^({'|'.join(map(re.escape, keys))})$": schema.get("additionalProperties", True)}
        schema |= {"patternProperties": by_key, "additionalProperties": False}
    return schema


def _listed_keys(schema: dict[str, Any], root: dict[str, Any]) -> list[str] | None:
    """The keys of Pydantic's dict that is keyed by an Enum or a Literal. llguidance has no propertyNames."""
    names = schema.get("propertyNames")
    if not isinstance(names, dict) or schema.keys() & {"properties", "patternProperties"}:
        return None
    if names.keys() == {"$ref"} and isinstance(defined := root.get("$defs"), dict):
        names = defined.get(str(names["$ref"]).removeprefix("#/$defs/"))
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return None
    match {key: value for key, value in names.items() if key not in ("type", "title", "description")}:
        case {"enum": list(keys), **others} if not others:
            return [key for key in keys if isinstance(key, str)]
        case {"const": str(key), **others} if not others:
            return [key]
    return None


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _fault(part: Part) -> str:
    return shortened(LLMatcher.validate_grammar(json.dumps({"grammars": [part]}), limits=LIMITS))


def shortened(error: str) -> str:
    """One of llguidance's errors on one line. It may quote a long grammar before it gives the cause."""
    text = " ".join(error.split()).rstrip(".")
    return text if len(text) <= 300 else f"{text[:150]} ... {text[-150:]}"
