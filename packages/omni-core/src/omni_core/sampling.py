"""How a stage picks its tokens, with vLLM's names and defaults."""

import copy
import math
import random
import re
from contextlib import suppress
from enum import Enum
from typing import Any, Literal, Self, TypeVar

import msgspec

from omni_core.arrays import unpack_arrays
from omni_core.errors import InvalidRequestError, shown
from omni_core.structured_outputs import StructuredOutputsParams

__all__ = ["RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]

MAX_STOPS = 16
MAX_LOGPROBS = 20
MAX_SAMPLES = 128
MAX_BIASES = 1000
MAX_BIAS = 100.0
TEXT_OPTIONS = ("prompt_logprobs", "logit_bias", "allowed_token_ids", "bad_words", "structured_outputs")
_LISTS = ("stop", "stop_token_ids", "allowed_token_ids", "bad_words")
_MOST_ENTRIES = {"logit_bias": MAX_BIASES, "allowed_token_ids": 1 << 18, "bad_words": 256}
_SURROGATE = re.compile(r"[\ud800-\udfff]")
P = TypeVar("P", bound="SamplingParams")


class RequestOutputKind(Enum):
    """The values of `SamplingParams.output_kind`, which also takes their names."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


class _VllmFields(msgspec.Struct, kw_only=True, omit_defaults=True, repr_omit_defaults=True):
    """The fields of vLLM's `SamplingParams` that Omni does not implement. Scripts spell them out at their
    neutral values, so those are taken: None, or one in `_NEUTRAL`."""

    best_of: Any = None
    flat_logprobs: Any = None
    guided_decoding: Any = None
    logits_processors: Any = None
    logprob_token_ids: Any = None
    output_text_buffer_length: Any = None
    prompt_logprob_start: Any = None
    prompt_logprob_token_ids: Any = None
    repetition_detection: Any = None
    routed_experts_prompt_start: Any = None
    skip_clone: Any = None
    skip_reading_prefix_cache: Any = None
    spaces_between_special_tokens: Any = None
    stream_interval: Any = None
    thinking_token_budget: Any = None
    trace_decode_token_ids: Any = None
    truncate_prompt_tokens: Any = None
    watermarking: Any = None


_NEUTRAL: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "flat_logprobs": (False,),
    "logits_processors": ([], ()),
    "logprob_token_ids": ([], ()),
    "output_text_buffer_length": (0,),
    "routed_experts_prompt_start": (0,),
    "skip_clone": (False, True),
    "skip_reading_prefix_cache": (False,),
    "spaces_between_special_tokens": (False, True),  # vLLM adds spaces only with a slow tokenizer.
    "stream_interval": (1,),
    "watermarking": (False,),
}


class SamplingParams(_VllmFields, kw_only=True, forbid_unknown_fields=True):
    """Sampling settings for one stage. `max_tokens=None` leaves the limit to the model."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    max_tokens: int | None = 16
    min_tokens: int = 0
    seed: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    detokenize: bool = True
    skip_special_tokens: bool = True
    logprobs: int | None = None
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] | None = None
    """The model's own logprobs (the default), or those after penalties, temperature and filters."""
    prompt_logprobs: int | None = None
    """Gives each prompt token's raw logprob, with this many of the likeliest ids in its place."""
    logit_bias: dict[int, float] | None = None
    """Added to these ids' logits before the penalties. A bias is clamped to between -100 and 100."""
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    """The reply never holds the tokens of one of these in a row, with or without a space before it."""
    structured_outputs: StructuredOutputsParams | None = None
    n: int = 1
    output_kind: Any = None
    extra_args: dict[str, Any] | None = None

    @classmethod
    def from_optional(cls, **fields: Any) -> Self:
        """Like the constructor, but None stands for a field's default. `max_tokens` keeps its None."""
        given = {key: value for key, value in fields.items() if value is not None or key == "max_tokens"}
        return cls(**given)

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def text_options(self) -> list[str]:
        """Of checked settings, the names of those that are set and that only a language model honours."""
        return [name for name in TEXT_OPTIONS if getattr(self, name) is not None]

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def for_sample(self, index: int) -> Self:
        """The settings of one of `n` samples. Not seed + index, which near seeds would share."""
        seed = self.seed
        if index and seed is not None:
            seed = random.Random(f"{seed}/{index}").getrandbits(63)
        return msgspec.structs.replace(self, n=1, seed=seed)

    def checked(self) -> Self:
        """A copy whose types and ranges are known to be right. Fields can be set at any time, so
        this runs when a request is made, not at construction. NumPy and torch values become Python's."""
        for name, most in _MOST_ENTRIES.items():  # First, since all else takes time for each entry.
            if isinstance(entries := getattr(self, name), list | tuple | dict) and len(entries) > most:
                raise InvalidRequestError(f"{name} has {len(entries)} entries; the limit is {most}.", name)
        p = self._without_vllm_fields()._converted()  # noqa: SLF001
        stops, stop_ids = p.stop_strings, p.stop_token_ids or ()
        rules = [
            ("temperature", 0 <= p.temperature <= 1e4, "from 0 to 10000"),
            ("top_p", 0 < p.top_p <= 1, "above 0 and at most 1"),
            ("top_k", -1 <= p.top_k < 2**31, "a count, or 0 or -1 for off"),
            ("min_p", 0 <= p.min_p <= 1, "from 0 to 1"),
            ("max_tokens", p.max_tokens is None or 1 <= p.max_tokens < 2**31, "at least 1"),
            ("min_tokens", 0 <= p.min_tokens <= min(p.max_tokens or math.inf, 2**31), "from 0 to max_tokens"),
            ("seed", p.seed is None or -(2**63) <= p.seed < 2**63, "a signed 64-bit integer"),
            ("repetition_penalty", 1e-3 <= p.repetition_penalty <= 1e3, "from 0.001 to 1000"),
            ("presence_penalty", -2 <= p.presence_penalty <= 2, "from -2 to 2"),
            ("frequency_penalty", -2 <= p.frequency_penalty <= 2, "from -2 to 2"),
            (
                "stop",
                len(stops) <= MAX_STOPS and all(0 < len(s) <= 256 for s in stops),
                f"at most {MAX_STOPS} strings of 1 to 256 characters",
            ),
            # These two keep out what a message to a worker cannot hold.
            ("stop", not any(map(_SURROGATE.search, stops)), "valid Unicode"),
            ("stop_token_ids", all(0 <= id < 2**31 for id in stop_ids), "ids from the model's vocabulary"),
            ("stop_token_ids", len(stop_ids) <= MAX_STOPS, f"at most {MAX_STOPS} ids"),
            ("logprobs", 0 <= (p.logprobs or 0) <= MAX_LOGPROBS, f"None, or from 0 to {MAX_LOGPROBS}"),
            ("n", 1 <= p.n <= MAX_SAMPLES, f"from 1 to {MAX_SAMPLES}"),
        ]
        _require(p, rules)
        return _with_checked_text_options(p) if p.text_options else p

    def _without_vllm_fields(self) -> Self:
        given = [name for name in _VllmFields.__struct_fields__ if getattr(self, name) is not None]
        for name in given:
            value = _typed(getattr(self, name), Any, name)
            if value not in _NEUTRAL.get(name, ()) and (name, value) != ("best_of", self.n):
                raise InvalidRequestError(f"{name} is not supported: leave it out. Got {shown(value)}.", name)
        return msgspec.structs.replace(self, **dict.fromkeys(given)) if given else self

    def _converted(self) -> Self:
        given = msgspec.structs.asdict(self)
        # The usual case takes one call, which would let NumPy's values through in these two fields.
        if self.stop is None and self.extra_args is None:
            with suppress(ValueError, LookupError):  # It tries to read an array as a mapping.
                return msgspec.convert(given, type(self))
        fields = msgspec.structs.fields(self)
        p = type(self)(**{field.name: _typed(given[field.name], field.type, field.name) for field in fields})
        # Exact copies of a subclass of str, such as an enum's member, which msgspec takes but cannot send.
        stops = list(map(str.__str__, p.stop_strings))
        p.stop = stops[0] if isinstance(p.stop, str) else p.stop and stops
        return p


def _with_checked_text_options(p: P) -> P:
    """Empty biases and bans become None."""
    biases, allowed, words = p.logit_bias or {}, p.allowed_token_ids or [0], p.bad_words or []
    rules = [
        ("prompt_logprobs", 0 <= (p.prompt_logprobs or 0) <= MAX_LOGPROBS, f"from 0 to {MAX_LOGPROBS}"),
        ("logit_bias", all(0 <= id < 2**31 for id in biases), "keyed by ids from the model's vocabulary"),
        ("logit_bias", not any(map(math.isnan, biases.values())), "numbers"),
        ("allowed_token_ids", p.allowed_token_ids != [], "at least one id, or None to allow all"),
        ("allowed_token_ids", 0 <= min(allowed) <= max(allowed) < 2**31, "ids from the model's vocabulary"),
        ("bad_words", all(w.strip() and len(w) <= 256 for w in words), "words of 1 to 256 characters"),
        ("bad_words", not any(map(_SURROGATE.search, words)), "valid Unicode"),
    ]
    _require(p, rules)
    return msgspec.structs.replace(
        p,
        logit_bias={id: min(max(float(bias), -MAX_BIAS), MAX_BIAS) for id, bias in biases.items()} or None,
        bad_words=list(map(str.__str__, words)) or None,
        structured_outputs=p.structured_outputs and p.structured_outputs.checked(),
    )


def _require(p: SamplingParams, rules: list[tuple[str, bool, str]]) -> None:
    for name, holds, rule in rules:
        if not holds:
            raise InvalidRequestError(f"{name} must be {rule}; got {shown(getattr(p, name))}.", name)


def _typed(value: object, kind: Any, name: str) -> Any:
    try:
        plain = unpack_arrays(value)
        if hasattr(value, "shape") and isinstance(plain, list) and len(plain) == 1 and name not in _LISTS:
            plain = plain[0]  # As from `torch.randint(100, (1,))`.
        # JSON has only strings as keys.
        is_from_json = isinstance(plain, dict) and all(isinstance(key, str) for key in plain)
        return msgspec.convert(plain, kind, str_keys=is_from_json)
    except (ValueError, RuntimeError) as error:  # Broken Unicode and recursion are among these.
        raise InvalidRequestError(f"Bad sampling parameter {name}: {error!s:.200}.", name) from None
