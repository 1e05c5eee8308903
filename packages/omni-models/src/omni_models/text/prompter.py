"""Checks a request's prompt, in any of its three forms, and makes it ids that fit the thinker."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from omni_core.errors import ConfigError, InvalidRequestError
from omni_core.request import Message, Request, Tool
from omni_core.sampling import SamplingParams
from omni_models.refusals import check_unicode
from omni_models.text.tools import OPEN, opening
from omni_models.text.vocabulary import Vocabulary

MAX_CHARACTERS_PER_TOKEN = 16
"""A prompt with more characters than this for each token of the context is not even tokenized."""


def prompt_field(request: Request) -> str | None:
    """The name of the one field that holds the prompt."""
    given = [
        name for name in ("prompt", "prompt_token_ids", "messages") if getattr(request, name) is not None
    ]
    if len(given) > 1:
        raise InvalidRequestError(f"Give only one of {' and '.join(given)}.", given[1])
    return given[0] if given else None


def check_sampling(sampling: SamplingParams) -> None:
    if sampling.stop_strings and not sampling.detokenize:
        raise InvalidRequestError("stop strings need detokenize=True. Or use stop_token_ids.", "stop")
    if sampling.extra_args:
        raise InvalidRequestError("This model takes no extra_args. Leave them out.", "extra_args")


def text_of(message: Message) -> str:
    """The words of a message, without its media."""
    if isinstance(message.content, str):
        return message.content
    return "\n".join(part.text for part in message.content if part.type == "text")


class Prompter:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        self.vocabulary, self._vocab_size = Vocabulary(folder), vocab_size
        try:
            self.tokenizer = self._load_tokenizer(folder)
        except (OSError, ValueError) as error:
            raise ConfigError(f"Cannot load the tokenizer in {folder}: {error}") from error

    @property
    def calls_tools(self) -> bool:
        return OPEN in str(self.tokenizer.chat_template)

    def check_tools(self, request: Request) -> None:
        used = any(message.tool_calls or message.role == "tool" for message in request.messages or ())
        if (request.tools or used) and not self.calls_tools:
            raise InvalidRequestError(
                "This model's chat template has no tool format. Leave out tools, tool calls and their "
                "results, or use a model that has one.",
                "tools" if request.tools else "messages",
            )
        if request.tools and request.messages is None:
            raise InvalidRequestError("tools go into the chat template: send them with messages.", "tools")

    def ids(self, request: Request, context: int, add_special_tokens: bool = True) -> list[int]:
        """The prompt as it stands, or `messages` in the chat template."""
        if prompt_field(request) is None:
            raise InvalidRequestError("Give one of prompt, prompt_token_ids and messages.", "prompt")
        self.check_tools(request)
        if request.messages is not None:
            text = self.render(request.messages, context, "messages", request.tools)
            return self.encode(text, context, "messages")
        if request.prompt is not None:
            self._check_size(len(request.prompt), context, "prompt")
            return self.encode(request.prompt, context, "prompt", add_special_tokens)
        return self._checked(request.prompt_token_ids or [], context, "prompt_token_ids")

    def render(
        self, messages: Sequence[Message], context: int, field: str, tools: Sequence[Tool] = ()
    ) -> str:
        if not messages:
            raise InvalidRequestError("messages is empty. Send at least one.", field)
        # The template gives even an empty message a token.
        self._check_size(sum(len(text_of(m)) or MAX_CHARACTERS_PER_TOKEN for m in messages), context, field)
        if not self.tokenizer.chat_template:
            raise InvalidRequestError("This model has no chat template. Send a prompt, not messages.", field)
        turns = [self._turn(message) for message in messages]
        shown = [tool.definition for tool in tools]
        try:
            text = self.tokenizer.apply_chat_template(
                turns, tools=shown or None, tokenize=False, add_generation_prompt=True
            )
        except (TemplateError, TypeError) as error:  # The second is how a template for text meets parts.
            raise InvalidRequestError(f"The chat template refuses the messages: {error}", field) from None
        self._check_size(len(text), context, field)  # Tools and their calls count too.
        return text + opening(tools)

    def encode(self, text: str, context: int, field: str, add_special_tokens: bool = False) -> list[int]:
        check_unicode(text, field)
        return self._checked(self.vocabulary.encode(text, add_special_tokens), context, field)

    def _load_tokenizer(self, folder: Path) -> Any:
        """Transformers' own, which holds the chat template."""
        # Late, for a cascade without a thinker; and not `AutoTokenizer`, which takes seconds more to import.
        from transformers import PreTrainedTokenizerFast

        return PreTrainedTokenizerFast.from_pretrained(folder)

    def _turn(self, message: Message) -> dict[str, Any]:
        turn: dict[str, Any] = {"role": message.role, "content": text_of(message)}
        if message.tool_calls:
            # Some templates would quote arguments that are JSON text a second time.
            calls = [
                {"name": call.name, "arguments": json.loads(call.arguments)} for call in message.tool_calls
            ]
            turn["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        return turn

    def _check_size(self, characters: int, context: int, field: str) -> None:
        if characters > (limit := context * MAX_CHARACTERS_PER_TOKEN):
            raise InvalidRequestError(
                f"The prompt has {characters} characters; the limit is {limit} for a context of {context} "
                "tokens. Shorten it, or raise max_model_len.",
                field,
            )

    def _checked(self, ids: list[int], context: int, field: str) -> list[int]:
        if not ids:
            raise InvalidRequestError(f"{field} is empty. Give the model something to go on from.", field)
        if len(ids) >= context:
            raise InvalidRequestError(
                f"The prompt has {len(ids)} tokens, and the context of {context} must also hold the answer. "
                "Shorten it, or raise max_model_len.",
                field,
            )
        for id in ids:
            if type(id) is not int or not 0 <= id < self._vocab_size:
                raise InvalidRequestError(
                    f"{field} holds the token {id!r:.40}; this model's are 0 to {self._vocab_size - 1}.",
                    field,
                )
        return ids
