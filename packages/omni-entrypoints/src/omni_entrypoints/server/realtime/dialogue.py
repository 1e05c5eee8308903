"""A conversation with the model, free of any protocol."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from omni_core import InvalidRequestError
from omni_core.orchestrator import AdmissionPolicy
from omni_core.request import Clip, Lora, Message, Plan, Request, Speech
from omni_entrypoints.api.prompts import stage_sampling
from omni_entrypoints.engine.engine import Engine
from omni_entrypoints.inputs.chat import to_tools, with_system
from omni_entrypoints.server.context import require_thinker
from omni_entrypoints.server.realtime.history import AudioPart, History, Item, newer, to_messages
from omni_entrypoints.threads import offload, planning_seconds
from omni_entrypoints.transcription.options import Options
from omni_entrypoints.transcription.transcriber import PROBE, Transcriber
from omni_models.processing.chat import effort_variables

PROMPT_SHARE = 0.75
"""The share of the context that a prompt may fill. Older turns are dropped to leave the rest free."""
OPENING = "(The user has joined, and has said nothing yet. Greet them.)"
"""The user message for a model that is asked to speak first, without any instructions."""


@dataclass(frozen=True, kw_only=True)
class ReplyConfig:
    speaks: bool
    instructions: str = ""
    voice: str | None = None
    language: str | None = None
    voice_instructions: str | None = None
    speed: float = 1.0
    max_tokens: int | None = None
    tools: Sequence[dict[str, Any]] = ()
    must_call: bool | str = False
    """Whether the answer must call a tool, or the name of the one that it must call."""
    one_call: bool = False
    effort: str | None = None
    lora: Lora | None = None


class Fitted(NamedTuple):
    request: Request
    plan: Plan
    dropped: set[Item]


class Dialogue:
    def __init__(self, engine: Engine, history: History) -> None:
        self.engine, self.history = engine, history
        can_speak = any(stage.output == "audio" for stage in engine.pipeline.stages)
        self.speaks = can_speak and "audio" in (engine.default_modalities or ["audio"])
        self.hints: tuple[str | None, str | None] = None, None
        """For the recogniser: the language, and the text that helps with spelling."""
        self.recogniser_lora: Lora | None = None
        self._listening = asyncio.Lock()

    async def check(self, config: ReplyConfig, item: Item | None = None) -> None:
        """Raise any error that a reply with these settings, or to `item`, would, without running a stage."""
        require_thinker(self.engine)
        await self._plan(self._request(config, [item or Item("user", [AudioPart(PROBE, "Hello.")])]))

    async def check_transcription(self, language: str | None = None, spelling: str | None = None) -> None:
        await Transcriber(self.engine, Options(language=language, prompt=spelling)).probe()

    async def reads_aloud(self) -> bool:
        """Whether the model can speak a given text without its thinker."""
        try:
            await self._plan(
                Request(sampling=self.engine.default_sampling_params_list, speech=Speech(text="Hi."))
            )
        except InvalidRequestError:
            return False
        return True

    async def words(self, audio: AudioPart) -> str:
        async with self._listening:
            if audio.transcript is None:
                language, spelling = self.hints
                options = Options(language=language, prompt=spelling, lora=self.recogniser_lora)
                try:
                    audio.transcript = (await Transcriber(self.engine, options).run(audio.clip)).text
                except InvalidRequestError as error:
                    audio.transcript, audio.failure = "", error  # It would fail again in every later turn.
        if audio.failure:
            raise audio.failure
        return audio.transcript

    async def fitted(self, config: ReplyConfig, items: list[Item], may_drop: bool) -> Fitted | None:
        """The request for an answer to `items`, or None if they end in a wordless turn with nothing before
        it to answer. With `may_drop`, it leaves out the turns that do not fit."""
        if self.engine.pipeline.has_recogniser:  # Each clip is transcribed once, and alone.
            for audio in [audio for item in items for audio in item.audio_parts if audio.transcript is None]:
                await self.words(audio)
            messages, *_ = to_messages(items, transcribed=True)
            if items and items[-1].audio_parts and not (messages and messages[-1].role in ("user", "tool")):
                return None
        kept = items
        while True:
            request, fewer = self._request(config, kept), newer(kept) if may_drop else None
            try:
                plan = await self._plan(request)
            except InvalidRequestError:
                if fewer is None:
                    raise
            else:
                if fewer is None or self._context_share(plan) <= PROMPT_SHARE:
                    return Fitted(request, plan, set(items) - set(kept))
            kept = fewer

    async def prefill(self, config: ReplyConfig, turn: Clip | None) -> None:
        """Fill the caches for an answer to the history and to a turn that begins with `turn`."""
        items = self.history.items.copy()
        if turn or not items or items[-1].role != "user":
            if not (turn or items or config.instructions or config.tools):
                return
            items.append(Item("user", [AudioPart(turn) if turn else "."]))
        plan = await self._plan(self._request(config, items))
        with self.engine.orchestrator.open() as request:
            [stream] = request.submit([plan], AdmissionPolicy(prefill_only=True))
            async for _ in stream:
                pass

    def _context_share(self, plan: Plan) -> float:
        contexts = (self.engine.orchestrator.max_model_len[leg.stage] for leg in plan.legs)
        return plan.context_share or len(plan.prompt_token_ids) / min(filter(None, contexts))

    def _request(self, config: ReplyConfig, items: Sequence[Item]) -> Request:
        messages, clips, images = to_messages(items, self.engine.pipeline.has_recogniser)
        if config.instructions:
            messages.insert(0, Message("system", config.instructions))
        if not messages:
            messages = [Message("user", OPENING)]
        named = config.must_call if isinstance(config.must_call, str) else None
        changes = {} if config.max_tokens is None else {"max_tokens": config.max_tokens}
        return Request(
            sampling=stage_sampling(changes, self.engine.default_sampling_params_list),
            messages=messages,
            audio=clips,
            images=images,
            lora=config.lora,
            tools=to_tools(config.tools, config.must_call is True, named),
            parallel_tool_calls=not (config.tools and config.one_call),
            chat_template_kwargs=effort_variables(config.effort),
            voice=config.voice if config.speaks else None,
            language=config.language if config.speaks else None,
            voice_instructions=config.voice_instructions if config.speaks else None,
            modalities=["text", "audio"] if config.speaks else ["text"],
        )

    async def _plan(self, request: Request) -> Plan:
        request = await self.engine.voices.resolve(with_system(self.engine.pipeline.system_prompt, request))
        return await offload(planning_seconds(request), self.engine.orchestrator.plan, request)
