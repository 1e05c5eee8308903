"""Plans requests for a thinker that reads media. A family adds the legs that speak its answer."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from transformers import Qwen2Tokenizer

from omni_core.deployment import Deployment
from omni_core.errors import InvalidRequestError
from omni_core.hub import read_config
from omni_core.pipeline import Processor
from omni_core.request import Leg, Message, Plan, Request
from omni_models.processing.chat import PromptBuilder, check_sampling
from omni_models.qwen_thinker.config import Config
from omni_models.qwen_thinker.media import Features
from omni_models.qwen_thinker.messages import EncoderInput, Placement, ThinkerInput
from omni_models.qwen_thinker.options import cache_bytes, item_limits, read_options
from omni_models.qwen_thinker.prompt import ContextLimit, Prompt, lay_out

FRAMES_PER_TOKEN = 32
"""More than either talker takes to speak a token of text."""
QUICK_MESSAGES, QUICK_CHARACTERS = 4, 500


class _TemplateFile(msgspec.Struct):
    chat_template: str


class MultimodalPromptBuilder(PromptBuilder):
    """Applies the chat template of the Omni models, whose messages have parts for media."""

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


@dataclass(frozen=True, kw_only=True)
class SpeechPlan:
    """The legs after the thinker, and the hidden states that the talker needs from the thinker."""

    legs: list[Leg]
    state_rows: Sequence[int] = ()
    """Indices into `Prompt.ids`, ascending."""
    reply_states: bool = False
    seconds_per_token: float | None = None
    max_samples: int | None = None


class MultimodalProcessor(Processor):
    """Plans for a thinker alone. A family with a talker sets `speaks` and adds `speak` and `talker_rows`."""

    speaks = False

    def __init__(self, config: Config, deployment: Deployment) -> None:
        self.config, self.deployment = config, deployment
        self._builder = MultimodalPromptBuilder(
            config.tokenizer_folder,
            config.thinker.text_config.vocab_size,
            deployment.default_chat_template_kwargs,
        )
        self._features = Features(config, cache_bytes(deployment))
        with suppress(
            InvalidRequestError
        ):  # Compiles the template. A fault in it is for a request to report.
            self._builder.ids(Request(sampling=[], messages=[Message("user", "Hello")]), 1024)

    @property
    def tokenizer(self) -> object:
        return self._builder.tokenizer

    @property
    def calls_tools(self) -> bool:
        return self._builder.calls_tools

    @property
    def prefills(self) -> bool:
        return True

    @property
    def audio_window(self) -> float:
        """The tower attends within a window alone. A window's features are final but for their floor, which
        lies 80 dB under the clip's loudest moment: a louder one later on makes the early rows useless."""
        audio, settings = self.config.thinker.audio_config, self.config.preprocessor
        frames = audio.n_window_infer if self.config.variant.audio_rows_per_chunk else 2 * audio.n_window
        return frames * settings.hop_length / settings.sampling_rate

    def speak(self, request: Request, prompt: Prompt, max_model_len: Mapping[str, int]) -> SpeechPlan:
        """Check `request.voice`, the later stages' sampling and their contexts, and give their legs. Called
        only if audio is asked for, and before any media are processed."""
        raise NotImplementedError

    def talker_rows(self, ids: np.ndarray) -> tuple[np.ndarray, int]:
        """For each of a prompt's ids, whether the talker reads it; and how many rows the talker adds."""
        raise NotImplementedError

    def prepare(
        self, request: Request, context: int, talker_context: int | None = None, limit: int | None = None
    ) -> Prompt:
        """The prompt, with its images and videos fitted to the thinker's context and, if given, the talker's.
        It is refused if it reaches `limit` tokens, which is the thinker's context by default."""
        counts = {"audio": len(request.audio), "image": len(request.images), "video": len(request.videos)}
        for kind, most in item_limits(self.deployment).items():
            if counts[kind] > most:
                raise InvalidRequestError(
                    f"The request has {counts[kind]} {kind} items and the limit is {most}, so "
                    f"{kind} {most} is one too many. Send fewer, or raise limit_mm_per_prompt.",
                    kind,
                )
        options = read_options(self.deployment, request.mm_processor_kwargs)
        ids = self._builder.ids(request, limit or context)
        has_pixels = request.images or request.videos
        context_limits = self._context_limits(request, ids, context, talker_context) if has_pixels else []
        return lay_out(self.config, options, ids, request, context_limits, limit or context)

    def tokenize(self, request: Request, max_model_len: Mapping[str, int], limit: int) -> list[int]:
        """The ids that `plan` gives the thinker, without processing any media. A prompt that `plan` would
        refuse as too long is still tokenized, up to `limit` tokens."""
        talker = max_model_len.get("talker") if "audio" in self._modalities(request) else None
        return self.prepare(request, max_model_len["thinker"], talker, limit).ids

    def is_quick(self, request: Request) -> bool:
        """Whether it is a few short messages of text, so that an event loop may plan it itself."""
        messages = request.messages or []
        others = request.audio, request.images, request.videos, request.tools, request.chat_template_kwargs
        if any(others) or request.sampling[0].bad_words or not 0 < len(messages) <= QUICK_MESSAGES:
            return False
        are_plain = all(isinstance(one.content, str) and not one.tool_calls for one in messages)
        return (
            are_plain and sum(len(one.content) + len(one.reasoning) for one in messages) <= QUICK_CHARACTERS
        )

    def plan(self, request: Request, max_model_len: Mapping[str, int]) -> Plan:
        modalities = self._modalities(request)
        check_sampling(request.sampling[0])
        talker = max_model_len.get("talker") if "audio" in modalities else None
        prompt = self.prepare(request, max_model_len["thinker"], talker)
        spoken = self.speak(request, prompt, max_model_len) if "audio" in modalities else SpeechPlan(legs=[])
        prefix = self._builder.reply_prefix(request, prompt.short_ids)
        return Plan(
            legs=[*self._thinker_legs(request, prompt, spoken, "text" in modalities, prefix), *spoken.legs],
            prompt_token_ids=prompt.ids,
            reply_prefix=prefix,
            audio_tokens=sum(span.audio_rows for span in prompt.spans),
            max_samples=spoken.max_samples,
        )

    def _context_limits(
        self, request: Request, ids: list[int], context: int, talker_context: int | None
    ) -> list[ContextLimit]:
        answer = request.sampling[0].max_tokens if request.sampling else None
        context_limits = [ContextLimit(context, answer, np.ones(len(ids), bool))]
        if talker_context is not None:
            # A talker's default limit is far more than most answers take to speak.
            talking = request.sampling[1]
            limits = talking.max_tokens, answer and answer * FRAMES_PER_TOKEN, talker_context // 4
            frames = max(min(filter(None, limits), default=1), talking.min_tokens)
            reads, added = self.talker_rows(np.array(ids))
            context_limits.append(ContextLimit(talker_context - added, frames, reads))
        return context_limits

    def _thinker_legs(
        self, request: Request, prompt: Prompt, spoken: SpeechPlan, output: bool, prefix: str
    ) -> list[Leg]:
        """The encoder's leg, if any, and the thinker's. This is where media are processed."""
        items = [self._features.of(item) for item, _ in prompt.items]
        input = ThinkerInput(
            ids=prompt.ids,
            positions=prompt.positions if any(span.kind != "audio" for span in prompt.spans) else None,
            media=[Placement(rows) for _, rows in prompt.items],
            state_rows=list(map(int, spoken.state_rows)),
            reply_states=spoken.reply_states,
            seconds_per_token=spoken.seconds_per_token,
            reply_prefix=prefix,
            constraints=self._builder.constraints(request, prompt.short_ids),
        )
        thinker = Leg("thinker", input, request.sampling[0], output)
        return [Leg("encoder", EncoderInput(items)), thinker] if items else [thinker]

    def _modalities(self, request: Request) -> set[str]:
        made = {"text", "audio"} if self.speaks else {"text"}
        asked: set[str] = made if request.modalities is None else set(request.modalities)
        if not asked or not asked <= made:
            cause = "" if self.speaks else " This model has no talker, or was started without it."
            raise InvalidRequestError(
                f"modalities must be one or more of {sorted(made)}.{cause}", "modalities"
            )
        return asked
