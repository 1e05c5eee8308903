"""Abbreviations that are said as the words they stand for, or letter by letter."""

import re

from omni_models.processing.speech.abbreviations import BEFORE_NUMBERS, CONNECTIVES, OTHERS, TITLES, table
from omni_models.processing.speech.english import words
from omni_models.processing.speech.english.rules import Match, Rules, after, any_of, before, follows

RULES = Rules()
_DOT = r"(?:\.(?=.))?"
"""An abbreviation's full stop, unless it is also the sentence's."""
_ALSO_WORDS = {"Gen", "Rep", "Sen", "Col", "Hon", "Rev", "Det", "Brig", "Fr", "Amb", "Pres", "Gov", "Maj"}
_NEED_A_STOP = {"co", "inc", "corp", "bal", "ea", "inst", "assoc", "orig", "univ", "bros"}
_SLASHED = table("""
    w/o without, w/ with, b/c because, c/o care of, and/or and or, he/she he or she, his/her his or her,
    him/her him or her, s/he she or he, n/a N-A, i/o I-O, a/c A-C, a/b A-B, y/o years old, yes/no yes or no
""")


@RULES.reads(rf"\b({any_of(TITLES)}|MRS?(?=\.)|DR(?=\.))\b(\.(?=.))?")
def _title(match: Match) -> str | None:
    title = match[1].capitalize()
    has_name = re.match(r" ?(?:[A-Z]|and Mrs|& Mrs|de |van |von )", after(match))
    if title in ("Mr", "Mrs", "Dr", "Prof", "Capt", "Sgt") or (
        has_name and (match[2] or title not in _ALSO_WORDS)
    ):
        return TITLES[title]
    return "Street" if title == "St" else None


@RULES.reads(rf"(?<![\w.])(?i:({any_of(CONNECTIVES)}))\b{_DOT}")
def _connective(match: Match) -> str | None:
    is_acronym = match[1].isupper() and "." not in match[0]  # VS Code
    return None if is_acronym else CONNECTIVES[match[1].lower()]


RULES.replace(r"(?<=[a-z.] )v\.?(?= [A-Z])", "versus")
RULES.replace(r"\b(?:eg|e\.g)\b\.?", "for example")
RULES.replace(r"\bie\b\.?", "that is")
RULES.replace(r"\baka\b", "A-K-A")


@RULES.reads(rf"(?<![\w.'])(?i:({any_of(BEFORE_NUMBERS)}))(\. ?| )(?=#?\d|[IVX]+\b(?<! I)|[A-Z]{{1,3}}-?\d)")
def _before_a_number(match: Match) -> str | None:
    short = match[1].lower()
    is_sure = short in ("pp", "vol", "apt", "ste", "ext", "tel", "rm", "pg", "ch", "rte")
    if not (match[2].startswith(".") or is_sure) or (len(short) == 1 and match[1].isupper()):
        return None
    if short == "est" and not re.match(r"(?:1[5-9]|20)\d\d\b", after(match)):
        return "estimated "
    return _in_case_of(match[1], BEFORE_NUMBERS[short]) + " "


# By now an earlier rule may have put the number in words.
@RULES.reads(r"\b([Nn]o|[Ee]xt|[Tt]el|[Rr]ef|[Ff]ig|[Mm]in|[Mm]ax|[Cc]a|[Ee]xp)\.(?=:| [a-z]| [A-Z]{2})")
def _before_number_words(match: Match) -> str | None:
    number = (
        r":| (?:[A-Z]|zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twe|thir|for|fif|plus)"
    )
    if not re.match(number, after(match)) or (match[1].lower() == "no" and not before(match)):
        return None
    return _in_case_of(match[1], BEFORE_NUMBERS[match[1].lower()])


@RULES.reads(rf"(?<![\w.'/-])(?i:({any_of(OTHERS)}))\b(?![-/])(\.(?=.))?")
def _other(match: Match) -> str | None:
    short = match[1].lower()
    has_stop = match[2] or after(match).startswith(".")
    if match[1].isupper() and short not in ("qty", "ltd", "etc", "dept", "amt", "avg"):  # HR, CO
        return None
    if short in _NEED_A_STOP and not has_stop and match[1] not in ("Inc", "Corp", "Bros"):
        return None
    return None if follows(match, "slash") else _in_case_of(match[1], OTHERS[short])


@RULES.reads(rf"(?<![\w/])(?i:{any_of(_SLASHED)})(?:(?<=/)|(?![\w/]))")
def _slashed(match: Match) -> str | None:
    return None if match[0] == "a/b" else _SLASHED[match[0].lower()]


RULES.replace(r"(?<=[( ])b\. (?=\d{4})", "born ")
RULES.replace(r"(?<=[( ])d\. (?=\d{4})", "died ")
RULES.replace(r"\bPh\.? ?D\b", "P-H-D")


@RULES.reads(r"(?<![\w.])[A-Za-z](?:\.[A-Za-z])+\b")
def _dotted_letters(match: Match) -> str:
    return words.letters(match[0])


def _in_case_of(short: str, said: str) -> str:
    return said[0].upper() + said[1:] if short[0].isupper() else said
