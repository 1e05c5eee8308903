"""The prompt of the cascade's thinker: a typed question, or the text around a spoken one."""

import secrets

from msgspec.structs import replace

from omni_core.errors import ConfigError, InvalidRequestError
from omni_core.request import Message, Request
from omni_models.cascade.parts import SYSTEM_PROMPT
from omni_models.processing.chat import Prompter, prompt_field, text_of
from omni_models.text.messages import ThinkerInput

TRANSCRIPT = secrets.token_hex(8)
"""Stands in the chat template for what the listener will hear in a clip. No caller can spell it."""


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
        if turns[0].role != "system":
            turns.insert(0, Message("system", SYSTEM_PROMPT))
        turns, question_clips = _with_transcripts(turns, len(request.audio), field)
        request = replace(request, messages=turns)
        around = prompter.render(request, context, field).split(TRANSCRIPT)
        if len(around) != len(request.audio) + 1:
            raise InvalidRequestError("The chat template leaves out or repeats a message with audio.", field)
        ids = prompter.encode("".join(around), context, field)  # What cannot fit is refused before listening.
        prefix = prompter.reply_prefix(request, ids)
        if request.audio:
            return ThinkerInput(around=tuple(around), question_clips=question_clips, reply_prefix=prefix)
        return ThinkerInput(ids=ids, reply_prefix=prefix)


def _with_transcripts(turns: list[Message], clips: int, field: str) -> tuple[list[Message], list[int]]:
    """The turns with a `TRANSCRIPT` after their text for each of their clips, and
    `ThinkerInput.question_clips`. Clips that no part stands for go to the last turn, a user's."""
    counts = [0 if isinstance(t.content, str) else sum(p.type == "audio" for p in t.content) for t in turns]
    if (spare := clips - sum(counts)) < 0:
        raise InvalidRequestError(
            f"{field} has {sum(counts)} audio parts, and the request {clips} clips.", field
        )
    if spare and turns[-1].role != "user":
        turns, counts = [*turns, Message("user", "")], [*counts, 0]
    counts[-1] += spare
    marked = [
        replace(turn, content=f"{text_of(turn)}\n{' '.join([TRANSCRIPT] * count)}".lstrip())
        if count
        else turn
        for turn, count in zip(turns, counts, strict=True)
    ]
    return marked, [] if text_of(turns[-1]).strip() else list(range(clips - counts[-1], clips))
