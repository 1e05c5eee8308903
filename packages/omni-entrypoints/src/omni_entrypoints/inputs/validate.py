"""Checks on a caller's values, whichever frontend they came through."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

import msgspec

from omni_core import InvalidRequestError

MAX_DEPTH = 64
"""The deepest JSON nesting in any field. Templates and encoders walk it by recursion."""


def typed(value: object, kind: Any, field: str) -> Any:
    """`value` as a `kind`, or None. Passing through MessagePack unpacks arrays and catches broken Unicode.
    JSON would do so too, but it would make base64 text of bytes, and None of NaN."""
    if value is None:
        return None
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(value, enc_hook=lambda v: v.tolist()), type=kind)
    except AttributeError:
        raise InvalidRequestError(f"Bad {field}: it must hold plain values or arrays.", field) from None
    except (ValueError, TypeError, OverflowError, RuntimeError) as error:
        raise InvalidRequestError(f"Bad {field}: {error!s:.200}.", field) from None


def check_depth(value: object, field: str) -> None:
    if not isinstance(value, (dict, list)):
        return
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = [item for item in level if isinstance(item, dict | list)]
        nests = [item.values() if isinstance(item, dict) else item for item in containers]
        if not (level := [item for nest in nests for item in nest]):
            return
    raise InvalidRequestError(f"{field} is nested over {MAX_DEPTH} levels deep.", field)


def unknown(kind: str, name: object, valid: Iterable[str]) -> str:
    """The message for a name that is not among `valid`."""
    shown = str(name)[:80]
    [nearest] = get_close_matches(shown, list(valid), n=1, cutoff=0)
    return f"Unknown {kind} {shown!r}. The nearest valid one is {nearest!r}."
