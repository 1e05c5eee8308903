"""Plans a local thinker's work: its prompt, with a place for each clip's transcript."""

import secrets

from msgspec.structs import replace

from omni_core.deployment import Deployment
from omni_core.errors import ConfigError, InvalidRequestError
from omni_core.request import Leg, Message, Plan, Request
from omni_models.cascade.parts import SYSTEM_PROMPT
from omni_models.processing.chat import PromptBuilder, prompt_field, text_of
from omni_models.text.config import Config
from omni_models.text.messages import ThinkerInput

TRANSCRIPT = secrets.token_hex(8)
"""The placeholder for a clip's transcript in the chat template. It is random, so no caller can forge it."""


class Thinking:
    """Builds the thinker's prompt: a typed question, or the text around a spoken one."""

    prefills = True

    def __init__(self, config: Config, deployment: Deployment) -> None:
        kwargs = deployment.default_chat_template_kwargs
        self._builder = builder = PromptBuilder(config.tokenizer_folder, config.model.vocab_size, kwargs)
        greeting = Request(
            sampling=[], messages=[Message("system", SYSTEM_PROMPT), Message("user", "Hello.")]
        )
        try:
            text = builder.render(greeting, 4096, "messages")
        except InvalidRequestError as error:
            raise ConfigError(
                "The thinker needs a chat template that takes a system message. Choose an instruct model."
            ) from error
        self._template_tokens = [token for token in builder.vocabulary.special.values() if token in text]
        """A `prompt` that holds one of these has the chat template applied already."""

    @property
    def tokenizer(self) -> object:
        return self._builder.tokenizer

    @property
    def calls_tools(self) -> bool:
        return self._builder.calls_tools

    def plan(self, request: Request, max_model_len: int, output: bool) -> Plan:
        prompt = self._input(request, max_model_len)
        leg = Leg("thinker", prompt, request.sampling[0], output)
        return Plan(legs=[leg], prompt_token_ids=prompt.ids, reply_prefix=prompt.reply_prefix)

    def _input(self, request: Request, context: int) -> ThinkerInput:
        builder, field = self._builder, prompt_field(request) or "prompt"
        builder.check_tools(request)
        question = request.prompt or ""
        if field == "prompt_token_ids" or any(token in question for token in self._template_tokens):
            if request.audio:
                raise InvalidRequestError(
                    f"With the chat template already applied, {field} has no place for the audio. "
                    "Send the bare text as prompt, or send messages.",
                    field,
                )
            ids = builder.ids(request, context, add_special_tokens=False)
            return self._input_of(request, ids)
        turns, question_clips = conversation(request, field)
        request = replace(request, messages=turns)
        around = builder.render(request, context, field).split(TRANSCRIPT)
        if len(around) != len(request.audio) + 1:
            raise InvalidRequestError("The chat template leaves out or repeats a message with audio.", field)
        ids = builder.encode("".join(around), context, field)  # What cannot fit is refused before listening.
        input = self._input_of(request, ids)
        if request.audio:
            return replace(input, ids=[], around=tuple(around), question_clips=question_clips)
        return input

    def _input_of(self, request: Request, ids: list[int]) -> ThinkerInput:
        prefix = self._builder.reply_prefix(request, ids)
        return ThinkerInput(ids=ids, reply_prefix=prefix, constraints=self._builder.constraints(request, ids))


def conversation(request: Request, field: str) -> tuple[list[Message], list[int]]:
    """The messages for a thinker, and `ThinkerInput.question_clips`."""
    turns = list(request.messages or [Message("user", request.prompt or "")])
    if not request.audio and not any(text_of(turn).strip() for turn in turns):
        raise InvalidRequestError(f"{field} is empty. Ask something, in text or in audio.", field)
    if turns[0].role != "system":
        turns.insert(0, Message("system", SYSTEM_PROMPT))
    return _with_transcripts(turns, len(request.audio), field)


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
