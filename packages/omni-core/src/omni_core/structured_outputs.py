"""The form that a reply must have, with vLLM's names."""

from typing import Any, Literal, Self

import msgspec

from omni_core.errors import InvalidRequestError

__all__ = ["StructuredOutputsParams"]

MAX_GRAMMAR_BYTES = 128 << 10
"""The most for one schema or grammar. It bounds the compiler's time, and the depth of its recursion."""
KINDS = ("json", "regex", "choice", "grammar", "json_object")


class StructuredOutputsParams(
    msgspec.Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True, repr_omit_defaults=True
):
    """Set one of the first five fields."""

    json: str | dict[str, Any] | None = None
    """A JSON schema. It is JSON text once checked."""
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    """A context-free grammar, in GBNF or in Lark's syntax."""
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    """Whether JSON has no whitespace but one space after each comma and colon."""
    whitespace_pattern: str | None = None
    """A regex for the whitespace between JSON's tokens."""
    # vLLM's, taken only at these values.
    disable_additional_properties: bool = False
    structural_tag: str | None = None
    field: Literal["structured_outputs", "response_format", "text.format"] = "structured_outputs"
    """The name that errors give it."""

    def checked(self) -> Self:
        """A copy with exact types. Only the stage that compiles it finds a fault in its syntax."""
        schema = self.json
        try:
            if isinstance(schema, dict):
                schema = msgspec.json.encode(schema).decode()
            encoded = msgspec.msgpack.encode(msgspec.structs.replace(self, json=schema))
            if len(encoded) > MAX_GRAMMAR_BYTES:
                raise self._refusal(
                    f"takes {len(encoded)} bytes; the limit is {MAX_GRAMMAR_BYTES}. Shorten it"
                )
            p = msgspec.msgpack.decode(encoded, type=type(self))
            if isinstance(p.json, str):
                msgspec.json.decode(p.json, type=dict)
        except InvalidRequestError:
            raise
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            raise self._refusal(f"is malformed: {error!s:.200}") from None
        for name in ("disable_additional_properties", "structural_tag"):
            if getattr(p, name):
                raise self._refusal(f"has {name}, which is not supported. Leave it out")
        given = [kind for kind in KINDS if getattr(p, kind) not in (None, False)]
        if len(given) != 1:
            raise self._refusal(
                f"needs exactly one of {', '.join(KINDS)}; got {' and '.join(given) or 'none'}"
            )
        if p.choice == []:
            raise self._refusal("has an empty choice. List at least one text")
        if p.disable_any_whitespace and p.whitespace_pattern is not None:
            raise self._refusal("has both disable_any_whitespace and whitespace_pattern. Leave one out")
        return p

    def _refusal(self, cause: str) -> InvalidRequestError:
        return InvalidRequestError(f"{self.field} {cause}.", self.field)
