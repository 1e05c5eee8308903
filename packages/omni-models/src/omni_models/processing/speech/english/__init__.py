"""Writes English as it is said: "$3.50" becomes "three dollars and fifty cents"."""

import re
import unicodedata

from omni_models.processing.speech.english import (
    abbreviations,
    codes,
    dates,
    money,
    numbers,
    roman,
    signs,
    streets,
    times,
    units,
    web,
)

# Compatibility forms such as wide digits and ligatures, but not those that mean something else than their
# plain form: powers, vulgar fractions, primes and the ordinal sign that is often typed for degrees.
_FOLDED = re.compile(r"[^\x00-\x7f²³¹⁰-⁻¼-¾⅐-⅞″º´]+")
_VULGAR = re.compile(r"(\d?) ?([¼-¾⅐-⅞])")
_PLAIN = str.maketrans("‘’´“”„«»‐‒−⁄∕μº。、", '\'\'\'"""""-–-//µ°.,')


def spoken_form(sentence: str, day_first: bool = False) -> str:
    """One sentence of plain text, without digits, signs or abbreviations.

    With `day_first`, 03/04/2025 is in April.
    """
    text = dates.expand_numeric(web.RULES.apply(_fold(sentence)), day_first)
    # Each step leaves words, so the more particular a pattern is, the earlier it comes.
    for rules in (
        streets.RULES,
        codes.RULES,
        dates.RULES,
        signs.BETWEEN_NUMBERS,
        times.RULES,
        money.RULES,
        units.RULES,
        abbreviations.RULES,
        roman.RULES,
        numbers.RULES,
        signs.RULES,
    ):
        text = rules.apply(text)
    return text.strip()


def _fold(text: str) -> str:
    if text.isascii():
        return text
    text = _FOLDED.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
    text = _VULGAR.sub(lambda match: f"{match[1]} {unicodedata.normalize('NFKC', match[2])}", text)
    text = re.sub(r"\d", lambda match: str(int(match[0])), text)  # The digits of other scripts.
    return " ".join(text.translate(_PLAIN).split())
