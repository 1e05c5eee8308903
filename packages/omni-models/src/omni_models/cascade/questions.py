"""The prompt of the cascade's thinker: a typed question, or the text around a spoken one."""

from msgspec.structs import replace

from omni_core.errors import ConfigError, InvalidRequestError
from omni_core.request import Message, Request
from omni_models.cascade.parts import SYSTEM_PROMPT
from omni_models.text.messages import ThinkerInput
from omni_models.text.prompter import Prompter, prompt_field, text_of

TRANSCRIPT = "\0transcript\0"
"""Stands in the chat template for what the listener will hear."""


class Questions:
    def __init__(self, prompter: Prompter) -> None:
        self._prompter = prompter
        greeting = Request(
            sampling=[], messages=[Message("system", SYSTEM_PROMPT), Message("user", "Hello.")]
        )
        try:
            text = prompter.render(greeting, 4096, "messages")
        except InvalidRequestError as error:
            raise ConfigError(
                "The thinker needs a chat template that takes a system message. Choose an instruct model."
            ) from error
        self._template_tokens = [token for token in prompter.vocabulary.special.values() if token in text]
        """A `prompt` that holds one of these has the chat template applied already."""

    def thinker_input(self, request: Request, context: int) -> ThinkerInput:
        prompter, field = self._prompter, prompt_field(request) or "prompt"
        prompter.check_tools(request)
        question = request.prompt or ""
        if field == "prompt_token_ids" or any(token in question for token in self._template_tokens):
            if request.audio:
                raise InvalidRequestError(
                    f"With the chat template already applied, {field} has no place for the audio. "
                    "Send the bare text as prompt, or send messages.",
                    field,
                )
            ids = prompter.ids(request, context, add_special_tokens=False)
            return ThinkerInput(ids=ids, reply_prefix=prompter.reply_prefix(request, ids))
        turns = list(request.messages or [Message("user", question)])
        if not request.audio and not any(text_of(turn).strip() for turn in turns):
            raise InvalidRequestError(f"{field} is empty. Ask something, in text or in audio.", field)
        earlier = turns[:-1] if turns[-1].role == "user" else turns
        if any(p.type == "audio" for t in earlier if not isinstance(t.content, str) for p in t.content):
            raise InvalidRequestError(
                "The cascade hears audio only in the last message, a user's. Send earlier turns as text.",
                field,
            )
        if turns[0].role != "system":
            turns.insert(0, Message("system", SYSTEM_PROMPT))
        if request.audio:
            typed = text_of(turns.pop()) if turns[-1].role == "user" else ""
            turns.append(Message("user", f"{typed}\n{TRANSCRIPT}".lstrip()))
        request = replace(request, messages=turns)
        text = prompter.render(request, context, field)
        before, _, after = text.rpartition(TRANSCRIPT) if request.audio else (text, "", "")
        ids = prompter.encode(before + after, context, field)  # What cannot fit is refused before listening.
        prefix = prompter.reply_prefix(request, ids)
        if request.audio:
            return ThinkerInput(around=(before, after), reply_prefix=prefix)
        return ThinkerInput(ids=ids, reply_prefix=prefix)
