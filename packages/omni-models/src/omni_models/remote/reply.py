"""A chat server's stream of chunks, as the text that a local thinker would have written.

Reasoning and tool calls get the tags of `omni_models.processing.reply`, so all that follows the thinker
treats both kinds alike.
"""

import json
from typing import Any

import msgspec

from omni_core.errors import UpstreamError
from omni_core.outputs import FinishReason
from omni_models.processing.reply import CALL, END_CALL, END_THINK, THINK

MAX_CHARACTERS = 1 << 20


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _CallPiece(msgspec.Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Part(msgspec.Struct):
    text: str | None = None
    thinking: "str | list[_Part] | None" = None


class _Delta(msgspec.Struct):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_CallPiece] | None = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None
    finish_reason: str | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: Any = None
    object: Any = None
    modality: str | None = None


class _Call(msgspec.Struct):
    id: str | None
    name: str = ""
    arguments: list[str] = []

    @property
    def text(self) -> str:
        arguments = "".join(self.arguments).strip() or "{}"
        return f'{CALL}\n{{"name": {json.dumps(self.name)}, "arguments": {arguments}}}\n{END_CALL}'


class Reply:
    def __init__(self) -> None:
        self.reason: FinishReason | None = None
        self.usage = Usage()
        self.size = 0
        """The characters received."""
        self.has_modalities = False
        """Whether the chunks name their modality, as those of Omni and vLLM-Omni do."""
        self._calls: list[_Call] = []
        self._latest: dict[int | None, _Call] = {}
        self._thinking = self._answering = False
        self._thought = ""
        """The last characters of the reasoning."""

    def add(self, data: bytes) -> str:
        """The text that a chunk adds. Calls are held until `finish`, since their pieces may interleave."""
        try:
            chunk = msgspec.json.decode(data, type=_Chunk)
        except (ValueError, RecursionError) as error:
            raise UpstreamError(f"The thinker's server sent no chat completion chunk: {error}.") from None
        if chunk.error or chunk.object == "error":
            raise UpstreamError(f"The thinker's server failed: {error_message(data)}")
        self.usage = chunk.usage or self.usage
        self.has_modalities |= chunk.modality is not None
        if chunk.modality not in (None, "text"):  # Its content is a file in base64.
            return ""
        text = ""
        for choice in (chunk.choices or ())[:1]:
            text = self._delta(choice.delta or _Delta())
            if choice.finish_reason in ("abort", "error", "content_filter"):
                raise UpstreamError(f"The thinker's server broke the answer off: {choice.finish_reason}.")
            if choice.finish_reason:
                self.reason = "length" if choice.finish_reason == "length" else "stop"
        if self.size > MAX_CHARACTERS:
            raise UpstreamError(f"The thinker's answer is over {MAX_CHARACTERS} characters. Set max_tokens.")
        return text

    def finish(self) -> str:
        return "".join(self._answer(call.text) for call in self._calls)

    def _delta(self, delta: _Delta) -> str:
        parts = delta.content if isinstance(delta.content, list) else []
        thought = "".join(_text(part.thinking) for part in parts)
        reasoning = delta.reasoning or delta.reasoning_content or thought
        content = _text(delta.content) or delta.refusal or ""
        self.size += len(reasoning) + len(content)
        for piece in delta.tool_calls or ():
            # Some servers number no call, or all alike. A new id then begins a new call.
            call = self._latest.get(piece.index)
            if call is None or (piece.id and piece.id != call.id):
                call = self._latest[piece.index] = _Call(piece.id)
                self._calls.append(call)
            function = piece.function or _Function()
            call.name = function.name or call.name
            given = function.arguments or ""
            call.arguments.append(given if isinstance(given, str) else json.dumps(given, ensure_ascii=False))
            self.size += len(function.name or "") + len(call.arguments[-1]) + 1
        text = ""
        if reasoning and not self._answering:  # Later, its tags would be read aloud.
            text, self._thinking = THINK * (not self._thinking) + self._reasoning(reasoning), True
        return text + (self._answer(content) if content else "")

    def _reasoning(self, text: str) -> str:
        """A closing tag within it gets a space, or the rest would be taken for the answer."""
        text = (self._thought + text).replace(END_THINK, f"{END_THINK[:-1]} >")[len(self._thought) :]
        self._thought = (self._thought + text)[-len(END_THINK) :]
        return text

    def _answer(self, text: str) -> str:
        closing, self._thinking = END_THINK * self._thinking, False
        self._answering |= bool(text.strip())
        return closing + text


def _text(content: str | list[_Part] | None) -> str:
    return content if isinstance(content, str) else "".join(part.text or "" for part in content or ())


def error_message(body: bytes) -> str:
    """The words of an error's body, on one line."""
    try:
        said = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        said = body.decode(errors="replace")
    for key in ("error", "message"):
        said = said.get(key, said) if isinstance(said, dict) else said
    return " ".join(str(said).split())
