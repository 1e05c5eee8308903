"""Translates the Python API's prompts and sampling settings into a `Request`."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from omni_core import InvalidRequestError, SamplingParams
from omni_core.request import Clip, Message, Modality, Request, Speech
from omni_entrypoints.audio.sources import QUESTION_SECONDS, REFERENCE_SECONDS, load_clip
from omni_entrypoints.names import unknown

Prompt = str | Mapping[str, Any]
StageSampling = SamplingParams | Mapping[str, Any]
Sampling = StageSampling | Sequence[StageSampling | None] | None

SAMPLING_KEYS = SamplingParams.__struct_fields__
PROMPT_KEYS = (
    "prompt",
    "prompt_token_ids",
    "messages",
    "multi_modal_data",
    "mm_processor_kwargs",
    "modalities",
    "additional_information",
    *SAMPLING_KEYS,
)
SPEECH_FIELDS: dict[str, tuple[str, type]] = {
    "text": ("text", str),
    "task_type": ("task_type", str),
    "language": ("language", str),
    "speaker": ("voice", str),
    "instruct": ("instructions", str),
    "ref_text": ("ref_text", str),
    "x_vector_only_mode": ("x_vector_only_mode", bool),
    "max_new_tokens": ("max_new_tokens", int),
    "non_streaming_mode": ("non_streaming_mode", bool),
    "initial_codec_chunk_frames": ("initial_codec_chunk_frames", int),
}
"""Keys of `additional_information`, each with its field of `Speech` and its type."""


class Turn(Message, forbid_unknown_fields=True):
    """A key such as `tool_calls` is refused, not dropped."""


def stage_sampling(given: Sampling, defaults: list[SamplingParams]) -> list[SamplingParams]:
    """One checked entry for each stage. A dict is laid over its stage's defaults."""
    entries = given if isinstance(given, list | tuple) else [given, *[None] * (len(defaults) - 1)]
    if len(entries) != len(defaults):
        raise InvalidRequestError(
            f"sampling_params_list needs one entry for each of {len(defaults)} stages; got {len(entries)}.",
            "sampling_params_list",
        )
    return [
        entry.checked() if isinstance(entry, SamplingParams) else overlay(default, entry)
        for entry, default in zip(entries, defaults, strict=True)
    ]


def overlay(base: SamplingParams, changes: object) -> SamplingParams:
    changes = _mapping(changes, "sampling_params", SAMPLING_KEYS)
    if isinstance(limit := changes.get("max_tokens"), int) and "min_tokens" not in changes:
        changes["min_tokens"] = min(base.min_tokens, limit)
    return msgspec.structs.replace(base, **changes).checked()


async def to_request(prompt: Prompt, sampling: list[SamplingParams], modalities: object = None) -> Request:
    """The prompt's own `modalities` and sampling keys win over the arguments."""
    if not isinstance(prompt, str | Mapping):
        raise InvalidRequestError(f"A prompt is a string or a dict; got {type(prompt).__name__}.", "prompt")
    given = _mapping({"prompt": prompt} if isinstance(prompt, str) else prompt, "the prompt", PROMPT_KEYS)
    if given.get("mm_processor_kwargs"):
        raise InvalidRequestError("No model reads mm_processor_kwargs: leave it out.", "mm_processor_kwargs")
    first = overlay(sampling[0], {key: given[key] for key in SAMPLING_KEYS if key in given})
    request = Request(
        sampling=[first, *sampling[1:]],
        modalities=typed(given.get("modalities", modalities), list[Modality], "modalities"),
        messages=typed(given.get("messages"), list[Turn], "messages"),
        speech=await _speech(given.get("additional_information")),
        audio=await _audio(given.get("multi_modal_data")),
    )
    if request.speech is None:  # Beside a text to speak, these two are placeholders.
        request.prompt = typed(given.get("prompt"), str, "prompt")
        request.prompt_token_ids = typed(given.get("prompt_token_ids"), list[int], "prompt_token_ids")
    return request


def typed(value: object, kind: Any, field: str) -> Any:
    """`value` as a `kind`, or None. Passing through JSON unpacks arrays and catches broken Unicode."""
    if value is None:
        return None
    try:
        return msgspec.json.decode(msgspec.json.encode(value, enc_hook=lambda v: v.tolist()), type=kind)
    except AttributeError:
        raise InvalidRequestError(f"Bad {field}: it must hold plain values or arrays.", field) from None
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidRequestError(f"Bad {field}: {error!s:.200}.", field) from None


def _mapping(value: object, where: str, valid: Sequence[str]) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise InvalidRequestError(f"Expected a dict for {where}; got {type(value).__name__}.")
    for key in value:
        if key not in valid:
            raise InvalidRequestError(unknown(f"key of {where}", key, valid), str(key))
    return dict(value)


async def _speech(information: object) -> Speech | None:
    keys = (*SPEECH_FIELDS, "ref_audio", "voice_clone_prompt")
    given = {
        key: value[0] if isinstance(value, list) and len(value) == 1 else value
        for key, value in _mapping(information, "additional_information", keys).items()
    }
    if not given:
        return None
    fields = {field: typed(given.get(key), kind, key) for key, (field, kind) in SPEECH_FIELDS.items()}
    if fields["text"] is None:
        raise InvalidRequestError("additional_information needs `text`, the words to speak.", "text")
    clone = _mapping(given.get("voice_clone_prompt"), "voice_clone_prompt", ["ref_spk_embedding"])
    embedding = clone.get("ref_spk_embedding")
    if isinstance(embedding, list) and len(embedding) == 1:
        embedding = embedding[0]
    speech = Speech(**fields, speaker_embedding=typed(embedding, list[float], "ref_spk_embedding"))
    if given.get("ref_audio") is not None:
        speech.ref_audio = await load_clip(given["ref_audio"], "ref_audio", REFERENCE_SECONDS)
    return speech


async def _audio(data: object) -> list[Clip]:
    given = _mapping(data, "multi_modal_data", ["audio", "image", "video"])
    for kind in ("image", "video"):
        if given.get(kind) is not None:
            raise InvalidRequestError(f"No model takes {kind} input: send text or audio.", kind)
    audio = given.get("audio")
    sources = [] if audio is None else audio if isinstance(audio, list) else [audio]
    return [await load_clip(source, "audio", QUESTION_SECONDS) for source in sources]
