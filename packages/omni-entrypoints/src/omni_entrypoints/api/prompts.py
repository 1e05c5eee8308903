"""Translates the Python API's prompts and sampling settings into a `Request`."""

from collections.abc import Mapping, Sequence, Sized
from numbers import Real
from typing import Any, get_args

import msgspec
from PIL.Image import Image

from omni_core import InvalidRequestError, SamplingParams
from omni_core.errors import shown
from omni_core.request import Modality, Request, Speech
from omni_entrypoints.inputs.chat import Turns, to_messages
from omni_entrypoints.inputs.media.loader import Item, Kind, Loader
from omni_entrypoints.inputs.media.sources import REFERENCE_SECONDS, load_clip
from omni_entrypoints.inputs.validate import check_depth, typed, unknown

Prompt = str | Mapping[str, Any]
StageSampling = SamplingParams | Mapping[str, Any]
Sampling = StageSampling | Sequence[StageSampling | None] | None

MODEL_RATE = 16_000
"""The sample rate of every model's audio input. As in vLLM, an array without a rate has this one."""
SAMPLING_KEYS = SamplingParams.__struct_fields__
PROMPT_KEYS = (
    "prompt",
    "prompt_token_ids",
    "messages",
    "multi_modal_data",
    "multi_modal_uuids",  # A caller's keys for vLLM's cache. Omni's goes by content, so they change nothing.
    "mm_processor_kwargs",
    "chat_template_kwargs",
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
ANSWER_FIELDS = {"speaker": "voice", "language": "language", "instruct": "voice_instructions"}
"""Those that say, without `text`, how an answer is spoken, each with its field of `Request`."""


def stage_sampling(given: Sampling, defaults: list[SamplingParams]) -> list[SamplingParams]:
    """One checked entry for each stage. A dict overrides its stage's defaults."""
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
    changes = mapping(changes, "sampling_params", base.__struct_fields__)
    if "max_tokens" not in changes or "min_tokens" in changes:
        return msgspec.structs.replace(base, **changes).checked()
    sampling = msgspec.structs.replace(base, **changes, min_tokens=0).checked()
    sampling.min_tokens = min(base.min_tokens, sampling.max_tokens or base.min_tokens)
    return sampling


async def to_request(
    prompt: Prompt, sampling: list[SamplingParams], media: Loader, modalities: object = None
) -> Request:
    given, request = outline(prompt, sampling, modalities)
    await fill(request, given, media)
    return request


def outline(
    prompt: Prompt, sampling: list[SamplingParams], modalities: object
) -> tuple[dict[str, Any], Request]:
    """The prompt as a dict, and a request with only its settings, which cost little to read. The prompt's
    own `modalities` and sampling keys win over the arguments."""
    if not isinstance(prompt, str | Mapping):
        raise InvalidRequestError(f"A prompt is a string or a dict; got {type(prompt).__name__}.", "prompt")
    given = mapping({"prompt": prompt} if isinstance(prompt, str) else prompt, "the prompt", PROMPT_KEYS)
    first = overlay(sampling[0], {key: given[key] for key in SAMPLING_KEYS if key in given})
    request = Request(
        sampling=[first, *sampling[1:]],
        modalities=typed(given.get("modalities", modalities), list[Modality], "modalities"),
        mm_processor_kwargs=typed(given.get("mm_processor_kwargs"), dict, "mm_processor_kwargs") or {},
    )
    return given, request


async def fill(request: Request, given: dict[str, Any], media: Loader) -> None:
    information = given.get("additional_information")
    has_question = len(given) > 1
    if has_question and isinstance(information, Mapping) and information.keys() <= ANSWER_FIELDS.keys():
        for key, value in information.items():
            setattr(request, ANSWER_FIELDS[key], typed(_bare(value), str, key))
    else:
        request.speech = await _speech(information)
    if request.speech is None:  # Beside a text to speak, these two are placeholders.
        request.prompt = typed(given.get("prompt"), str, "prompt")
        request.prompt_token_ids = typed(_row(given.get("prompt_token_ids")), list[int], "prompt_token_ids")
    variables = typed(given.get("chat_template_kwargs"), dict[str, Any], "chat_template_kwargs")
    check_depth(variables, "chat_template_kwargs")
    request.chat_template_kwargs = variables or {}
    items = media_items(given.get("multi_modal_data"))
    if (turns := typed(given.get("messages"), Turns, "messages")) is not None:
        request.messages, items = to_messages(turns, items)
    await media.fill(request, items)


def speaker(information: object) -> str | None:
    """The speaker's name, which is all that `additional_information` may hold beside a question."""
    name = _bare(mapping(information, "additional_information", ["speaker"]).get("speaker"))
    return typed(name, str, "speaker")


def mapping(value: object, where: str, valid: Sequence[str]) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise InvalidRequestError(f"Expected a dict for {where}; got {type(value).__name__}.")
    for key, entry in value.items():
        if not isinstance(key, str):
            raise InvalidRequestError(f"The keys of {where} must be strings; got {shown(key)}.")
        if key not in valid and entry is not None:
            raise InvalidRequestError(unknown(f"key of {where}", key, valid), key[:80])
    return {key: entry for key, entry in value.items() if key in valid}


async def _speech(information: object) -> Speech | None:
    keys = (*SPEECH_FIELDS, "ref_audio", "voice_clone_prompt", "word_timestamps")
    given = {key: _bare(value) for key, value in mapping(information, "additional_information", keys).items()}
    if not given:
        return None
    fields = {field: typed(given.get(key), kind, key) for key, (field, kind) in SPEECH_FIELDS.items()}
    if fields["text"] is None:
        raise InvalidRequestError(
            "additional_information needs `text`, the words to speak. To choose the voice of an answer, "
            "give it only `speaker`, `language` and `instruct`.",
            "text",
        )
    clone = mapping(given.get("voice_clone_prompt"), "voice_clone_prompt", ["ref_spk_embedding"])
    embedding = _row(_bare(clone.get("ref_spk_embedding")))
    speech = Speech(**fields, speaker_embedding=typed(embedding, list[float], "ref_spk_embedding"))
    if typed(given.get("word_timestamps"), bool, "word_timestamps"):
        speech.times = "word"
    if given.get("ref_audio") is not None:
        speech.ref_audio = await load_clip(given["ref_audio"], "ref_audio", REFERENCE_SECONDS)
    return speech


def _bare(value: Any) -> Any:
    """The item of a list or an array of one."""
    is_single = len(value) == 1 if isinstance(value, list) else getattr(value, "shape", None) == (1,)
    return value[0] if is_single else value


def _row(value: Any) -> Any:
    """The row of a batch of one, as tokenizers and speaker encoders give it."""
    return value[0] if getattr(value, "ndim", 0) == 2 and len(value) == 1 else value


def media_items(data: object) -> list[Item]:
    items = []
    given = mapping(data, "multi_modal_data", get_args(Kind))
    for kind in get_args(Kind):
        value, field = given.get(kind), f"multi_modal_data.{kind}"
        if isinstance(value, list) and not _is_one_item(kind, value):
            items += [_item(kind, source, f"{field}[{index}]") for index, source in enumerate(value)]
        elif value is not None:
            items.append(_item(kind, value, field))
    return items


def _item(kind: Kind, source: Any, field: str) -> Item:
    """A media item, with vLLM's other input forms converted to those that the loader takes."""
    if kind == "audio" and (hasattr(source, "ndim") or _is_samples(source)):
        source = (source, MODEL_RATE)
    elif kind == "video" and isinstance(source, tuple) and len(source) == 2:
        frames, metadata = source
        # In vLLM's metadata, `fps` is that of the file that the frames were taken from.
        if isinstance(metadata, Mapping) and "duration" in metadata and isinstance(frames, Sized):
            if not (seconds := typed(metadata["duration"], float, f"{field}'s duration")):
                raise InvalidRequestError(f"{field} needs a duration above 0, in seconds.", field)
            source = (frames, {"fps": len(frames) / seconds})
    return Item(kind, source, field)


def _is_one_item(kind: Kind, values: list[Any]) -> bool:
    """Whether a list is a video's frames, or a clip's samples or `[array, sample_rate]`."""
    if not values:
        return False
    if kind == "video":
        return isinstance(values[0], Image) or getattr(values[0], "ndim", 0) == 3
    return kind == "audio" and isinstance(values[-1], Real)


def _is_samples(source: object) -> bool:
    return isinstance(source, list) and bool(source) and all(isinstance(source[n], Real) for n in (0, -1))
