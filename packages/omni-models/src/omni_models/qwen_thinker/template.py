"""The chat template of the Omni models, whose messages have parts for media."""

from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec
from transformers import Qwen2Tokenizer

from omni_core.hub import read_config
from omni_core.request import Message
from omni_models.processing.chat import Prompter


class _TemplateFile(msgspec.Struct):
    chat_template: str


class Template(Prompter):
    def _load_tokenizer(self, folder: Path) -> Any:
        tokenizer = Qwen2Tokenizer.from_pretrained(folder)
        # Transformers reads this file for its processors, but not for a tokenizer.
        if (path := folder / "chat_template.json").exists():
            tokenizer.chat_template = read_config(path, _TemplateFile).chat_template
        return tokenizer

    def _content(self, message: Message) -> str | list[dict[str, str]]:
        if isinstance(message.content, str):
            return super()._content(message)
        parts: list[dict[str, str]] = []
        for kind, run in groupby(message.content, key=lambda part: part.type):
            texts = [part.text for part in run]
            joined = "".join(texts)
            if (escaped := self.vocabulary.escape(joined)) != joined:
                texts = [escaped]  # A control token may lie across two parts.
            parts += [{"type": kind, "text": text} if kind == "text" else {"type": kind} for text in texts]
        return parts
