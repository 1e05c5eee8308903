"""The one rule for the request fields of OpenAI's and vLLM's APIs.

A field that cannot change the answer is taken: it is declared as `Ignored`. One that can is honoured, or
declared `unsupported`, and then refused by name unless it has a value that changes nothing.
"""

from functools import cache
from typing import Annotated, Any, NamedTuple, get_type_hints

import msgspec

from omni_core import InvalidRequestError

Ignored = Annotated[Any, msgspec.Meta(description="Taken and not read, since it cannot change the answer.")]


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
