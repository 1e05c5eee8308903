"""Ordered rewriting rules, and the context that a rule may look at."""

import re
from collections.abc import Callable, Iterable
from functools import partial

Match = re.Match[str]
Reader = Callable[[Match], str | None]
"""Gives the words for a match, or None to leave it to later rules."""


class Rules:
    def __init__(self) -> None:
        self._rules: list[tuple[re.Pattern[str], Reader]] = []

    def reads(self, pattern: str) -> Callable[[Reader], Reader]:
        def add(reader: Reader) -> Reader:
            self._rules.append((re.compile(pattern), reader))
            return reader

        return add

    def replace(self, pattern: str, template: str) -> None:
        self.reads(pattern)(lambda match: match.expand(template))

    def apply(self, text: str) -> str:
        for pattern, reader in self._rules:
            text = pattern.sub(partial(_rewrite, reader), text)
        return text


def _rewrite(reader: Reader, match: Match) -> str:
    """Words are kept from running into their neighbours."""
    if (said := reader(match)) is None:
        return match[0]
    left = before(match)[-1:].isalnum() and said[:1].isalnum()
    right = after(match)[:1].isalnum() and said[-1:].isalnum()
    return " " * left + said + " " * right


def any_of(choices: Iterable[str]) -> str:
    """A pattern that tries the longest choice first."""
    return f"(?:{'|'.join(map(re.escape, sorted(choices, key=lambda choice: (-len(choice), choice))))})"


def before(match: Match) -> str:
    return match.string[max(match.start() - 48, 0) : match.start()]


def after(match: Match) -> str:
    return match.string[match.end() : match.end() + 48]


def follows(match: Match, pattern: str) -> bool:
    """Whether the match comes right after these words, in any case."""
    return bool(re.search(rf"\b(?:{pattern})[ -]?\Z", before(match), re.IGNORECASE))


def precedes(match: Match, pattern: str) -> bool:
    """Whether these words come right after the match."""
    return bool(re.match(rf"(?:\.? )?(?:{pattern})(?!\w)", after(match)))


def is_attribute(match: Match) -> bool:
    """Whether an amount describes the noun after it, and so has its unit in the singular: "a 5 kg bag"."""
    links = "and|or|of|to|in|on|at|for|per|from|with|is|was|each|a|an|the|that|by"
    things = (
        "camera|screen|display|battery|drive|bag|bottle|can|tablet|dose|pan|tin|race|run|limit|bulb|bill|TV"
    )
    has_noun = re.match(r"\.? [A-Za-z]", after(match)) and not precedes(match, links)
    has_article = follows(match, r"(?:an?|its|their|your|our|my)(?: new| small| large| \d+ by)?")
    return bool(has_noun) and (has_article or precedes(match, f"(?:{things})s?(?! be)"))
