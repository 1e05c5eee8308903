"""The message for a name that Omni does not know."""

from collections.abc import Iterable
from difflib import get_close_matches


def unknown(kind: str, name: object, valid: Iterable[str]) -> str:
    shown = str(name)[:80]
    [nearest] = get_close_matches(shown, list(valid), n=1, cutoff=0)
    return f"Unknown {kind} {shown!r}. The nearest valid one is {nearest!r}."
