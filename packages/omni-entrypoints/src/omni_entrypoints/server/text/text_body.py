"""The fields that chat and plain completions share."""

from typing import Annotated, Any, Literal

import msgspec

from omni_core import SamplingParams
from omni_core.sampling import StructuredOutputsParams
from omni_entrypoints.api.prompts import SAMPLING_KEYS, overlay, stage_sampling
from omni_entrypoints.engine.engine import Engine
from omni_entrypoints.server.http.body import Ignored, require, unsupported, unsupported_fields


class StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: Ignored = None


class JsonSchema(msgspec.Struct, forbid_unknown_fields=True):
    schema: dict[str, Any] | None = None
    name: Ignored = None
    description: Ignored = None
    strict: Ignored = None
    """A schema is always enforced."""


class ResponseFormat(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def structured_outputs(
        self, field: Literal["response_format", "text.format"]
    ) -> StructuredOutputsParams | None:
        schema = self.json_schema.schema if self.json_schema else None
        rule = "needs a schema if its type is json_schema, and takes none otherwise"
        require([(field, (schema is not None) == (self.type == "json_schema"), rule)])
        if self.type == "text":
            return None
        return StructuredOutputsParams(json=schema, json_object=schema is None, field=field)


class TextBody(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """The fields of a text request. Null counts as left out."""

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    response_format: ResponseFormat | None = None
    n: int | None = None
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    lora_scale: float | None = None
    cache_salt: str | None = None

    user: Ignored = None
    request_id: Ignored = None

    best_of: Annotated[Any, unsupported(1, advice="it must be 1")] = None
    priority: Annotated[Any, unsupported(0)] = None
    use_beam_search: Annotated[Any, unsupported(False)] = None
    length_penalty: Annotated[Any, unsupported(1)] = None
    spaces_between_special_tokens: Annotated[Any, unsupported(True)] = None
    truncate_prompt_tokens: Annotated[Any, unsupported()] = None

    @property
    def usage_at_end(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    @property
    def usage_throughout(self) -> bool:
        return bool(self.stream_options and self.stream_options.continuous_usage_stats)

    def sampling(self, engine: Engine, stages: Any = None, **own: Any) -> list[SamplingParams]:
        """The fields that were sent, and then `own`, laid over stage 0's settings."""
        require(
            [
                ("stream_options", bool(self.stream) or self.stream_options is None, "needs stream: true"),
                ("prompt_logprobs", not self.stream or self.prompt_logprobs is None, "needs stream: false"),
            ]
        )
        first, *rest = stage_sampling(stages, engine.default_sampling_params_list)
        given = {key: getattr(self, key) for key in SAMPLING_FIELDS}
        if form := self.response_format and self.response_format.structured_outputs("response_format"):
            require([("response_format", not self.structured_outputs, "contradicts structured_outputs")])
            given["structured_outputs"] = form
        return [overlay(first, {k: v for k, v in (*given.items(), *own.items()) if v is not None}), *rest]


_REFUSED = unsupported_fields(TextBody)
SAMPLING_FIELDS = [key for key in TextBody.__struct_fields__ if key in SAMPLING_KEYS and key not in _REFUSED]


def usage(prompt_tokens: int, completion_tokens: int) -> dict[str, int]:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
