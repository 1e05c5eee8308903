"""Plans requests for a thinker that reads media. A family adds the legs that speak its answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from omni_core.deployment import Deployment
from omni_core.errors import InvalidRequestError
from omni_core.request import Leg, Plan, Request
from omni_models.multimodal.config import Config
from omni_models.multimodal.features import Features
from omni_models.multimodal.messages import EncoderInput, Placement, ThinkerInput
from omni_models.multimodal.options import cache_bytes, item_limits, read_options
from omni_models.multimodal.prompt import Prompt, lay_out
from omni_models.multimodal.template import Template
from omni_models.text.prompter import check_sampling


@dataclass(frozen=True, kw_only=True)
class Spoken:
    """The legs after the thinker, and what the first of them must be told."""

    legs: list[Leg]
    state_rows: Sequence[int] = ()
    """Rows of `Prompt.ids`, ascending."""
    reply_states: bool = False
    max_samples: int | None = None


class MultimodalProcessor:
    """As it stands, it serves a thinker alone. A family with a talker sets `speaks` and has `speak`."""

    speaks = False

    def __init__(self, config: Config, deployment: Deployment) -> None:
        self.config, self.deployment = config, deployment
        self._template = Template(config.tokenizer_folder, config.thinker.text_config.vocab_size)
        self._features = Features(config, cache_bytes(deployment))

    @property
    def tokenizer(self) -> object:
        return self._template.tokenizer

    @property
    def calls_tools(self) -> bool:
        return self._template.calls_tools

    def speak(self, request: Request, prompt: Prompt, max_model_len: Mapping[str, int]) -> Spoken:
        """Check `request.voice`, the later stages' sampling and their contexts, and give their legs. Called
        only if audio is asked for, and before any media are processed."""
        raise NotImplementedError

    def prepare(self, request: Request, context: int) -> Prompt:
        counts = {"audio": len(request.audio), "image": len(request.images), "video": len(request.videos)}
        for kind, limit in item_limits(self.deployment).items():
            if counts[kind] > limit:
                raise InvalidRequestError(
                    f"The request has {counts[kind]} {kind} items and the limit is {limit}, so "
                    f"{kind} {limit} is one too many. Send fewer, or raise limit_mm_per_prompt.",
                    kind,
                )
        options = read_options(self.deployment, request.mm_processor_kwargs)
        return lay_out(self.config, options, self._template.ids(request, context), request, context)

    def plan(self, request: Request, max_model_len: Mapping[str, int]) -> Plan:
        modalities = self._modalities(request)
        check_sampling(request.sampling[0])
        prompt = self.prepare(request, max_model_len["thinker"])
        spoken = self.speak(request, prompt, max_model_len) if "audio" in modalities else Spoken(legs=[])
        prefix = self._template.reply_prefix(request, prompt.short_ids)
        return Plan(
            legs=[*self._think(request, prompt, spoken, "text" in modalities, prefix), *spoken.legs],
            prompt_token_ids=prompt.ids,
            reply_prefix=prefix,
            audio_tokens=sum(span.audio_rows for span in prompt.spans),
            max_samples=spoken.max_samples,
        )

    def _think(
        self, request: Request, prompt: Prompt, spoken: Spoken, output: bool, prefix: str
    ) -> list[Leg]:
        """The legs up to and with the thinker's. This is where media are processed."""
        items = [self._features.of(item) for item, _ in prompt.items]
        input = ThinkerInput(
            ids=prompt.ids,
            positions=prompt.positions if any(span.kind != "audio" for span in prompt.spans) else None,
            media=[Placement(item.digest, rows) for item, (_, rows) in zip(items, prompt.items, strict=True)],
            state_rows=list(map(int, spoken.state_rows)),
            reply_states=spoken.reply_states,
            reply_prefix=prefix,
        )
        thinker = Leg("thinker", input, request.sampling[0], output)
        return [Leg("encoder", EncoderInput(items)), thinker] if items else [thinker]

    def _modalities(self, request: Request) -> set[str]:
        if request.speech is not None:
            raise InvalidRequestError(
                "This model answers prompts and reads no text aloud. Chat with it, or use Qwen3-TTS.",
                "model",
            )
        made = {"text", "audio"} if self.speaks else {"text"}
        asked: set[str] = made if request.modalities is None else set(request.modalities)
        if not asked or not asked <= made:
            cause = "" if self.speaks else " This model has no talker, or was started without it."
            raise InvalidRequestError(
                f"modalities must be one or more of {sorted(made)}.{cause}", "modalities"
            )
        if request.voice is not None and not self.speaks:
            raise InvalidRequestError(
                "This model has no talker, or was started without it. Leave voice out.", "voice"
            )
        return asked
