"""The reply parser: splits what a thinker writes into reasoning, tool calls and prose.

The format is Qwen's. Reasoning opens the reply, between <think> and </think>. A tool call is JSON between
<tool_call> and </tool_call>; some models list several there. A worker runs the parser to decide what is
spoken, and a frontend runs it on the same text to fill the fields of its response.
"""

import json
import re
from collections.abc import Sequence

import msgspec

from omni_core.request import Tool, ToolCall

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
TAGS = (THINK, END_THINK, CALL, END_CALL)

# A sentence may mention the tag, so it opens a call only before JSON or a line break.
_OPENERS = (THINK, *(CALL + space + first for space in ("", " ") for first in "{[\r\n"))
_OPENER = re.compile("|".join(map(re.escape, _OPENERS)))
_QUOTING = re.compile(r'["\\\n]')


class Prose(msgspec.Struct, frozen=True):
    """Text for the user. It is all that is spoken."""

    text: str
    start: int
    """Its offset in the reply, in characters."""


class Reasoning(msgspec.Struct, frozen=True):
    text: str


class RawCall(msgspec.Struct, frozen=True):
    """A tool call as the model wrote it, tags included: it is malformed, or the caller gave no tools."""

    text: str


ReplyPart = Prose | Reasoning | RawCall | ToolCall


class _Call(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw(b"{}")


def forced_call(tools: Sequence[Tool]) -> str:
    """The start of the call that `tool_choice` forces, for the prompt. It ends where Qwen's tokens do."""
    names = [tool.name for tool in tools if tool.forced]
    if len(names) == 1:
        return f'{CALL}\n{{"name": {json.dumps(names[0], ensure_ascii=False)}, "arguments":'
    return f'{CALL}\n{{"name": "' if names else ""


def prose_of(reply: str, prefix: str = "") -> str:
    """The prose of a whole reply."""
    parser = ReplyParser(prefix)
    return "".join(part.text for part in [*parser.add(reply), *parser.finish()] if isinstance(part, Prose))


class ReplyParser:
    """A streaming parser whose result does not depend on how the reply is chunked.

    Prose and reasoning come as soon as they can be no part of a tag, and a call when it is whole.
    Whitespace next to reasoning or to a parsed call is dropped. Nothing else is.
    """

    def __init__(self, prefix: str = "", parse_calls: bool = True) -> None:
        """`prefix` is the start of the reply that the prompt already holds, such as an open <think>."""
        self._parse_calls = parse_calls
        self._inside: str | None = None
        """The tag that is open."""
        self._text = ""
        """Input that is not consumed yet. Between calls of `add`, it may be the start of a tag."""
        self._position = -len(prefix)
        """The offset of `_text` in the reply."""
        self._space = ""
        """Whitespace just before `_text`, which is kept or dropped by what follows it."""
        self._last: type[ReplyPart] | None = None
        self._has_content = self._has_reasoning = False
        self._body: list[str] = []
        self._quoted = self._escaped = False
        self.add(prefix)
        self._space = ""

    def add(self, text: str) -> list[ReplyPart]:
        self._text += text
        parts: list[ReplyPart] = []
        states = {None: self._outside, THINK: self._in_reasoning, CALL: self._in_call}
        while states[self._inside](parts):
            pass
        return parts

    def finish(self) -> list[ReplyPart]:
        """A call that lacks only its closing tag counts: a stop string or a token limit may have cut that."""
        parts: list[ReplyPart] = []
        if self._inside == THINK:
            self._reasoning(len(self._text), parts)
            return parts
        if self._inside == CALL:
            self._end_call(self._take(len(self._text)), parts)
        elif self._text.startswith(CALL):
            self._raw_call(self._take(len(self._text)), parts)
        else:
            self._prose(len(self._text), parts)
        if self._space and self._last is RawCall:
            parts.append(RawCall(self._space))
        elif self._space and self._last in (Prose, None):
            parts.append(Prose(self._space, self._position - len(self._space)))
        return parts

    # The three states. Each consumes what it can, and says whether it has found a tag.

    def _outside(self, parts: list[ReplyPart]) -> bool:
        match = _OPENER.search(self._text)
        self._prose(match.start() if match else self._certain(_OPENERS), parts)
        if not match:
            return False
        if match[0] != THINK:
            self._take(len(CALL))
            self._inside = CALL
        elif self._has_content:
            self._prose(len(THINK), parts)
        else:
            self._take(len(THINK))
            self._inside, self._last = THINK, None
        return True

    def _in_reasoning(self, parts: list[ReplyPart]) -> bool:
        end = self._text.find(END_THINK)
        self._reasoning(end if end >= 0 else self._certain([END_THINK]), parts)
        if end >= 0:
            self._take(len(END_THINK))
            self._inside, self._last, self._space = None, Reasoning, ""
        return end >= 0

    def _in_call(self, parts: list[ReplyPart]) -> bool:
        end = self._text.find(END_CALL)
        self._extend_call(self._take(end if end >= 0 else self._certain([END_CALL])))
        if end >= 0 and self._quoted:
            self._extend_call(self._take(len(END_CALL)))
        elif end >= 0:
            self._end_call(self._take(len(END_CALL)), parts)
        return end >= 0

    def _certain(self, tags: Sequence[str]) -> int:
        """How many characters of `_text` can be no part of one of `tags`."""
        start = self._text.rfind("<")
        is_open = start >= 0 and any(tag.startswith(self._text[start:]) for tag in tags)
        return start if is_open else len(self._text)

    def _take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        self._position += count
        return taken

    def _take_words(self, count: int) -> str:
        """The held whitespace and `count` characters, less the whitespace at their end, which is held."""
        text = self._take(count)
        if not (words := text.rstrip()):
            self._space += text
            return ""
        held, self._space = self._space, text[len(words) :]
        return held + words

    def _prose(self, count: int, parts: list[ReplyPart]) -> None:
        if text := self._take_words(count):
            if self._last in (Reasoning, ToolCall):
                text = "\n" * self._has_content + text.lstrip()
            parts.append(Prose(text, self._position - len(self._space) - len(text)))
            self._last, self._has_content = Prose, True

    def _reasoning(self, count: int, parts: list[ReplyPart]) -> None:
        if text := self._take_words(count):
            if self._last is not Reasoning:
                text = "\n" * self._has_reasoning + text.lstrip()
            parts.append(Reasoning(text))
            self._last, self._has_reasoning = Reasoning, True

    def _extend_call(self, text: str) -> None:
        """Follows JSON's strings, in which a closing tag closes nothing."""
        self._body.append(text)
        skip = 0 if self._escaped else -1
        for mark in _QUOTING.finditer(text):
            if mark[0] == "\n":  # No valid string holds one, so a missing quote costs only its line.
                self._quoted = False
            elif mark.start() == skip:
                continue
            elif mark[0] == '"':
                self._quoted = not self._quoted
            elif self._quoted:
                skip = mark.end()
        self._escaped = skip == len(text)

    def _end_call(self, tag: str, parts: list[ReplyPart]) -> None:
        body = "".join(self._body)
        self._inside, self._body, self._quoted, self._escaped = None, [], False, False
        if self._parse_calls and (calls := _parse_calls(body)) is not None:
            parts += calls
            self._last, self._space = ToolCall, ""
        else:
            self._raw_call(CALL + body + tag, parts)

    def _raw_call(self, text: str, parts: list[ReplyPart]) -> None:
        space = "\n" * self._has_content if self._last in (Reasoning, ToolCall) else self._space
        parts.append(RawCall(space + text))
        self._last, self._space, self._has_content = RawCall, "", True


def _parse_calls(body: str) -> list[ToolCall] | None:
    try:
        calls = msgspec.json.decode(body, type=_Call | list[_Call])
        return list(map(_checked_call, calls if isinstance(calls, list) else [calls]))
    except (ValueError, RecursionError):
        return None


def _checked_call(call: _Call) -> ToolCall:
    arguments = bytes(call.arguments).decode()
    if arguments.startswith('"'):  # Some models quote the object.
        arguments = msgspec.json.decode(arguments, type=str)
    msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])  # Raw, since a number may be of any size.
    return ToolCall(call.name, arguments)
