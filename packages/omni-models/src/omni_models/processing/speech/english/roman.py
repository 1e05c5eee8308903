"""Roman numerals. Many are also words or initials, so what stands before them decides."""

import re

from omni_models.processing.speech.english import words
from omni_models.processing.speech.english.rules import Match, Rules, after, before, follows, precedes
from omni_models.processing.speech.stops import STARTERS

RULES = Rules()
_VALUES = {"I": 1, "V": 5, "X": 10, "L": 50, "C": 100, "D": 500, "M": 1000}
_VALID = re.compile("M{0,3}(?:C[MD]|D?C{0,3})(?:X[CL]|L?X{0,3})(?:I[XV]|V?I{0,3})")
_COUNTED = (
    "(?:chapter|part|book|volume|act|scene|section|article|title|appendix|annex|schedule|table|figure|plate"
    "|canto|psalm|war|bowl|episode|season|phase|stage|type|class|grade|level|tier|division|category|mark"
    "|factor|round|number|page|unit|lesson|vatican|apollo|saturn)s?"
)
_RULERS = (
    "(?:Alexander|Alfonso|Benedict|Boniface|Carlos|Catherine|Charles|Christian|Clement|Constantine|Edward"
    "|Elizabeth|Felipe|Ferdinand|Francis|Frederick|George|Gregory|Gustav|Harald|Henry|Innocent|Ivan|James|John"
    "|Joseph|Leo|Leopold|Louis|Mary|Mehmed|Napoleon|Nicholas|Otto|Paul|Peter|Philip|Pius|Ramesses|Ramses"
    "|Richard|Robert|Thomas|Urban|Wilhelm|William)"
)
_ROYAL_TITLES = "(?:King|Queen|Pope|Emperor|Empress|Tsar|Prince|Sultan|Pharaoh)"

RULES.replace(r"\bWW(?:II|2)\b", "World War two")
RULES.replace(r"\bWW[I1]\b", "World War one")


@RULES.reads(r"(?<![\w'])(?<![A-Z]-)[IVXLCDM]+\b(?!-[A-Z]\b|'[^s]|&|\+)")
def _numeral(match: Match) -> str | None:
    numeral, earlier = match[0], before(match)
    if not _VALID.fullmatch(numeral) or numeral in ("L", "C", "D", "M"):
        return None
    value, is_small = _value(numeral), set(numeral) <= set("IVX")
    if is_small and _is_regnal(match):
        return f"the {words.ordinal(value)}"
    if is_small and precedes(match, "[Cc]entury"):
        return words.ordinal(value)
    if follows(match, _COUNTED) and (is_small or numeral not in ("CD", "DC", "MD", "CV", "CI", "MIX")):
        return words.cardinal(value) if numeral != "I" or _is_one(match) else None
    if len(numeral) == 1:
        is_listed = follows(match, rf"{_COUNTED} \w+(?:,| and| to| or)") and numeral != "I"
        is_item = not earlier and after(match).startswith(". ") and numeral == "I"
        return words.cardinal(value) if is_listed or is_item else None
    if numeral == "IV":  # Or intravenous.
        name = re.search(r"\b([A-Z][a-z]+) \Z", earlier)
        is_named = name and name[1] not in STARTERS and name[1] not in ("Give", "Start", "Administer")
        is_listed = follows(match, "(?:two|three|II|III)(?:,| and| to| or|, and)")
        is_item = not earlier and after(match).startswith(". ")
        return "four" if is_named or is_listed or is_item else "I-V"
    if is_small:
        return words.letters(numeral) if numeral in ("XX", "XXX") else words.cardinal(value)
    return (words.year if value > 1000 else words.cardinal)(value) if len(numeral) > 3 else None


@RULES.reads(r"(?<![\w'])(?:(?<=\()[ivx]+(?=\))|^[ivx]+(?=[.)] )|[ivx]{2,}\b)")
def _lower_case(match: Match) -> str | None:
    numeral = match[0].upper()
    is_item = re.search(r"(?:^|(?<!\w)\()\Z", before(match)) and after(match).startswith((")", "."))
    if not _VALID.fullmatch(numeral) or numeral == "X":
        return None
    if is_item or follows(match, _COUNTED) or "II" in numeral:
        return words.cardinal(_value(numeral))
    return words.letters(numeral) if len(numeral) > 1 else None


def _is_regnal(match: Match) -> bool:
    earlier = before(match)
    is_titled = re.search(rf"\b{_ROYAL_TITLES}(?: [A-Z]\w+){{1,2}} \Z", earlier)
    if match[0] == "I":  # "I told Mary I would."
        is_sure = re.match(r"[,.;)]|'s|\Z| (?:of|and|was|reigned|ruled|died)\b", after(match))
        is_named = re.search(rf"\b{_RULERS} \Z", earlier) and not follows(match, r"(?:told|tell|to|with) \w+")
        return bool(is_titled or (is_named and is_sure))
    surname = r"(?: [A-Z][\w.]+){0,2}" if len(match[0]) > 1 else ""
    is_initial = len(match[0]) == 1 and re.match(r"\. [A-Z]", after(match))
    return bool(is_titled or re.search(rf"\b{_RULERS}{surname} \Z", earlier)) and not is_initial


def _is_one(match: Match) -> bool:
    """Whether the I of "Part I" is a numeral, unlike that of "the part I like"."""
    has_capital = re.search(r"\b[A-Z]\w+[ -]\Z", before(match))
    nouns = "diabetes|errors?|trials?|study|cancer|of|and|or|to|is|has"
    return bool(has_capital or re.match(r"[,.:;)]|\Z", after(match))) or precedes(match, nouns)


def _value(numeral: str) -> int:
    values = [_VALUES[letter] for letter in numeral]
    return sum(
        -one if one < following else one for one, following in zip(values, [*values[1:], 0], strict=True)
    )
