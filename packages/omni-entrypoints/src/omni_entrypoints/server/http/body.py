"""Parses JSON and form request bodies, with one rule for the fields of OpenAI's and vLLM's APIs.

A field that cannot change the answer is taken: it is declared as `Ignored`. One that can is honoured, or
declared `unsupported`, and then refused by name unless it has a value that changes nothing.
"""

import codecs
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from typing import Annotated, Any, NamedTuple, TypeVar, get_type_hints

import msgspec
import numpy as np

from omni_core import InvalidRequestError
from omni_entrypoints.inputs.validate import MAX_DEPTH, check_depth
from omni_entrypoints.server.http.errors import HttpError
from omni_entrypoints.server.settings import Settings
from omni_entrypoints.threads import PER_BYTE, offload

Ignored = Annotated[Any, msgspec.Meta(description="Taken and not read, since it cannot change the answer.")]
T = TypeVar("T", bound=msgspec.Struct)
SMALL_BYTES = 1 << 16
MAX_MARKS = {"opening brackets": (b"[{", 1 << 18), "colons": (b":", 1 << 18), "commas": (b",", 1 << 21)}
"""Limits on a body's structure. msgspec builds lists, keys and numbers with the GIL held, so on any thread
millions of them would hold up every stream for seconds."""
LONE_SURROGATE = re.compile(
    rb"\\u(?<!\\\\u)(?:d[89ab]\w\w(?!\\ud[c-f])|(?<!\\ud[89ab]..\\u)d[c-f]\w\w)", re.IGNORECASE
)
"""An escaped half of a pair, as JavaScript writes a string that was cut inside an emoji."""
MAX_SURROGATES = 1024
OPENAI_MODEL = re.compile(
    r"(gpt-(?!oss|neo|j\b)|chatgpt-|codex-|dall-e-|sora-|davinci-|babbage-|tts-\d|whisper-\d|o\d)[a-z0-9.-]{0,64}"
)
"""The models that only OpenAI's API serves. Whoever names open weights, such as gpt-oss, means those."""
BROKEN_TEXT = "a string holds other bytes, or half of a surrogate pair. Cut text only between characters"


class Refusal(NamedTuple):
    neutral: tuple[object, ...]
    rule: str


def unsupported(*neutral: object, advice: str = "leave it out") -> msgspec.Meta:
    """An annotation for a field that is refused unless it is null or one of the `neutral` values."""
    taken = " or ".join(msgspec.json.encode(value).decode() for value in (None, *neutral))
    refusal = Refusal(neutral, f"is not supported: {advice}")
    return msgspec.Meta(description=f"Not supported, and taken only as {taken}.", extra={"refusal": refusal})


@cache
def unsupported_fields(kind: type[msgspec.Struct]) -> dict[str, Refusal]:
    return {
        name: meta.extra["refusal"]
        for name, hint in get_type_hints(kind, include_extras=True).items()
        for meta in getattr(hint, "__metadata__", ())
        if meta.extra
    }


def refuse_unsupported(body: msgspec.Struct, prefix: str = "") -> None:
    """Refuse unsupported fields of the body, and of the structs directly in it."""
    for name, (neutral, rule) in unsupported_fields(type(body)).items():
        if (value := getattr(body, name)) is not None and value not in neutral:
            raise InvalidRequestError(f"{prefix}{name} {rule}.", prefix + name)
    for name in body.__struct_fields__:
        if isinstance(value := getattr(body, name), msgspec.Struct):
            refuse_unsupported(value, f"{prefix}{name}.")


def decode(data: bytes, kind: type[T], strict: bool = True) -> T:
    for name, (marks, limit) in MAX_MARKS.items():
        if len(data) > limit and _count(data, marks) > limit:
            raise InvalidRequestError(f"The body has over {limit:,} {name}. Send less at once.")
    try:
        body = _parse(data.removeprefix(codecs.BOM_UTF8), kind, strict)
    except msgspec.ValidationError as error:
        fields = [name for name in kind.__struct_fields__ if name not in unsupported_fields(kind)]
        raise _misfit(f"{error!s:.300}", fields) from None
    except RecursionError:
        raise InvalidRequestError(f"The body is nested over {MAX_DEPTH} levels deep.") from None
    except ValueError as error:
        cause = BROKEN_TEXT if "utf-8" in str(error).lower() else error
        raise InvalidRequestError(f"The body must be JSON in UTF-8: {cause!s:.300}.") from None
    for name in kind.__struct_fields__:
        if (value := getattr(body, name)) is not None:
            check_depth(value, name)
    refuse_unsupported(body)
    return body


def _count(data: bytes, marks: bytes) -> int:
    """Ten times as fast as `bytes.count`, which a body with a video would notice."""
    codes = np.frombuffer(data, np.uint8)
    blocks = (codes[start : start + SMALL_BYTES] for start in range(0, len(codes), SMALL_BYTES))
    return sum(int(np.count_nonzero(block == mark)) for block in blocks for mark in marks)


def _parse(data: bytes, kind: type[T], strict: bool) -> T:
    try:
        return msgspec.json.decode(data, type=kind, strict=strict)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        # msgspec fails on a lone surrogate even in a part that it only skips, such as an item of a batch. A
        # byte that is not UTF-8 fails only once that part is read.
        marked = LONE_SURROGATE.sub(b"\xff", data, MAX_SURROGATES)
        return msgspec.json.decode(marked, type=kind, strict=strict)


def _misfit(cause: str, fields: Sequence[str]) -> InvalidRequestError:
    # msgspec gives the field only inside its message.
    match = re.search(r"at `\$\.(\w+)", cause) or re.search(r"field `(\w+)`", cause)
    message = f"Bad request body: {cause.replace('`$.', '`')}."
    if "unknown field" in cause and " - at " not in cause:
        message += f" The fields are {', '.join(fields)}."
    return InvalidRequestError(message, match[1] if match else None)


async def read(data: bytes, kind: type[T], parse: Callable[[bytes, type[T]], T] = decode) -> T:
    """Parse a body: on a thread, unless that would take longer than the parsing."""
    if len(data) < SMALL_BYTES:
        return parse(data, kind)
    return await offload(len(data) * PER_BYTE, parse, data, kind)


def is_openai_model(model: str | None) -> bool:
    return OPENAI_MODEL.fullmatch(model or "") is not None


def served_name(model: str | None, settings: Settings, adapters: Collection[str] = ()) -> str:
    """The served model's name for a reply. Any of OpenAI's model names stands for that model."""
    if model in settings.names:
        return model
    if model is not None and not is_openai_model(model):
        has = f"{settings.names[0]!r}" + (", and the adapters in /v1/models" if adapters else "")
        raise HttpError(404, f"Unknown model {model!r:.80}. This server has {has}.", "model")
    return settings.names[0]


def require(rules: Iterable[tuple[str, bool, str]]) -> None:
    """Each rule is a field's name, whether the rule holds, and the rest of the sentence if not."""
    for name, holds, rule in rules:
        if not holds:
            raise InvalidRequestError(f"{name} {rule}.", name)
