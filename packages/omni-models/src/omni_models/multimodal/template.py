"""Makes ids of a prompt with parts. What a message says stays text, even if it spells a control token."""

import json
import re
import secrets
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec
from transformers import Qwen2Tokenizer

from omni_core.hub import read_config
from omni_core.request import Message, Part, Tool, ToolCall
from omni_models.refusals import check_unicode
from omni_models.text.prompter import Prompter


class _TemplateFile(msgspec.Struct):
    chat_template: str


class Template(Prompter):
    """A control token in a message is broken by a mark on its way through the chat template. The text on
    either side of a mark is tokenized on its own."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        super().__init__(folder, vocab_size)
        self._control = re.compile("|".join(map(re.escape, self.vocabulary.special.values())))
        self._mark = secrets.token_hex(8)

    def render(
        self, messages: Sequence[Message], context: int, field: str, tools: Sequence[Tool] = ()
    ) -> str:
        marked = [
            Tool(self._marked(tool.name), json.loads(self._marked(json.dumps(tool.definition))), tool.forced)
            for tool in tools
        ]
        return super().render(messages, context, field, marked)

    def encode(self, text: str, context: int, field: str, add_special_tokens: bool = False) -> list[int]:
        check_unicode(text, field)
        ids = [id for piece in text.split(self._mark) for id in self.vocabulary.encode(piece)]
        return self._checked(ids, context, field)

    def _load_tokenizer(self, folder: Path) -> Any:
        tokenizer = Qwen2Tokenizer.from_pretrained(folder)
        # Transformers reads this file for its processors, but not for a tokenizer.
        if (path := folder / "chat_template.json").exists():
            tokenizer.chat_template = read_config(path, _TemplateFile).chat_template
        return tokenizer

    def _turn(self, message: Message) -> dict[str, Any]:
        # Written afresh, because JSON text can spell a control token with escapes.
        calls = [
            ToolCall(self._marked(call.name), self._marked(json.dumps(json.loads(call.arguments))))
            for call in message.tool_calls
        ]
        content = message.content
        turn = super()._turn(Message(message.role, "", calls))
        return turn | {"content": self._marked(content) if isinstance(content, str) else self._parts(content)}

    def _parts(self, parts: list[Part]) -> list[dict[str, str]]:
        result: list[dict[str, str]] = []
        for kind, run in groupby(parts, key=lambda part: part.type):
            texts = [part.text for part in run]
            if self._control.search(joined := "".join(texts)):
                texts = [self._marked(joined)]  # The token may lie across two parts.
            result += [{"type": kind, "text": text} if kind == "text" else {"type": kind} for text in texts]
        return result

    def _marked(self, text: str) -> str:
        return self._control.sub(lambda token: token[0][0] + self._mark + token[0][1:], text)
