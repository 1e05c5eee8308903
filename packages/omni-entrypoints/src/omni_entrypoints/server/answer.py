"""A chat request's output as text, tool calls and sound, before it is given any shape."""

import uuid
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

from omni_core.outputs import Audio, Text
from omni_core.request import Tool, ToolCall
from omni_entrypoints.call import Call
from omni_entrypoints.server.text_body import usage
from omni_models.text.tools import ToolParser


@dataclass
class Written:
    content: str = ""
    calls: dict[str, ToolCall] = field(default_factory=dict)
    """By a new id."""
    tokens: Text = field(default_factory=lambda: Text(""))
    """The chunk that brought them, for its ids and logprobs."""


class Answer:
    def __init__(self, call: Call, thinker: str, tools: Sequence[Tool], one_call: bool) -> None:
        self.call = call
        self.thinker = thinker
        self._one_call = one_call
        self._parser = ToolParser(tools) if tools else None
        self._calls = self._tokens = 0
        self._has_content = self._aborted = False

    async def __aiter__(self) -> AsyncIterator[Written | Audio]:
        """With tools, sound waits for the first content: a reply of calls alone is not read aloud."""
        held: list[Audio] = []
        async for stage, chunk in self.call:
            if isinstance(chunk, Audio):
                held.append(chunk)
            elif isinstance(chunk, Text):
                self._tokens += len(chunk.token_ids)
                written = self._written(self._parser.add(chunk.text) if self._parser else [chunk.text])
                written.tokens = chunk
                yield written
            elif stage == self.thinker and self._parser:
                yield self._written(self._parser.finish())
                if self._calls and not self._has_content:
                    return
                self._parser = None
            if self._has_content or not self._parser:
                while held:
                    yield held.pop(0)
        self._aborted = not self.call.complete
        if self._parser:
            yield self._written(self._parser.finish())

    @property
    def text_reason(self) -> str:
        if self._aborted:
            return "abort"
        reason = self.call.finished[self.thinker].reason
        return "tool_calls" if self._calls and reason == "stop" else reason

    @property
    def reason(self) -> str:
        """Speech that was cut off makes the whole reply's reason "length"."""
        cut = any(end.reason == "length" for end in self.call.finished.values())
        return "length" if cut and not (self._calls or self._aborted) else self.text_reason

    @property
    def stop_reason(self) -> int | str | None:
        return None if self._aborted else self.call.finished[self.thinker].stop_reason

    @property
    def usage(self) -> dict[str, int]:
        if end := self.call.finished.get(self.thinker):
            return usage(end.tokens_in, end.tokens_out)
        return usage(len(self.call.plan.prompt_token_ids), self._tokens)

    def _written(self, pieces: list[str | ToolCall]) -> Written:
        written = Written()
        for piece in pieces:
            if isinstance(piece, str):
                written.content += piece
                self._has_content |= bool(piece)
            elif not (self._one_call and self._calls):
                written.calls[f"call_{uuid.uuid4().hex[:24]}"] = piece
                self._calls += 1
        return written
