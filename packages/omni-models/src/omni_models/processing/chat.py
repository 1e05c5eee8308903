"""Checks a request's prompt, in any of its three forms, and makes it ids that fit the thinker."""

import inspect
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from omni_core.errors import ConfigError, InvalidRequestError
from omni_core.request import Message, Request
from omni_core.sampling import SamplingParams
from omni_models.processing.constraints import Constraints, Reasoning, grammar_for
from omni_models.processing.reply import CALL, END_THINK, THINK, forced_call
from omni_models.processing.tool_results import in_call_order
from omni_models.processing.validate import check_unicode
from omni_models.processing.vocabulary import Vocabulary

MAX_CHARACTERS_PER_TOKEN = 16
"""A prompt with more characters than this for each token of the context is not even tokenized."""
GENERATION_PROMPT_TOKENS = 16
"""The last tokens of a chat prompt, in which a template may have opened the reasoning."""
_OPENED = re.compile(f"{THINK}|{CALL}")


def effort_variables(effort: str | None) -> dict[str, Any]:
    """The chat template's variables for a `reasoning_effort`. Qwen's templates know only on and off."""
    return (
        {"reasoning_effort": effort, "enable_thinking": effort not in ("none", "minimal")} if effort else {}
    )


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


def _reasoning_apart(message: Message) -> Message:
    """Move an earlier reply's reasoning out of its text. A template would split the text at the tag,
    but cannot find the tag once it is escaped."""
    if message.reasoning or not isinstance(message.content, str) or END_THINK not in message.content:
        return message
    reasoning, _, content = message.content.partition(END_THINK)
    reasoning = reasoning.rpartition(THINK)[2].strip("\n")
    return Message(message.role, content.lstrip("\n"), message.tool_calls, reasoning)


class PromptBuilder:
    def __init__(
        self, folder: Path, vocab_size: int, template_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        """`template_kwargs` are the defaults for each request's."""
        self._template_kwargs = template_kwargs or {}
        self.vocabulary, self._vocab_size = Vocabulary(folder), vocab_size
        try:
            self.tokenizer = self._load_tokenizer(folder)
        except (OSError, ValueError) as error:
            raise ConfigError(f"Cannot load the tokenizer in {folder}: {error}") from error

    @property
    def calls_tools(self) -> bool:
        return CALL in str(self.tokenizer.chat_template)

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
            return self.encode(self.render(request, context, "messages"), context, "messages")
        if request.chat_template_kwargs:
            raise InvalidRequestError(
                "chat_template_kwargs go with messages: this prompt is used as it is.", "chat_template_kwargs"
            )
        if request.prompt is not None:
            self._check_size(len(request.prompt), context, "prompt")
            return self.encode(request.prompt, context, "prompt", add_special_tokens)
        return self._checked(request.prompt_token_ids or [], context, "prompt_token_ids")

    def reply_prefix(self, request: Request, ids: list[int]) -> str:
        """`Plan.reply_prefix`, for a request and the ids of its prompt."""
        if request.messages is not None:
            thinks = self.vocabulary.decode(ids[-GENERATION_PROMPT_TOKENS:]).rstrip().endswith(THINK)
            return forced_call(request.tools) or THINK * thinks
        # In a prompt that the caller wrote, the reply begins after the last special token.
        starts = (at + 1 for at in reversed(range(len(ids))) if ids[at] in self.vocabulary.special)
        begun = self.vocabulary.decode(ids[next(starts, len(ids)) :])
        return begun[match.start() :] if (match := _OPENED.search(begun)) else ""

    def constraints(self, request: Request, ids: list[int]) -> Constraints | None:
        """What the reply must keep to, for a request and the ids of its prompt."""
        sampling = request.sampling[0] if request.sampling else SamplingParams()
        if not (sampling.bad_words or sampling.structured_outputs or request.tools):
            return None
        # A word has other tokens after a space than at the start of a line.
        words = [space + word.lstrip() for word in sampling.bad_words or () for space in ("", " ")]
        bad_words = [tokens for word in words if (tokens := self.vocabulary.encode(word))]
        grammar = grammar_for(request, self._reasoning(request, ids))
        return Constraints(bad_words, grammar) if bad_words or grammar else None

    def render(self, request: Request, context: int, field: str) -> str:
        """The request's messages in the chat template. Only the template itself can write a control token:
        all that the caller sent is escaped."""
        if not (messages := request.messages):
            raise InvalidRequestError("messages is empty. Send at least one.", field)
        # The template gives even an empty message a token.
        self._check_size(sum(len(text_of(m)) or MAX_CHARACTERS_PER_TOKEN for m in messages), context, field)
        if not self.tokenizer.chat_template:
            raise InvalidRequestError(
                "This model has no chat template. Send a prompt, not messages, or start with `tokenizer` set "
                "to a checkpoint that has one, such as the one that this was made from.",
                field,
            )
        turns = [self._turn(message) for message in in_call_order(messages)]
        tools = self._escaped([tool.definition for tool in request.tools])
        variables = self._variables({**self._template_kwargs, **request.chat_template_kwargs})
        try:
            text = self.tokenizer.apply_chat_template(
                turns, tools=tools or None, tokenize=False, add_generation_prompt=True, **variables
            )
        except (TemplateError, TypeError) as error:  # The second is how a template for text meets parts.
            raise InvalidRequestError(f"The chat template refuses the messages: {error}", field) from None
        self._check_size(len(text), context, field)  # Tools and their calls count too.
        if call := forced_call(request.tools):
            if text.rstrip().endswith(THINK):
                text += f"\n{END_THINK}\n\n"
            text += CALL + self.vocabulary.escape(call.removeprefix(CALL))
        return text

    def encode(self, text: str, context: int, field: str, add_special_tokens: bool = False) -> list[int]:
        check_unicode(text, field)
        return self._checked(self.vocabulary.encode(text, add_special_tokens), context, field)

    def _reasoning(self, request: Request, ids: list[int]) -> Reasoning:
        prefix = self.reply_prefix(request, ids)
        if prefix.startswith(THINK) and END_THINK not in prefix:
            return "open"
        # A template turns reasoning off by writing an empty block.
        is_closed = self.vocabulary.decode(ids[-GENERATION_PROMPT_TOKENS:]).rstrip().endswith(END_THINK)
        knows_reasoning = request.messages is not None and THINK in str(self.tokenizer.chat_template)
        return "optional" if knows_reasoning and not is_closed else "none"

    def _load_tokenizer(self, folder: Path) -> Any:
        """Transformers' tokenizer, which holds the chat template."""
        # Late, for a cascade without a thinker; and not `AutoTokenizer`, which takes seconds more to import.
        from transformers import PreTrainedTokenizerFast

        if not (folder / "tokenizer.json").exists():
            from transformers import Qwen2Tokenizer

            return Qwen2Tokenizer.from_pretrained(folder)
        return PreTrainedTokenizerFast.from_pretrained(folder)

    def _turn(self, message: Message) -> dict[str, Any]:
        if message.role == "assistant" and END_THINK in str(self.tokenizer.chat_template):
            message = _reasoning_apart(message)
        turn: dict[str, Any] = {"role": message.role, "content": self._content(message)}
        if message.reasoning:
            # Templates differ in which name they read.
            turn["reasoning"] = turn["reasoning_content"] = self.vocabulary.escape(message.reasoning)
        if message.tool_calls:
            # Some templates would quote arguments that are JSON text a second time.
            calls = [
                {"name": call.name, "arguments": json.loads(call.arguments)} for call in message.tool_calls
            ]
            turn["tool_calls"] = [{"type": "function", "function": call} for call in self._escaped(calls)]
        return turn

    def _content(self, message: Message) -> str | list[dict[str, str]]:
        return self.vocabulary.escape(text_of(message))

    def _escaped(self, value: Any) -> Any:
        """JSON data, with its strings and keys escaped."""
        match value:
            case str():
                return self.vocabulary.escape(value)
            case list():
                return [self._escaped(item) for item in value]
            case dict():
                return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        return value

    def _variables(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        if not kwargs:
            return {}
        # These are no variables. One of them would have the server run the caller's own Jinja.
        taken = {
            "messages",
            "conversations",
            *inspect.signature(self.tokenizer.apply_chat_template).parameters,
        }
        if reserved := sorted(taken.intersection(kwargs)):
            raise InvalidRequestError(
                f"chat_template_kwargs cannot set {reserved[0]}, which Omni sets itself. Leave it out.",
                "chat_template_kwargs",
            )
        return self._escaped(kwargs)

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
