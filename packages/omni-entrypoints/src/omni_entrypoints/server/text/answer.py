"""A chat request's output as text, reasoning, tool calls and audio, before it is given any shape."""

import uuid
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

from omni_core.outputs import Audio, Text
from omni_core.request import Tool, ToolCall
from omni_entrypoints.engine.call import Call
from omni_entrypoints.server.text.text_body import usage
from omni_models.processing.reply import Prose, RawCall, Reasoning, ReplyParser, ReplyPart


@dataclass
class Written:
    """What one chunk of the thinker's text adds to each field of the answer."""

    tokens: Text
    """The chunk, for its ids and logprobs."""
    content: str = ""
    transcript: str = ""
    """What is spoken of `content`: all but the calls that were not parsed."""
    reasoning: str = ""
    calls: dict[str, ToolCall] = field(default_factory=dict)
    """The tool calls, each under a newly made id."""


class Answer:
    def __init__(
        self, call: Call, thinker: str, tools: Sequence[Tool], one_call: bool, index: int = 0
    ) -> None:
        """`index` says which of the call's samples."""
        self.call, self.index, self.sample = call, index, call.samples[index]
        self.thinker = thinker
        self._one_call = one_call
        self._parser = ReplyParser(call.plan.reply_prefix, parse_calls=bool(tools))
        self._calls = self._tokens = 0
        self._aborted = False

    async def __aiter__(self) -> AsyncIterator[Written | Audio]:
        text_ended = False
        async for stage, chunk in self.sample:
            if isinstance(chunk, Audio):
                yield chunk
            elif isinstance(chunk, Text):
                self._tokens += len(chunk.token_ids)
                yield self._written(self._parser.add(chunk.text), chunk)
            elif stage == self.thinker:
                text_ended = True
                yield self._written(self._parser.finish(), Text(""))
        self._aborted = not self.sample.complete
        if not text_ended:
            yield self._written(self._parser.finish(), Text(""))

    @property
    def text_reason(self) -> str:
        if self._aborted:
            return "abort"
        reason = self.sample.finished[self.thinker].reason
        return "tool_calls" if self._calls and reason == "stop" else reason

    @property
    def reason(self) -> str:
        """The whole reply's finish reason, which is "length" if the speech was cut off."""
        cut = any(end.reason == "length" for end in self.sample.finished.values())
        return "length" if cut and not (self._calls or self._aborted) else self.text_reason

    @property
    def stop_reason(self) -> int | str | None:
        return None if self._aborted else self.sample.finished[self.thinker].stop_reason

    @property
    def usage(self) -> dict[str, int]:
        if end := self.sample.finished.get(self.thinker):
            return usage(end.tokens_in, end.tokens_out)
        return usage(len(self.call.plan.prompt_token_ids), self._tokens)

    def _written(self, parts: list[ReplyPart], tokens: Text) -> Written:
        written = Written(tokens)
        for part in parts:
            match part:
                case Prose(text):
                    written.content += text
                    written.transcript += text
                case RawCall(text):
                    written.content += text
                case Reasoning(text):
                    written.reasoning += text
                case ToolCall() if not (self._one_call and self._calls):
                    written.calls[f"call_{uuid.uuid4().hex[:24]}"] = part
                    self._calls += 1
        return written
