"""Qwen's format of tool calls: JSON between <tool_call> and </tool_call>."""

import json
import re
from collections.abc import Sequence

import msgspec

from omni_core.request import Tool, ToolCall

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_QUOTING = re.compile(r'["\\]')


def opening(tools: Sequence[Tool]) -> str:
    """What a forced reply begins with, as a part of the prompt. It ends where Qwen's tokens do."""
    names = [tool.name for tool in tools if tool.forced]
    if len(names) == 1:
        return f'{OPEN}\n{{"name": {json.dumps(names[0], ensure_ascii=False)}, "arguments":'
    return f'{OPEN}\n{{"name": "' if names else ""


class _Call(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw(b"{}")


class ToolParser:
    """Splits a reply into content and calls as it is written, the same however it is cut into pieces.

    A call is given when it is whole. What is not a valid call stays content, tags included, and
    whitespace next to a call is dropped.
    """

    def __init__(self, tools: Sequence[Tool] = ()) -> None:
        self._held = ""
        """What may be the start of a tag."""
        self._space = ""
        self._after_call = False
        self._has_content = False
        self._body: list[str] | None = None
        self._quoted = self._escaped = False
        self.add(opening(tools))

    def add(self, text: str) -> list[str | ToolCall]:
        found: list[str | ToolCall] = []
        text = self._held + text
        while True:
            tag = OPEN if self._body is None else CLOSE
            before, whole, text = text.partition(tag)
            if not whole:
                keep = next((n for n in range(len(tag) - 1, 0, -1) if before.endswith(tag[:n])), 0)
                before, self._held = before[: len(before) - keep], before[len(before) - keep :]
            if self._body is None:
                found += self._content(before)
                self._body = [] if whole else None
            else:
                self._extend(self._body, before)
                if whole and self._quoted:
                    self._extend(self._body, CLOSE)
                elif whole:
                    found += self._close("".join(self._body), CLOSE)
            if not whole:
                return found

    def finish(self) -> list[str | ToolCall]:
        """A call that lacks only its closing tag counts: `stop` or a token limit may have cut that."""
        held, self._held = self._held, ""
        found = self._content(held) if self._body is None else self._close("".join(self._body), held)
        return [*found, self._space] if self._space and not self._after_call else found

    def _extend(self, body: list[str], text: str) -> None:
        """Follows JSON's strings, in which a closing tag closes nothing."""
        body.append(text)
        skip = 0 if self._escaped else -1
        for mark in _QUOTING.finditer(text):
            if mark.start() == skip:
                continue
            if mark[0] == '"':
                self._quoted = not self._quoted
            elif self._quoted:
                skip = mark.end()
        self._escaped = skip == len(text)

    def _close(self, body: str, tag: str) -> list[str | ToolCall]:
        self._body, self._quoted, self._escaped = None, False, False
        try:
            call = msgspec.json.decode(body, type=_Call)
            arguments = bytes(call.arguments).decode()
            if arguments.startswith('"'):  # Some models quote the object.
                arguments = msgspec.json.decode(arguments, type=str)
            msgspec.json.decode(arguments, type=dict)
        except (ValueError, RecursionError):
            return self._content(OPEN + body + tag)
        self._after_call = True
        return [ToolCall(call.name, arguments)]

    def _content(self, text: str) -> list[str | ToolCall]:
        if not (words := text.rstrip()):
            self._space += text
            return []
        content = self._space + words
        if self._after_call:
            content = "\n" * self._has_content + content.lstrip()
        self._space, self._after_call, self._has_content = text[len(words) :], False, True
        return [content]
