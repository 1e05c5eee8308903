"""What a reply must keep to, as a processor tells its thinker."""

from typing import Any, Literal

import msgspec

from omni_core.errors import InvalidRequestError
from omni_core.request import Request, Tool
from omni_core.structured_outputs import MAX_GRAMMAR_BYTES, StructuredOutputsParams

Reasoning = Literal["none", "optional", "open"]
"""Whether the reply may begin with reasoning, or the prompt has begun it."""


class Function(msgspec.Struct):
    name: str
    schema: str | None
    """The JSON schema of its arguments. None allows any object."""
    strict: bool
    """Whether a schema that cannot be enforced is an error. Otherwise as much of it as can be is enforced."""


class Grammar(msgspec.Struct, kw_only=True):
    """A reply is any reasoning, and then: calls alone, if `forced`; else `output` or calls; or, without
    `output`, any text with calls in it."""

    reasoning: Reasoning = "none"
    output: StructuredOutputsParams | None = None
    functions: list[Function] = []
    forced: bool = False
    """Whether the prompt ends with `forced_call`."""
    parallel: bool = True

    @property
    def field(self) -> str:
        """The name that errors give it."""
        return self.output.field if self.output else "tools"

    @property
    def is_promised(self) -> bool:
        """Whether the caller counts on it. A forced call that is not strict is only helped by it."""
        return bool(self.output) or any(function.strict for function in self.functions)


class Constraints(msgspec.Struct):
    bad_words: list[list[int]] = []
    grammar: Grammar | None = None


def grammar_for(request: Request, reasoning: Reasoning) -> Grammar | None:
    output = request.sampling[0].structured_outputs if request.sampling else None
    forced = [tool for tool in request.tools if tool.forced]
    if not (output or forced or any(map(_is_strict, request.tools))):
        return None
    return Grammar(
        reasoning=reasoning,
        output=output,
        functions=[_function(tool, bool(forced)) for tool in forced or request.tools],
        forced=bool(forced),
        parallel=request.parallel_tool_calls,
    )


def _declaration(tool: Tool) -> dict[str, Any]:
    return tool.definition.get("function", tool.definition)


def _is_strict(tool: Tool) -> bool:
    return _declaration(tool).get("strict") is True


def _function(tool: Tool, is_forced: bool) -> Function:
    strict, parameters = _is_strict(tool), _declaration(tool).get("parameters")
    if strict and not parameters:
        parameters = {"additionalProperties": False}
    schema, fault = None, "are not the JSON schema of an object"
    if (
        isinstance(parameters, dict)
        and parameters.get("type", "object") == "object"
        and (strict or is_forced)
    ):
        encoded = msgspec.json.encode({"type": "object"} | parameters)
        schema = encoded.decode() if len(encoded) <= MAX_GRAMMAR_BYTES else None
        fault = f"take {len(encoded)} bytes; the limit is {MAX_GRAMMAR_BYTES}"
    if strict and schema is None:
        raise InvalidRequestError(
            f"In tools, the parameters of {tool.name!r:.80} {fault}. Change them, or leave strict out.",
            "tools",
        )
    return Function(tool.name, schema, strict)
