"""What the JSON bodies of all routes share."""

import asyncio
import codecs
import re
from collections.abc import Iterable, Sequence
from typing import TypeVar

import msgspec

from omni_core import InvalidRequestError
from omni_entrypoints.server.errors import HttpError
from omni_entrypoints.server.settings import Settings

T = TypeVar("T", bound=msgspec.Struct)
SMALL_BYTES = 1 << 16


def decode(data: bytes, kind: type[T], unlisted: Sequence[str] = ()) -> T:
    """The error for an unknown field lists the others, but for `unlisted`."""
    try:
        return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=kind)
    except msgspec.ValidationError as error:
        cause = f"{error!s:.300}"
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"The body must be JSON in UTF-8: {error!s:.300}.") from None
    # msgspec gives the field only inside its message.
    match = re.search(r"at `\$\.(\w+)", cause) or re.search(r"field `(\w+)`", cause)
    message = f"Bad request body: {cause.replace('`$.', '`')}."
    if "unknown field" in cause and " - at " not in cause:
        message += f" The fields are {', '.join(f for f in kind.__struct_fields__ if f not in unlisted)}."
    raise InvalidRequestError(message, match[1] if match else None)


async def read(data: bytes, kind: type[T]) -> T:
    return decode(data, kind) if len(data) < SMALL_BYTES else await asyncio.to_thread(decode, data, kind)


def served_name(model: str | None, settings: Settings, aliases: Sequence[str] = ()) -> str:
    if model is not None and model not in (*settings.names, *aliases):
        raise HttpError(404, f"Unknown model {model!r:.80}. This server has {settings.names[0]!r}.", "model")
    return model or settings.names[0]


def require(rules: Iterable[tuple[str, bool, str]]) -> None:
    """Each rule is a field's name, whether the rule holds, and the rest of the sentence if not."""
    for name, holds, rule in rules:
        if not holds:
            raise InvalidRequestError(f"{name} {rule}.", name)
