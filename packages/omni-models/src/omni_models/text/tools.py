"""Qwen's way of calling tools, and how a reply is made to begin with a call."""

import json
from collections.abc import Sequence
from typing import Any

OPEN, CLOSE = "<tool_call>", "</tool_call>"
FORCED = "omni_forced"
"""A key of the tools in a request, one of which the reply must call. No template sees it."""


def tool_format(template: object) -> str | None:
    return "hermes" if OPEN in str(template) else None


def opening(tools: Sequence[dict[str, Any]]) -> str:
    """What the reply begins with, as a part of the prompt. It ends where Qwen's tokens do."""
    names = [tool["function"]["name"] for tool in tools if tool.get(FORCED)]
    if len(names) == 1:
        return f'{OPEN}\n{{"name": {json.dumps(names[0], ensure_ascii=False)}, "arguments":'
    return f'{OPEN}\n{{"name": "' if names else ""
